"""Computes einx's operations with plain torch calls, which leave symbolic sizes symbolic.

einx writes code for one set of shapes, with each size as a number, so one call fixes every axis
of a trace. Calls that are not understood here, wrong ones among them, still go to einx.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from string import ascii_letters
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mhc_export.torch_internals.symbolic import assume

Groups = list[list[str]]  # for each axis of a tensor, the named axes that are flattened into it

_CHAINED: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for name in ("add", "multiply", "logical_and", "logical_or", "logaddexp", "maximum", "minimum")
}
_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **_CHAINED,
    **{name: getattr(torch, name) for name in ("subtract", "divide", "true_divide", "where")},
    **{name: getattr(torch, name) for name in ("less", "less_equal", "greater", "greater_equal")},
    "floor_divide": torch.floor_divide,
    "equal": torch.eq,
    "not_equal": torch.ne,
    "id": lambda x: x,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("sum", "mean", "any", "all", "logsumexp")},
    "max": torch.amax,
    "min": torch.amin,
}
_ALONG: dict[str, Callable[..., Tensor]] = {
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
}
OPERATIONS = (*_ELEMENTWISE, *_REDUCTIONS, *_ALONG, "dot", "get_at")


class _Unknown(Exception):
    """The call is not understood here, and goes to einx itself."""


@contextmanager
def general_einx() -> Iterator[None]:
    """Make einx, if it is imported, keep symbolic sizes for the length of the block.

    Its functions are replaced in every module that holds them, as `from einx import add` does.
    """
    einx = sys.modules.get("einx")
    stock = {name: vars(einx)[name] for name in OPERATIONS if einx and name in vars(einx)}
    ours = {id(function): _when_symbolic(name, function) for name, function in stock.items()}
    modules = list(sys.modules.values()) if ours else []
    # Not by getattr or vars, which would load the modules that are loaded on first use.
    tables = [
        object.__getattribute__(m, "__dict__") for m in modules if issubclass(type(m), ModuleType)
    ]
    held = [(t, key, value) for t in tables for key, value in t.copy().items() if id(value) in ours]
    try:
        for table, key, function in held:
            table[key] = ours[id(function)]
        yield
    finally:
        for table, key, function in held:
            table[key] = function


def _when_symbolic(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def operation(*args: Any, **kwargs: Any) -> Any:
        sizes = [size for x in args if isinstance(x, Tensor) for size in x.shape]
        if any(isinstance(size, torch.SymInt) for size in (*sizes, *args, *kwargs.values())):
            result = plain_einx(name, args[0], args[1:], kwargs) if args else None
            if result is not None:
                return result
        return stock(*args, **kwargs)

    return operation


def plain_einx(
    name: str, description: str, operands: Sequence[Any], parameters: Mapping[str, Any]
) -> Tensor | None:
    """Compute `einx.<name>(description, *operands, **parameters)`, or return None if unable."""
    try:
        call = _Call(description, operands, parameters)
        if name in _ELEMENTWISE:
            return _elementwise(name, call)
        if name in _REDUCTIONS:
            return _reduce(_REDUCTIONS[name], call)
        if name in _ALONG:
            return _along(_ALONG[name], call)
        if name == "dot":
            return _dot(call)
        return _get_at(call) if name == "get_at" else None
    except _Unknown:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _Unknown


def _flat(groups: Groups) -> list[str]:
    return [axis for group in groups for axis in group]


class _Call:
    """An einx description, matched to its operands. Each is reshaped to one axis for each name."""

    def __init__(
        self, description: str, operands: Sequence[Any], parameters: Mapping[str, Any]
    ) -> None:
        _require(isinstance(description, str) and any(isinstance(x, Tensor) for x in operands))
        _require(all(isinstance(x, (Tensor, int, float, torch.SymInt)) for x in operands))
        _require(all(isinstance(size, (int, torch.SymInt)) for size in parameters.values()))
        self.sizes: dict[str, Any] = dict(parameters)
        self.marked: list[str] = []  # the axes in brackets
        self._repeats: dict[str, int] = {}  # how many axes each ellipsis stands for
        self.has_groups = "(" in description
        left, arrow, right = description.partition("->")
        texts = left.split(",")
        _require(len(texts) == len(operands))
        shapes = [x.shape if isinstance(x, Tensor) else () for x in operands]
        self.inputs = [self._parse(t, len(s)) for t, s in zip(texts, shapes, strict=True)]
        self.output = self._parse(right, None) if arrow else None
        self.axes = [_flat(groups) for groups in self.inputs]
        named = _flat([*self.axes, *(self.output or [])])
        _require(all(name in named for name in parameters))
        every = [group for groups in self.inputs for group in groups]
        self._solve(list(zip(every, [size for shape in shapes for size in shape], strict=True)))
        _require(all(name in self.sizes for name in named))
        self.operands = [
            x if all(len(g) == 1 for g in groups) else x.reshape(self._shape(_flat(groups)))
            for x, groups in zip(operands, self.inputs, strict=True)
        ]

    def _parse(self, text: str, rank: int | None) -> Groups:
        """Read one tensor's part of the description. `rank` settles the length of an ellipsis."""
        for sign in "()[]":
            _require(sign + "..." not in text or sign in "([")
            text = text.replace(sign, f" {sign} ")
        groups: Groups = []
        depth, brackets = 0, 0
        open_ended: list[tuple[int, str, bool]] = []
        for word in text.split():
            if word in ("[", "]"):
                brackets += 1 if word == "[" else -1
            elif word in ("(", ")"):
                groups += [[]] if word == "(" and not depth else []
                depth += 1 if word == "(" else -1
            elif word.endswith("...") and word not in self._repeats:
                _require(not depth and (word == "..." or word[:-3].isidentifier()))
                open_ended.append((len(groups), word, brackets > 0))
            else:
                names = self._names(word, brackets > 0)
                if depth:
                    groups[-1] += names
                else:
                    groups += [[name] for name in names]
            _require(depth >= 0 and brackets >= 0)
        _require(not depth and not brackets and len(open_ended) <= (rank is not None))
        for index, word, marked in open_ended:
            self._repeats[word] = (rank or 0) - len(groups)
            groups[index:index] = [[name] for name in self._names(word, marked)]
        _require(rank in (None, len(groups)) and len(set(_flat(groups))) == len(_flat(groups)))
        return groups

    def _names(self, word: str, marked: bool) -> list[str]:
        if word in self._repeats:
            names = [f"{word}{index}" for index in range(self._repeats[word])]
        elif word.isdecimal():
            names = [f"#{len(self.sizes)}"]  # each number is an axis of its own
            self.sizes[names[0]] = int(word)
        else:
            _require(word.isidentifier())
            names = [word]
        self.marked += [name for name in names if marked and name not in self.marked]
        return names

    def _solve(self, equations: list[tuple[list[str], Any]]) -> None:
        """Find each axis's size, given the product of each group."""
        while equations:
            waiting = []
            for group, size in sorted(equations, key=lambda equation: len(equation[0])):
                unknown = [name for name in group if name not in self.sizes]
                if len(unknown) > 1:
                    waiting.append((group, size))
                    continue
                if unknown:
                    known = math.prod([self.sizes[n] for n in group if n in self.sizes])
                    _require(not isinstance(known, int) or known > 0)
                    self.sizes[unknown[0]] = size // known
                equal = math.prod(self._shape(group)) == size
                _require(equal is not False)
                assume(equal)
            _require(len(waiting) < len(equations))
            equations = waiting

    def _shape(self, axes: Sequence[str]) -> list[Any]:
        return [self.sizes[name] for name in axes]

    def is_unit(self, name: str) -> bool:
        """Return whether an axis is known to have size 1, and so may be left out."""
        return isinstance(self.sizes[name], int) and self.sizes[name] == 1

    def aligned(self, x: Any, axes: Sequence[str], order: Sequence[str]) -> Any:
        """Return `x` with its `axes` in `order`, and with size 1 for those that it lacks."""
        if not isinstance(x, Tensor):
            return x
        for index in reversed(range(len(axes))):
            if axes[index] not in order:
                _require(self.is_unit(axes[index]))
                x = x.squeeze(index)
        kept = [name for name in axes if name in order]
        permutation = [kept.index(name) for name in order if name in kept]
        if permutation != sorted(permutation):
            x = x.permute(permutation)
        for index, name in enumerate(order):
            x = x if name in kept else x.unsqueeze(index)
        return x

    def result(self, x: Tensor, axes: Sequence[str], output: Groups) -> Tensor:
        """Return `x`, which has `axes`, permuted, broadcast and grouped as `output` says."""
        order = _flat(output)
        x = self.aligned(x, axes, order)
        if any(name not in axes and not self.is_unit(name) for name in order):
            x = x.expand(self._shape(order))
        if all(len(group) == 1 for group in output):
            return x
        return x.reshape([math.prod(self._shape(group)) for group in output])


