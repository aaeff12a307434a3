"""Reads a traced graph's symbolic shapes in terms of the inputs' named axes.

torch gives each dynamic size a sympy symbol of its own, such as s0, or an expression in such
symbols. A guard is a condition on them that the trace relies on.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from mhc_export.options import Range
from mhc_export.torch_internals.dispatch import tree_leaves
from mhc_export.torch_internals.symbolic import (
    ShapeEnv,
    bound_sympy,
    expression,
    shape_env_of,
    traced_value,
)
from mhc_export.trace.loaded import Axes, named_sizes

aten = torch.ops.aten

_MAX_SIZE = 1 << 62  # torch writes "unbounded" as numbers above this, too
LARGEST_TRIED = 4096  # the model is run at no greater size to decide whether that is valid
_SAME_VALUES = (
    aten.to,
    aten.repeat,
    aten._to_copy,
    aten.unsqueeze,
    aten.expand,
    aten.view,
    aten.reshape,
)


def input_values(program: ExportedProgram) -> list[Tensor]:
    """Return the fake tensors, with symbolic shapes, that stand for the inputs."""
    values = {n.name: n.meta.get("val") for n in program.graph.find_nodes(op="placeholder")}
    return [values[name] for name in program.graph_signature.user_inputs]  # type: ignore[index,misc]


def shape_env(program: ExportedProgram) -> ShapeEnv | None:
    """Return torch's record of the symbolic sizes and their guards, or None if there are none."""
    sizes: list[Any] = [size for value in input_values(program) for size in value.shape]
    return next((shape_env_of(size) for size in sizes if isinstance(size, torch.SymInt)), None)


def named_axes(program: ExportedProgram, axes: Sequence[Axes]) -> Iterator[tuple[str, Any]]:
    """Yield the name and the symbolic size of each named axis, once for each input that has it."""
    for names, value in zip(axes, input_values(program), strict=True):
        for axis, size in zip(names, value.shape, strict=True):
            if isinstance(axis, str):
                yield axis, expression(size)


def axes_by_symbol(program: ExportedProgram, axes: Sequence[Axes]) -> dict[Any, str]:
    """Return the name of each axis whose size is a plain symbol of torch, by that symbol."""
    return {size: name for name, size in named_axes(program, axes) if size.is_Symbol}


def shape_of(node: Node) -> tuple[Any, ...]:
    """Return the shape of a node's first result. A node that computes a size n counts as [n]."""
    value = node.meta.get("val")
    if isinstance(value, tuple | list):
        value = next(iter(tree_leaves(value)), None)
    sizes = [value] if isinstance(value, torch.SymInt) else getattr(value, "shape", ())
    return tuple(size if isinstance(size, int) else expression(size) for size in sizes)


def estimate(size: Any, names: Mapping[Any, str], sizes: Mapping[str, int]) -> int:
    """Return the value of a symbolic size when the axes, whose symbols `names` has, have `sizes`.

    A symbol that depends on values, such as an expert's tokens, counts as the longest axis.
    """
    guess = max(sizes.values(), default=1)
    values = {s: sympy.Integer(sizes.get(names.get(s, ""), guess)) for s in size.free_symbols}
    try:
        return abs(int(size.xreplace(values)))
    except (ArithmeticError, TypeError, AssertionError):  # the model does not take these sizes
        return 1


def traced_sizes(program: ExportedProgram, axes: Sequence[Axes]) -> dict[str, int]:
    """Return the size at which each named axis was traced."""
    sizes: dict[str, Any] = named_sizes(axes, input_values(program))
    return {axis: int(traced_value(n)) for axis, n in sizes.items()}


def frozen_axes(program: ExportedProgram, axes: Sequence[Axes]) -> set[str]:
    """Return the named axes that the trace fixed at one size."""
    return {name for name, size in named_axes(program, axes) if size.is_number}


def excluded_size(relation: Any) -> int | None:
    """Return n if `relation` says only that an axis is not n, and n is cheap to run."""
    if not isinstance(relation, sympy.Ne) or len(relation.free_symbols) != 1:
        return None
    difference = (relation.lhs - relation.rhs).as_poly(*relation.free_symbols)
    roots = [r for r in difference.ground_roots() if r.is_Integer and r > 0] if difference else []
    return int(roots[0]) if len(roots) == 1 and roots[0] <= LARGEST_TRIED else None


