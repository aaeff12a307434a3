"""What a traced graph tells of its sizes: where its behaviour changes, and what a run costs."""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from mhc_export.sizes.contract import Sizes
from mhc_export.torch_internals.dispatch import tree_leaves
from mhc_export.trace.shapes import expression, input_values
from mhc_export.trace.tracing import Traced

_ELEMENT = 32  # writing an element takes about as long as this many multiply-adds
_FAR = 1 << 24  # larger numbers stand for "no limit"
_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "expert_linear")
_STEPS = ("FloorDiv", "CeilDiv", "Mod", "PythonMod", "Min", "Max")
_THRESHOLDS = {
    *("add", "sub", "rsub", "lt", "le", "gt", "ge", "eq", "ne"),
    *("clamp", "clamp_min", "clamp_max", "div", "floor_divide", "remainder", "fmod"),
}

Factors = tuple[int, ...]


class Cost(NamedTuple):
    """An estimate for one run."""

    work: int  # multiply-adds
    largest: int  # the elements of the largest tensor that grows with the inputs
    outputs: int  # the elements of all outputs


class GraphSizes:
    """Reads the symbolic shapes of a trace. `resized` replaces the length of some axes in them."""

    def __init__(self, traced: Traced, resized: Mapping[int, int]) -> None:
        self._graph, self._resized = traced.program.graph, resized
        self._axes = {
            expression(size): axis
            for axes, value in zip(traced.axes, input_values(traced.program), strict=True)
            for axis, size in zip(axes, value.shape, strict=True)
            if isinstance(axis, str) and expression(size).is_Symbol
        }
        # A tensor's elements are a number times some dynamic sizes, which are kept by their index.
        self._dynamic: dict[Any, int] = {}
        self._work: Counter[Factors] = Counter()
        self._largest: Counter[Factors] = Counter()
        self._outputs: Counter[Factors] = Counter()
        self._costs: dict[frozenset[tuple[str, int]], Cost] = {}
        self._shapes = {node: _shape(node) for node in self._graph.nodes}
        for node in self._graph.nodes:
            if node.op == "call_function" and not getattr(node.target, "is_view", False):
                self._add(node)
        for node in self._graph.output_node().all_input_nodes:
            factors, number = self._factored(self._shapes[node], {})
            self._outputs[factors] += number

    def cost(self, sizes: Sizes) -> Cost:
        """What a run at `sizes` takes, apart from the fixed price of each node and weight."""
        key = frozenset(sizes.items())
        if key not in self._costs:
            values = [self._value(size, sizes) for size in self._dynamic]
            work, largest, outputs = (
                [
                    number * math.prod(values[i] for i in factors)
                    for factors, number in terms.items()
                ]
                for terms in (self._work, self._largest, self._outputs)
            )
            self._costs[key] = Cost(sum(work), max(largest, default=0), sum(outputs))
        return self._costs[key]

    def edges(self, others: Sizes) -> dict[str, set[int]]:
        """For each axis, the lengths of its windows, chunks and top-k, given the `others`."""
        found: defaultdict[str, set[int]] = defaultdict(set)
        positions: dict[Node, set[str]] = {}  # integers that count along some axes
        for node, shape in self._shapes.items():
            name = _name(node)
            counted = set().union(*(positions.get(n, ()) for n in node.all_input_nodes))
            if name in ("arange", "cumsum", "tril", "triu"):
                counted |= self._axes_in(*shape[-1:])
            if name in _THRESHOLDS or name in ("tril", "triu"):
                for axis in counted:
                    found[axis] |= {abs(a) for a in node.args if type(a) is int}
            value = node.meta.get("val")
            if counted and isinstance(value, Tensor) and not value.is_floating_point():
                positions[node] = counted if value.dtype is not torch.bool else set()
            if name == "topk":
                for axis, length in self._full_at(node, others):
                    found[axis].add(length)
        for size in {size for shape in self._shapes.values() for size in shape}:
            for axis in self._axes_in(size):
                found[axis] |= set(_constants(size))
        return {axis: {n for n in lengths if 1 < n < _FAR} for axis, lengths in found.items()}

    def _add(self, node: Node) -> None:
        name, shape = _name(node), self._shapes[node]
        operands = [self._shapes[source] for source in node.all_input_nodes]
        depth: Sequence[Any] = (0,)  # the multiply-adds of each element, as a product
        if name == "scaled_dot_product_attention":  # counted by its scores
            shape, depth = (*shape[:-1], operands[1][-2]), (4, shape[-1])
        elif name in _PRODUCTS and operands:
            depth = operands[name in ("addmm", "baddbmm")][-1:]
        elif name.startswith("conv") and len(operands) > 1:
            depth = operands[1][1:]
        factors, number = self._factored(shape, self._resized)
        if factors:
            self._largest[factors] = max(self._largest[factors], number)
            self._work[factors] += number * _ELEMENT
            factors, number = self._factored((*shape, *depth), self._resized)
            self._work[factors] += number

    def _factored(self, shape: Sequence[Any], resized: Mapping[int, int]) -> tuple[Factors, int]:
        dynamic = (size for size in shape if not isinstance(size, int))
        indices = sorted(self._dynamic.setdefault(size, len(self._dynamic)) for size in dynamic)
        return tuple(indices), math.prod(resized.get(n, n) for n in shape if isinstance(n, int))

    def _full_at(self, topk: Node, others: Sizes) -> Iterator[tuple[str, int]]:
        """The last lengths at which a top-k keeps all its scores, if they are padded or not."""
        count, axis_of_scores = topk.args[1], (*topk.args, topk.kwargs.get("dim", -1))[2]
        size = _shape(topk.args[0])[axis_of_scores]  # type: ignore[arg-type,index]
        for axis in self._axes_in(size) if isinstance(count, int) else ():

            def scores(length: int, axis: str = axis) -> int:
                return self._value(size, others | {axis: length})

            padding = count if scores(1) > count else 0  # type: ignore[operator]
            yield axis, bisect.bisect_right(range(_FAR), count + padding, 1, key=scores) - 1  # type: ignore[operator,type-var]

    def _axes_in(self, *sizes: Any) -> set[str]:
        """The axes to vary to change these sizes. For batch × length, the length is enough."""
        symbols = (s for size in sizes if not isinstance(size, int) for s in size.free_symbols)
        axes = {self._axes[symbol] for symbol in symbols if symbol in self._axes}
        return axes - {"batch"} or axes

    def _value(self, size: Any, sizes: Sizes) -> int:
        """A size that depends on values, such as an expert's tokens, counts as the longest axis."""
        if isinstance(size, int):
            return size
        guess = max(sizes.values(), default=1)
        values = {
            s: sympy.Integer(sizes.get(self._axes.get(s, ""), guess)) for s in size.free_symbols
        }
        try:
            return abs(int(size.xreplace(values)))
        except (ArithmeticError, TypeError, AssertionError):  # the model does not take these sizes
            return 1


def _name(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def _shape(node: Node) -> tuple[Any, ...]:
    """The shape of a node's first result. A node that computes a size counts as that long."""
    value = node.meta.get("val")
    if isinstance(value, tuple | list):
        value = next(iter(tree_leaves(value)), None)
    sizes = [value] if isinstance(value, torch.SymInt) else getattr(value, "shape", ())
    return tuple(size if isinstance(size, int) else expression(size) for size in sizes)


def _constants(size: Any) -> Iterator[int]:
    """The numbers in each rounding, minimum and maximum of a size."""
    for term in sympy.preorder_traversal(size):
        if type(term).__name__ in _STEPS:
            yield from (abs(int(number)) for number in term.atoms(sympy.Integer))
