"""Reads and applies options such as `--input 'x:float32[batch,seq,4,64]'`."""

import itertools
import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from mhc_export.errors import InputError
from mhc_export.tensors import TORCH_DTYPES
from mhc_export.trace.loaded import Axes, Loaded, shape_at
from mhc_export.trees import MAX_DEPTH

MAX_EXAMPLE_BYTES = 256 << 20
MAX_EXAMPLE_INDICES = 1 << 20  # a model turns each into a vector
MAX_RANK = 32

_DTYPES = {
    **{str(short): dtype for short, dtype in TORCH_DTYPES.items()},
    **{
        name: getattr(torch, name)
        for name in (
            *("float32", "bfloat16", "float16", "float64", "float", "half", "double"),
            *("int64", "int32", "int16", "int8", "uint8", "long", "int", "bool"),
        )
    },
}
_SPEC = re.compile(r"([^:\[\]]+):(?:torch\.)?(\w+)\[([^\[\]]*)\]")
_AXIS = re.compile(r"([0-9]{1,10})|([^\W\d]\w*|\?)(?:=([0-9]{1,10}))?")
_NO_NAME = ("none", "null", "?", "_")
_EXAMPLE_SIZES = (2, 19, 23, 29, 31, 37, 41, 43)


@dataclass(frozen=True)
class InputSpec:
    """One input's name, dtype and axes."""

    name: str
    dtype: torch.dtype
    axes: Axes
    sizes: Mapping[str, int] = field(default_factory=dict)  # for the example, from `seq=128`
    unnamed: frozenset[int] = frozenset()  # the axes that were written None, and named by us

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.name}:{dtype}[{','.join(map(str, self.axes))}]"

    def fits(self, tensor: Tensor) -> bool:
        """Return whether the tensor has this dtype, rank and fixed sizes."""
        sizes = zip(self.axes, tensor.shape, strict=False)
        fixed = all(isinstance(axis, str) or axis == size for axis, size in sizes)
        return fixed and (tensor.dtype, tensor.ndim) == (self.dtype, len(self.axes))


def as_options(specs: Iterable[InputSpec]) -> str:
    """Return the specs as they would be typed on a command line."""
    return " ".join(f"--input {shlex.quote(str(spec))}" for spec in specs)


def parse_specs(texts: Sequence[str]) -> tuple[InputSpec, ...]:
    """Read each `--input`. Raises InputError if one is malformed, or its example too large."""
    specs = _with_all_axes_named([_parse(text) for text in texts])
    for first, second in itertools.combinations(sorted(f"{spec.name}." for spec in specs), 2):
        if second.startswith(first):
            raise InputError(f"--input names the input {first[:-1]} twice. Give each once.")
    sizes = example_sizes(specs)
    for spec in specs:
        count = math.prod(max(size, 1) for size in shape_at(spec.axes, sizes))
        indices = count if spec.dtype in (torch.int64, torch.int32) else 0
        if count * spec.dtype.itemsize > MAX_EXAMPLE_BYTES or indices > MAX_EXAMPLE_INDICES:
            raise InputError(
                f"--input {spec}: an example may have at most {MAX_EXAMPLE_BYTES >> 20} MiB, and "
                f"{MAX_EXAMPLE_INDICES:,} indices. Name the long axes, as in [batch,seq]: a small "
                "example then gives a file that takes large sizes too."
            )
    return specs


def _with_all_axes_named(specs: Sequence[InputSpec]) -> tuple[InputSpec, ...]:
    """Give each None a name of its own. Tracing ties those that the model needs to be equal."""
    taken = {axis for spec in specs for axis in spec.axes}
    named = []
    for spec in specs:
        axes = list(spec.axes)
        for index in sorted(spec.unnamed):
            own = f"{re.sub(r'[^0-9A-Za-z]', '_', spec.name)}_{index}"
            names = itertools.chain(
                ("batch", "seq")[index : index + 1], (own + "_" * n for n in itertools.count())
            )
            axes[index] = name = next(name for name in names if name not in taken)
            taken.add(name)
        named.append(replace(spec, axes=tuple(axes)))
    return tuple(named)


