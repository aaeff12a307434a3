"""Finds a graph's edges: the lengths at which a window, a chunk or a top-k starts to act.

A file can be right below such a length and wrong above it, so the check runs on both sides of each.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from mhc_export.aliasing import named_arguments
from mhc_export.graphs import op_name
from mhc_export.sizes.contract import Sizes
from mhc_export.trace import shapes
from mhc_export.trace.loaded import Axes

_NO_LIMIT = 1 << 24  # models use numbers above this to mean "no limit"
_ROUNDINGS = ("FloorDiv", "CeilDiv", "Mod", "PythonMod", "Min", "Max")
_COUNTING = ("arange", "cumsum", "tril", "triu")
_THRESHOLDS = {
    *("add", "sub", "rsub", "lt", "le", "gt", "ge", "eq", "ne", "tril", "triu"),
    *("clamp", "clamp_min", "clamp_max", "div", "floor_divide", "remainder", "fmod"),
}


def find_edges(
    program: ExportedProgram, axes: Sequence[Axes], others: Sizes
) -> dict[str, set[int]]:
    """Return the edges of each axis. While one axis varies, the rest have the sizes in `others`."""
    names = shapes.axes_by_symbol(program, axes)
    found: defaultdict[str, set[int]] = defaultdict(set)
    positions: dict[Node, set[str]] = {}  # integer tensors, with the axes that they count along
    sizes: set[Any] = set()
    for node in program.graph.nodes:
        name, shape = op_name(node), shapes.shape_of(node)
        sizes.update(shape)
        counted = set().union(*(positions.get(n, ()) for n in node.all_input_nodes))
        if name in _COUNTING and shape:
            counted |= _axes_to_vary(shape[-1], names)
        if name in _THRESHOLDS:
            for axis in counted:
                found[axis] |= {abs(a) for a in node.args if type(a) is int}
        value = node.meta.get("val")
        if counted and isinstance(value, Tensor) and not value.is_floating_point():
            positions[node] = counted if value.dtype is not torch.bool else set()
        if name == "topk":
            for axis, length in _topk_edges(node, names, others):
                found[axis].add(length)
    for size in sizes:
        for axis in _axes_to_vary(size, names):
            found[axis] |= set(_constants(size))
    return {axis: {n for n in lengths if 1 < n < _NO_LIMIT} for axis, lengths in found.items()}


def _topk_edges(topk: Node, names: Mapping[Any, str], others: Sizes) -> Iterator[tuple[str, int]]:
    """Yield, for each axis, the last length at which a top-k keeps all of its real scores."""
    given = named_arguments(topk.target, topk.args, topk.kwargs)
    count, size = given["k"], shapes.shape_of(given["self"])[given["dim"]]
    for axis in _axes_to_vary(size, names) if isinstance(count, int) else ():

        def scores(length: int, axis: str = axis) -> int:
            return shapes.estimate(size, names, others | {axis: length})

        padding = count if scores(1) > count else 0
        yield axis, bisect.bisect_right(range(_NO_LIMIT), count + padding, 1, key=scores) - 1


def _axes_to_vary(size: Any, names: Mapping[Any, str]) -> set[str]:
    """Return the axes that `size` depends on. For batch × length, the length is enough."""
    symbols = () if isinstance(size, int) else size.free_symbols
    axes = {names[symbol] for symbol in symbols if symbol in names}
    return axes - {"batch"} or axes


def _constants(size: Any) -> Iterator[int]:
    """Yield the numbers in each rounding, minimum and maximum of a symbolic size."""
    for term in sympy.preorder_traversal(size):
        if type(term).__name__ in _ROUNDINGS:
            yield from (abs(int(number)) for number in term.atoms(sympy.Integer))
