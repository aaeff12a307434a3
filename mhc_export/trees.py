"""Finds the tensors inside tuples, lists, dicts and dataclasses, and gives them flat names."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mhc_export.errors import InputError

MAX_DEPTH = 32
MAX_ITEMS = 100_000

Keys = tuple[str | int, ...]

# The dtype in which each kind of number is returned. A bool is also an int, so it comes first.
_NUMBERS: dict[torch.dtype, Any] = {
    torch.bool: (bool, np.bool_, torch.SymBool),
    torch.int64: (int, np.integer, torch.SymInt),
    torch.float32: (float, np.floating, torch.SymFloat),
}


def map_tensors(function: Callable[[Keys, Tensor], Any], tree: Any) -> Any:
    """Return a copy of `tree` with each tensor replaced by `function`'s result."""
    return _mapped(
        lambda p, x: function(p, x) if isinstance(x, Tensor) else x, tree, (), itertools.count()
    )


def _mapped(
    function: Callable[[Keys, Any], Any], tree: Any, path: Keys, visited: Iterator[int]
) -> Any:
    def mapped(key: Any, child: Any) -> Any:
        return _mapped(function, child, (*path, key), visited)

    if len(path) > MAX_DEPTH or next(visited) > MAX_ITEMS:
        raise InputError(
            f"Inputs and outputs may be nested at most {MAX_DEPTH} deep, "
            f"and hold at most {MAX_ITEMS:,} items."
        )
    if isinstance(tree, Mapping):
        return {key: mapped(key, child) for key, child in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*map(mapped, tree._fields, tree))
    if isinstance(tree, tuple | list):
        children = [mapped(index, child) for index, child in enumerate(tree)]
        return children if isinstance(tree, list) else tuple(children)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        result = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(result, field.name, mapped(field.name, getattr(tree, field.name)))
        return result
    return function(path, tree)


def tensors_in(tree: Any) -> dict[Keys, Tensor]:
    """Return each tensor in `tree`, by the keys that lead to it."""
    found: dict[Keys, Tensor] = {}
    map_tensors(found.setdefault, tree)
    return found


def number_dtype(value: Any) -> torch.dtype | None:
    """Return the dtype of the output that stands for a number, or None for any other value."""
    return next((dtype for dtype, kinds in _NUMBERS.items() if isinstance(value, kinds)), None)


def numbers_in(tree: Any) -> dict[Keys, Tensor]:
    """Return each bool, int and float in `tree` as a tensor with no axes, by its keys."""
    found: dict[Keys, Tensor] = {}

    def note(path: Keys, leaf: Any) -> Any:
        if dtype := number_dtype(leaf):
            plain = leaf.item() if isinstance(leaf, np.generic) else leaf
            found[path] = torch.scalar_tensor(plain, dtype=dtype)
        return leaf

    _mapped(note, tree, (), itertools.count())
    return found


def flat_name(path: Keys) -> str:
    """Join keys by dots, as in `batch.ids`."""
    return ".".join(map(str, path))


def in_order(inputs: Any, names: Sequence[str], source: str = "was given") -> tuple[Tensor, ...]:
    """Return the tensors of a call, on the CPU, in the order of the input `names`.

    They are matched by name if all names fit, and otherwise by position. `source` is for the error.
    """
    found = {flat_name(path): t.detach().cpu() for path, t in tensors_in(inputs).items()}
    if found.keys() == set(names):
        return tuple(found[name] for name in names)
    if len(found) != len(names) or (isinstance(inputs, Mapping) and len(names) > 1):
        raise InputError(f"takes {', '.join(names)}, but {source} {', '.join(found)}.")
    return tuple(found.values())


def output_names(
    paths: list[Keys], taken: tuple[str, ...], numbers: Iterable[Keys] = ()
) -> tuple[str, ...]:
    """Name outputs by their keys or fields, or else `output`, or `output_0`, `output_1`, ...

    No name is one of those `taken`. `numbers` come last, and do not change the names of the tensors
    at `paths`.
    """
    names: list[str] = []
    for path in (*paths, *numbers):
        name = flat_name(path)
        if not path or not isinstance(path[0], str):
            name = "output" if paths == [path] else f"output_{name}"
        while name in taken or name in names:
            name += "_out"
        names.append(name)
    return tuple(names)
