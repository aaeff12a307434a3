"""Estimates the work and memory of a run from a traced graph's symbolic shapes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from mhc_export.graphs import op_name
from mhc_export.sizes.contract import Sizes
from mhc_export.trace import shapes
from mhc_export.trace.tracing import Traced

_ELEMENT = 32  # writing an element takes about as long as this many multiply-adds
_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "expert_linear")

Factors = tuple[int, ...]


class Cost(NamedTuple):
    """An estimate of what one run takes."""

    work: int  # multiply-adds
    largest: int  # the elements of the largest tensor that grows with the inputs
    inputs: int  # the elements of all inputs that grow, such as the cache of every layer
    outputs: int  # the elements of all outputs


class CostModel:
    """Estimates a run's cost at any sizes.

    `resized` replaces fixed lengths, as when the check keeps only a part of the vocabulary.
    """

    def __init__(self, traced: Traced, resized: Mapping[int, int]) -> None:
        self._graph, self._resized = traced.program.graph, resized
        self._axes = shapes.axes_by_symbol(traced.program, traced.axes)
        # A tensor's elements are a number times some dynamic sizes, which are kept by their index.
        self._dynamic: dict[Any, int] = {}
        self._work: Counter[Factors] = Counter()
        self._largest: Counter[Factors] = Counter()
        self._inputs: Counter[Factors] = Counter()
        self._outputs: Counter[Factors] = Counter()
        self._costs: dict[frozenset[tuple[str, int]], Cost] = {}
        self._shapes = {node: shapes.shape_of(node) for node in self._graph.nodes}
        for node in self._graph.nodes:
            if node.op == "call_function" and not getattr(node.target, "is_view", False):
                self._add(node)
        for node in self._graph.find_nodes(op="placeholder"):
            factors, number = self._factored(self._shapes[node], {})
            if factors:
                self._inputs[factors] += number
        for node in self._graph.output_node().all_input_nodes:
            factors, number = self._factored(self._shapes[node], {})
            self._outputs[factors] += number

    def cost(self, sizes: Sizes) -> Cost:
        """Estimate a run at `sizes`, apart from the fixed price of each node and weight."""
        key = frozenset(sizes.items())
        if key not in self._costs:
            values = [shapes.estimate(size, self._axes, sizes) for size in self._dynamic]
            work, largest, inputs, outputs = (
                [
                    number * math.prod(values[i] for i in factors)
                    for factors, number in terms.items()
                ]
                for terms in (self._work, self._largest, self._inputs, self._outputs)
            )
            self._costs[key] = Cost(sum(work), max(largest, default=0), sum(inputs), sum(outputs))
        return self._costs[key]

    def _add(self, node: Node) -> None:
        name, shape = op_name(node), self._shapes[node]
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
        """Split a count of elements into its dynamic sizes, by their indices, and one number."""
        dynamic = (size for size in shape if not isinstance(size, int))
        indices = sorted(self._dynamic.setdefault(size, len(self._dynamic)) for size in dynamic)
        return tuple(indices), math.prod(resized.get(n, n) for n in shape if isinstance(n, int))
