"""What a trace assumed about the sizes of its inputs, beyond each axis's range."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from mhc_export.torch_internals.symbolic import FloorDiv
from mhc_export.trace.shapes import expression, input_values
from mhc_export.trace.tracing import Traced


@dataclass(frozen=True)
class Conditions:
    """What the sizes must satisfy, as sympy relations whose symbols are the names of axes."""

    relations: tuple[Any, ...]
    traced_sizes: Mapping[str, int]
    axis_names: Mapping[str, str]  # torch's text for a size -> its axis

    def broken_by(self, sizes: Mapping[str, int]) -> list[Any]:
        """The relations that fail. Those on an axis that `sizes` lacks are passed over."""
        values = {symbol(axis): sympy.Integer(size) for axis, size in sizes.items()}
        known = (r for r in self.relations if r.free_symbols <= values.keys())
        return [relation for relation in known if not _holds(relation, values)]


def symbol(axis: str) -> Any:
    """The sympy symbol that stands for the size of `axis`."""
    return sympy.Symbol(axis, integer=True, nonnegative=True)


def conditions_of(traced: Traced) -> Conditions:
    """The conditions in torch's guards. Lowering a program may add some, so call this after it."""
    env = traced.shape_env
    if env is None:
        return Conditions((), {}, {})
    named = [
        (axis, size)
        for axes, value in zip(traced.axes, input_values(traced.program), strict=True)
        for axis, size in zip(axes, value.shape, strict=True)
        if isinstance(axis, str)
    ]
    sizes = [(axis, expression(size)) for axis, size in named]
    solved = _solve_for_symbols(sizes)
    relations = [sympy.Eq(symbol(axis), size) for axis, size in sizes]
    relations += [env.replace(guard.expr) for guard in env.guards]
    relations += [
        env.replace(check.expr)
        for group in env.deferred_runtime_asserts.values()
        for check in group
    ]
    axes = {symbol(axis) for axis, _ in sizes}
    # What is left with another symbol depends on values, not on shapes.
    in_axes = (sympy.sympify(relation).xreplace(solved) for relation in relations)
    kept = (r for r in in_axes if r.free_symbols and r.free_symbols <= axes)
    return Conditions(
        tuple(dict.fromkeys(kept)),
        {axis: _hint(size) for axis, size in named},
        {str(size): axis for axis, size in reversed(sizes)},
    )


def _hint(size: int | torch.SymInt) -> int:
    return int(size.node.hint) if isinstance(size, torch.SymInt) else size


def _solve_for_symbols(sizes: Sequence[tuple[str, Any]]) -> dict[Any, Any]:
    """torch's symbols in terms of axes. An axis is a symbol, or linear in one: 2·s + 1."""
    solved: dict[Any, Any] = {}
    for axis, size in sorted(sizes, key=lambda item: not item[1].is_Symbol):
        unknown = size.free_symbols - solved.keys()
        if len(unknown) == 1:
            (free,) = unknown
            offset, term = size.as_independent(free, as_Add=True)
            solved[free] = FloorDiv(symbol(axis) - offset.xreplace(solved), term.coeff(free))
    return solved


def _holds(relation: Any, values: Mapping[Any, Any]) -> bool:
    try:
        return bool(relation.xreplace(values))
    except ZeroDivisionError:
        return False
