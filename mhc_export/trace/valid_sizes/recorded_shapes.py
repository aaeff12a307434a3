"""Tests whether the shapes that a trace recorded are true at a size that it left out.

Most are: torch leaves out 1, or the full length of a sliced mask, because a stride differs there.
But `x.squeeze()` and `x[:, :2]` have other shapes at a length of 1 than the trace assumed.
"""

from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from mhc_export.failures import quiet
from mhc_export.progress import log
from mhc_export.torch_internals.dispatch import OpOverload, tree_leaves
from mhc_export.torch_internals.symbolic import expression, plain_type
from mhc_export.trace.tracing import Traced
from mhc_export.trace.valid_sizes.relations import symbol, symbols_by_axes

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _Unknown(Exception):
    """A size depends on the values of a tensor."""


def shapes_hold(traced: Traced, sizes: Mapping[str, int]) -> bool:
    """Return whether every operator takes its inputs at `sizes`, and gives its recorded shape.

    Each distinct call runs once, on tensors with no data.
    """
    values = {symbol(axis): sympy.Integer(size) for axis, size in sizes.items()}
    solved = symbols_by_axes(traced.program, traced.axes)
    known = {free: size.xreplace(values) for free, size in solved.items()}

    @cache
    def evaluated(formula: Any) -> Any:
        return sympy.sympify(formula.xreplace(known))

    def number(value: Any) -> Any:
        if not isinstance(value, _SYMBOLIC):
            return value
        if (result := evaluated(expression(value))).free_symbols:
            raise _Unknown
        return plain_type(value)(result)

    seen: set[Hashable] = set()
    parts = (m for m in traced.program.graph_module.modules() if isinstance(m, GraphModule))
    with quiet():
        for node in (node for part in parts for node in part.graph.nodes):
            if _may_differ(node) and not _holds(node, number, seen):
                log.debug("The trace does not hold at %s: see %s.", sizes, node.format_node())
                return False
    return True


def _may_differ(node: Node) -> bool:
    op = node.target
    is_aten = isinstance(op, OpOverload) and op.namespace == "aten"
    return is_aten and torch.Tag.pointwise not in op.tags  # type: ignore[union-attr]


def _holds(node: Node, number: Callable[[Any], Any], seen: set[Hashable]) -> bool:
    """Run one node on meta tensors, unless such a call was `seen`, and compare its shapes."""

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            return _Blank(value.dtype, tuple(map(number, value.shape)))
        return torch.device("meta") if isinstance(value, torch.device) else number(value)

    def real(value: Any) -> Any:
        return value.tensor() if isinstance(value, _Blank) else value

    try:
        given = map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
        call, results = map_aggregate((given, node.meta.get("val")), plain)  # type: ignore[misc]
        wanted = [r.shape for r in tree_leaves(results) if isinstance(r, _Blank)]
        if not wanted or (key := (node.target, repr((call, wanted)))) in seen:
            return True
        seen.add(key)
        args, kwargs = map_aggregate(call, real)
        found = tree_leaves(node.target(*args, **kwargs))  # type: ignore[operator]
    except (_Unknown, NotImplementedError):  # the shape needs data, so no size decides it
        return True
    except (ArithmeticError, AssertionError, IndexError, RuntimeError, ValueError) as error:
        return "meta tensor" in str(error).lower()  # the same, from an operator that reads a value
    return [tensor.shape for tensor in found if isinstance(tensor, Tensor)] == wanted


class _Blank:
    """The dtype and shape of a tensor."""

    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        self.dtype, self.shape = dtype, shape

    def __repr__(self) -> str:
        return f"{self.dtype}{self.shape}"

    def tensor(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")