def _parse(text: str) -> InputSpec:
    match = _SPEC.fullmatch("".join(text.split()))
    parts = [_AXIS.fullmatch(part) for part in match[3].split(",")] if match and match[3] else []
    axes = [part.groups() for part in parts if part]
    unnamed = {
        index for index, (_, name, _) in enumerate(axes) if str(name).lower() in _NO_NAME and name
    }
    if not match or len(axes) < len(parts) or any(axes[index][2] for index in unnamed):
        raise InputError(
            f"--input {text!r} is not understood. Write it as 'x:float32[batch,seq,4,64]': "
            "a number fixes an axis, and a name makes it dynamic."
        )
    if match[2].lower() not in _DTYPES:
        raise InputError(f"--input {text!r}: the dtype must be one of {', '.join(_DTYPES)}.")
    if len(axes) > MAX_RANK or match[1].count(".") >= MAX_DEPTH:
        raise InputError(
            f"--input {match[1][:50]}: may have {MAX_RANK} axes, and {MAX_DEPTH} levels."
        )
    return InputSpec(
        match[1],
        _DTYPES[match[2].lower()],
        tuple(name or int(fixed) for fixed, name, _ in axes),
        {name: int(size) for _, name, size in axes if size},
        frozenset(unnamed),
    )


def example_sizes(specs: Sequence[InputSpec]) -> dict[str, int]:
    """Choose a small size for each named axis. All but the batch exceed any count of streams."""
    names = dict.fromkeys(a for spec in specs for a in spec.axes if isinstance(a, str))
    first = int("batch" not in names and len(names) == 1)
    ordered = sorted(names, key=lambda name: name != "batch")
    sizes = {n: _EXAMPLE_SIZES[(first + i) % len(_EXAMPLE_SIZES)] for i, n in enumerate(ordered)}
    sizes |= {name: size for spec in specs for name, size in spec.sizes.items()}
    # Inputs such as tokens and their mask may have to agree, so unnamed axes start out equal.
    by_place: dict[int, int] = {}
    for spec in sorted(specs, key=lambda spec: bool(spec.unnamed)):
        for index, axis in enumerate(spec.axes):
            if isinstance(axis, str):
                size = by_place.setdefault(index, sizes[axis])
                sizes[axis] = size if index in spec.unnamed else sizes[axis]
    return sizes


def reshaped(loaded: Loaded, specs: Sequence[InputSpec]) -> Loaded:
    """Rename or fix the axes of a model whose inputs are known."""
    known = {
        name: InputSpec(name, tensor.dtype, axes)
        for name, tensor, axes in zip(loaded.input_names, loaded.example, loaded.axes, strict=True)
    }
    new: dict[str, int | str] = {}
    for spec in specs:
        own = known.get(spec.name)
        pairs = list(zip(own.axes, spec.axes, strict=False)) if own else []
        # An unnamed axis says only that it is dynamic, which leaves the model's own name.
        pairs = [
            (old, old if i in spec.unnamed and isinstance(old, str) else axis)
            for i, (old, axis) in enumerate(pairs)
        ]
        same_kind = own and (own.dtype, len(own.axes)) == (spec.dtype, len(spec.axes))
        if not same_kind or any(
            (new.setdefault(old, axis) if isinstance(old, str) else old) != axis
            for old, axis in pairs
        ):
            raise InputError(f"takes {as_options(known.values())}, not {spec}.")

    def sampler(sizes: Mapping[str, int], seed: int) -> tuple[Tensor, ...]:
        shape = shape_at(tuple(new.get(old, old) for old in loaded.sizes), sizes)
        return loaded.sampler(dict(zip(loaded.sizes, shape, strict=True)), seed)

    def renamed(table: Mapping[str, object]) -> dict:  # type: ignore[type-arg]
        return {n: value for old, value in table.items() if isinstance(n := new.get(old, old), str)}

    asked = {name: size for spec in specs for name, size in spec.sizes.items()}
    unchanged = not asked and all(loaded.sizes[k] == v for k, v in new.items() if type(v) is int)
    return replace(
        loaded,
        axes=tuple(tuple(new.get(a, a) for a in axes) for axes in loaded.axes),  # type: ignore[arg-type]
        example=loaded.example if unchanged else sampler(renamed(loaded.sizes) | asked, 0),
        example_origin=loaded.example_origin if unchanged else "random",
        sampler=sampler,
        ranges=renamed(loaded.ranges),
        trace_sizes=renamed(loaded.trace_sizes) | asked,
    )