def _elementwise(name: str, call: _Call) -> Tensor:
    count = len(call.operands)
    _require(count > 1 if name in _CHAINED else count == {"id": 1, "where": 3}.get(name, 2))
    _require(not call.marked)
    used, output = _flat(call.axes), call.output
    if output is None:
        whole = [groups for groups in call.inputs if set(_flat(groups)) == set(used)]
        _require(whole and all(groups == whole[0] for groups in whole))
        output = whole[0]
    order = [axis for axis in _flat(output) if axis in used]
    device = next(x.device for x in call.operands if isinstance(x, Tensor))
    # einx makes a tensor of a number, which then takes part in choosing the result's dtype.
    tensors = [
        x if isinstance(x, Tensor) else torch.full((), x, device=device) for x in call.operands
    ]
    values = [call.aligned(x, axes, order) for x, axes in zip(tensors, call.axes, strict=True)]
    function = _ELEMENTWISE[name]
    result = functools.reduce(function, values) if name in _CHAINED else function(*values)
    return call.result(result, order, output)


def _reduce(function: Callable[..., Tensor], call: _Call) -> Tensor:
    _require(len(call.operands) == 1)
    axes, output = call.axes[0], call.output
    if output is None:
        # Whether a group that loses all its axes stays, as size 1, depends on its spelling.
        _require(not call.has_groups)
        output = [[name] for name in axes if name not in call.marked]
    reduced = call.marked or [name for name in axes if name not in _flat(output)]
    _require(reduced and all(name in axes and name not in _flat(output) for name in reduced))
    result = function(call.operands[0], dim=[axes.index(name) for name in reduced])
    return call.result(result, [name for name in axes if name not in reduced], output)