def axes_unfit_for(
    program: ExportedProgram, axes: Sequence[Axes], sizes: Mapping[str, int]
) -> set[str]:
    """Return the axes that the trace fixed, or whose guards `sizes` break."""
    unfit = frozen_axes(program, axes)
    env = shape_env(program)
    names = axes_by_symbol(program, axes)
    # Sizes below 2, and single excluded sizes, break guards that torch adds for its own sake.
    # `valid_sizes` decides on those.
    values = {symbol: sizes[name] for symbol, name in names.items() if sizes[name] > 1}
    for guard in (env.replace(guard.expr) for guard in env.guards) if env else ():
        if guard.subs(values) is sympy.false and not excluded_size(guard):
            unfit |= {names[symbol] for symbol in guard.free_symbols & values.keys()}
    return unfit


def traced_axes(
    program: ExportedProgram, axes: Sequence[Axes], limits: Mapping[str, Range]
) -> tuple[tuple[Axes, ...], dict[str, Range]]:
    """Return the inputs' axes as the trace left them, and the range of each within `limits`.

    An axis that the trace fixed becomes a number, and axes that it tied together share a name.
    """
    named = list(named_axes(program, axes))
    final: dict[str, int | str] = {name: int(size) for name, size in named if size.is_number}
    first: dict[Any, int | str] = {}
    for name, size in named:
        first.setdefault(size, final.setdefault(name, first.get(size, name)))
    ranges: dict[str, Range] = {}
    tables = _position_tables(program)
    for name, size in named:
        if isinstance(axis := final[name], str):
            known = [ranges.get(axis, Range(0, None)), limits.get(name, Range(1, None))]
            known += [_traced_range(program, size), Range(0, tables.get(size))]
            uppers = [r.upper for r in known if r.upper is not None]
            ranges[axis] = Range(max(r.lower for r in known), min(uppers, default=None))
    renamed = tuple(tuple(final[a] if isinstance(a, str) else a for a in names) for names in axes)
    return renamed, ranges


def _position_tables(program: ExportedProgram) -> dict[Any, int]:
    """Return the greatest value of each size n for which `arange(n)` indexes a table.

    torch sets no such limit, since fake tensors have no values to be out of range.
    """
    lengths: dict[Any, int] = {}
    for lookup in (aten.embedding.default, aten.index.Tensor):
        for node in program.graph.find_nodes(op="call_function", target=lookup):
            table, indices = node.args[:2]
            positions = indices[0] if lookup is aten.index.Tensor else indices
            while positions is not None and _keeps_values(positions):
                positions = positions.args[0]
            counts = positions is not None and (
                positions.target is aten.arange.default
                or (positions.target is aten.arange.start and positions.args[0] == 0)
            )
            if counts and isinstance(rows := table.meta["val"].shape[0], int):
                size = expression(positions.meta["val"].shape[0])
                lengths[size] = min(rows, lengths.get(size, rows))
    return lengths


def _keeps_values(node: Any) -> bool:
    """Return whether a node only reshapes, repeats or converts its first argument."""
    op = getattr(node.target, "overloadpacket", None)
    return op in _SAME_VALUES or (op is aten.add and type(node.args[1]) is int and not node.args[1])


def _traced_range(program: ExportedProgram, size: Any) -> Range:
    env = shape_env(program)
    bounds = bound_sympy(size, env.var_to_range if env else {})
    bounds &= program.range_constraints.get(size, bounds)
    lower = int(bounds.lower) if bounds.lower > 1 else 0  # the caller's limits decide on 0 and 1
    return Range(lower, int(bounds.upper) if bounds.upper < _MAX_SIZE else None)


def tied_sizes(
    program: ExportedProgram, axes: Sequence[Axes], sizes: Mapping[str, int]
) -> dict[str, int]:
    """Return `sizes`, with each axis that the trace derives from others set to match them."""
    named = dict.fromkeys(named_axes(program, axes))  # a cache repeats its axes in every layer
    symbols = {size: sympy.Integer(sizes[name]) for name, size in reversed(named) if size.is_Symbol}
    values = {name: size.xreplace(symbols) for name, size in named}
    tied = dict(sizes) | {name: int(size) for name, size in values.items() if size.is_number}
    return tied | {name: int(size) for name, size in named if size.is_number}