def _along(function: Callable[..., Tensor], call: _Call) -> Tensor:
    axes = call.axes[0]
    _require(len(call.operands) == 1 and len(call.marked) == 1 and call.marked[0] in axes)
    result = function(call.operands[0], dim=axes.index(call.marked[0]))
    return call.result(result, axes, call.inputs[0] if call.output is None else call.output)


def _dot(call: _Call) -> Tensor:
    used = list(dict.fromkeys(_flat(call.axes)))
    _require(call.output is not None and len(used) <= len(ascii_letters))
    _require(len(call.operands) > 1 and all(isinstance(x, Tensor) for x in call.operands))
    output = call.output or []
    order = [name for name in _flat(output) if name in used]
    words = ["".join([ascii_letters[used.index(n)] for n in axes]) for axes in (*call.axes, order)]
    result = torch.einsum(f"{','.join(words[:-1])}->{words[-1]}", *call.operands)
    return call.result(result, order, output)


def _get_at(call: _Call) -> Tensor:
    """Look up one marked axis of a table, at the positions in one tensor."""
    _require(call.output is not None and len(call.operands) == 2 and len(call.marked) == 1)
    _require(all(isinstance(x, Tensor) for x in call.operands))
    (table, positions), (axes, own), output = call.operands, call.axes, call.output or []
    _require(call.marked[0] in axes and call.marked[0] not in (*own, *_flat(output)))
    order = [name for name in _flat(output) if name in (*axes, *own)]
    indices = [
        call.aligned(positions, own, order)
        if name in call.marked
        else call.aligned(torch.arange(call.sizes[name], device=table.device), [name], order)
        for name in axes
    ]
    return call.result(table[tuple(indices)], order, output)
