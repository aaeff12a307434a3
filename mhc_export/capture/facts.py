"""Collects the facts about a graph that every matcher needs: order, sizes, constants and views."""

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from mhc_export import aliasing
from mhc_export.capture import aten
from mhc_export.capture.live import LiveTensor, Picks, is_live, picks_of
from mhc_export.gates.program import MAX_STEP_CELLS
from mhc_export.spec import MAX_STREAMS
from mhc_export.torch_internals.dispatch import OpOverload
from mhc_export.torch_internals.symbolic import FloorDiv, expression

_MAX_ANCESTORS = 8192  # the most nodes that are followed between streams and their gates


class Facts:
    """Answers questions about a graph that need no symbolic execution.

    `stored` has the path and value of each graph input that is a constant of the model. If such a
    value is a `LiveTensor`, so is the value of every constant that is made from it.
    """

    def __init__(self, graph: Graph, stored: Mapping[Node, tuple[str, torch.Tensor]]) -> None:
        self.graph, self.stored = graph, stored
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        # Every node that a matcher has looked at.
        self.touched: set[Node] = set()
        self._shapes: dict[Node, Any] = {}
        self._numbers: dict[sympy.Expr, int | None] = {}
        primes = (int(sympy.nextprime(1 << 31, n)) for n in itertools.count(1))
        self._stand_ins: dict[sympy.Symbol, int] = defaultdict(lambda: next(primes))
        for symbol, divisor in _divisors(graph):
            self._stand_ins[symbol] = math.lcm(self._stand_ins[symbol], divisor)

        self.constants: set[Node] = set(self.stored)
        self._live = {node for node, (_, value) in stored.items() if is_live(value)}
        self._live_values: dict[Node, LiveTensor] = {}
        # A fill is a tensor made from constants and sizes alone, such as zeros with a token axis.
        self.fills: set[Node] = set()
        self._roots: dict[Node, Node] = {}
        self.views: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            self._classify(node)

    def _classify(self, node: Node) -> None:
        """Record whether the node is a constant or a fill, and which tensor it is a view of."""
        if not aten.holds_tensors(node):
            return
        inputs = aten.data_inputs(node)
        if node.op == "call_function" and _is_pure(node):
            if all(argument in self.constants for argument in node.all_input_nodes):
                self.constants.add(node)
                if not self._live.isdisjoint(node.all_input_nodes):
                    self._live.add(node)
            elif all(argument in self.constants or argument in self.fills for argument in inputs):
                self.fills.add(node)
        if isinstance(node.meta["val"], torch.Tensor):
            root = self._roots[inputs[0]] if self._is_view(node) else node
            self._roots[node] = root
            self.views[root].append(node)

    def _is_view(self, node: Node) -> bool:
        """Whether the node has its input's values in the same order. Widening to fp32 counts."""
        word = aten.name(node)
        if word not in aten.RESHAPES and word not in aten.EXPANDS:
            return False
        source = node.all_input_nodes[0]
        if word in aten.CASTS:
            widened = aten.dtype(node) is torch.float32 and aten.dtype(source).itemsize == 2
            if widened and aten.dtype(source).is_floating_point:
                return True
        same = aten.dtype(node) is aten.dtype(source) and self.numel(node) == self.numel(source)
        return same and _is_pure(node)

    def root(self, node: Node) -> Node:
        """Return the earliest tensor with the same values in the same order.

        `views` is the inverse: it lists all the tensors that have one root.
        """
        return self._roots.get(node, node)

    def is_fixed(self, node: Node) -> bool:
        """Whether the node's values are independent of the values of the model's inputs."""
        return node in self.constants or node in self.fills

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        """Sort these nodes into the graph's order."""
        return sorted(nodes, key=self.order.__getitem__)

    def consumers(self, node: Node) -> list[Node]:
        """Return the nodes that use this tensor or one of its views."""
        views = self.views[self.root(node)]
        users = dict.fromkeys(user for view in views for user in aten.data_users(view))
        return [user for user in users if user not in views]

    def ancestors(
        self, nodes: Iterable[Node], root: Node, known: Container[Node] = ()
    ) -> set[Node]:
        """Return these nodes and what they are computed from, back to `root` or `known` nodes."""
        found, pending = set[Node](), list(nodes)
        while pending and len(found) < _MAX_ANCESTORS:
            node = pending.pop()
            skipped = node in found or node in known or self.is_fixed(node)
            if not skipped and self.order[node] > self.order[root]:
                found.add(node)
                pending += aten.data_inputs(node)
        return found

    def number(self, size: Any) -> Any:
        """Return a size as an integer, or None if it has no integer value.

        Each dynamic axis is given its own large prime, so that no two sizes are equal by chance.
        """
        if not isinstance(size, torch.SymInt):
            return size if isinstance(size, int) else None
        formula = expression(size)
        if formula not in self._numbers:
            symbols = sorted(formula.free_symbols, key=str)
            value = formula.subs({symbol: self._stand_ins[symbol] for symbol in symbols})
            self._numbers[formula] = int(value) if value.is_Integer else None
        return self._numbers[formula]

    def shape(self, node: Node) -> Any:
        """Return the node's shape as `number`s, or a list of shapes if it has several results."""
        if node not in self._shapes:
            value = node.meta["val"]
            shapes = [
                tuple(self.number(size) or 0 for size in getattr(tensor, "shape", ()))
                for tensor in (value if isinstance(value, list | tuple) else [value])
            ]
            self._shapes[node] = shapes if isinstance(value, list | tuple) else shapes[0]
        return self._shapes[node]

    def numel(self, node: Node) -> int:
        """Return the product of `shape`, or 0 if there are several results or an unknown size."""
        shape = self.shape(node)
        return math.prod(shape) if isinstance(shape, tuple) else 0

    def is_row_major(self, node: Node) -> bool:
        """Whether the tensor's elements lie in memory in order, with no gaps."""
        expected, strides = 1, map(self.number, node.meta["val"].stride())
        for size, stride in reversed(list(zip(self.shape(node), strides, strict=True))):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return True

    def stream_sizes(self, nodes: Iterable[Node]) -> list[tuple[int, int]]:
        """Return each (M, H) that the last two dimensions of one of these tensors could be."""
        tails = ([size for size in self.shape(node) if size != 1][-2:] for node in nodes)
        pairs = (tail for tail in tails if len(tail) == 2)
        return list(
            dict.fromkeys((m, h) for m, h in pairs if 1 < m <= MAX_STREAMS and 1 < h < 1 << 31)
        )

    def value(self, node: Node, memo: dict[Node, Any]) -> Any:
        """Compute a constant node. `memo` collects its value and those of all its sources."""
        if node not in memo:
            if node in self._live:
                memo[node] = self._live_value(node, memo)
            elif node in self.stored:
                memo[node] = self.stored[node][1].detach().cpu()
            else:
                args, kwargs = map_arg((node.args, node.kwargs), lambda n: self.value(n, memo))
                on_cpu = {**kwargs, "device": "cpu"} if kwargs.get("device") else kwargs
                memo[node] = node.target(*args, **on_cpu)  # type: ignore[operator]
            self.touched.add(node)
        return memo[node]

    def _live_value(self, node: Node, memo: dict[Node, Any]) -> LiveTensor | None:
        """Return a stand-in for a constant whose value the graph computes on each call.

        A node with several results gives None, and is read through its `getitem` nodes.
        """
        for source in node.all_input_nodes:
            self.value(source, memo)
        if node not in self._live_values and isinstance(node.meta["val"], torch.Tensor):
            self._live_values[node] = LiveTensor.of_node(node, self._picks(node))
        return self._live_values.get(node)

    def _picks(self, node: Node) -> Picks | None:
        """Trace a live node's elements to their source, if it only rearranges a small tensor."""
        word, sources = aten.name(node), node.all_input_nodes
        if word not in aten.MOVES - {"index", "index_select"} or len(sources) != 1:
            return None
        if max(self.numel(node), self.numel(sources[0])) > MAX_STEP_CELLS:
            return None
        value = self._live_values.get(sources[0])
        picks = self._picks(sources[0]) if value is None else picks_of(value)
        if not picks or aten.dtype(node) is not aten.dtype(sources[0]):
            return None
        if word in aten.RESHAPES:
            return picks._replace(places=picks.places.reshape(self.shape(node)))
        return picks._replace(places=node.target(picks.places, *node.args[1:], **node.kwargs))  # type: ignore[operator]


def _divisors(graph: Graph) -> Iterator[tuple[sympy.Symbol, int]]:
    """Yield each dynamic size that a reshape splits, as B·M into B and M, with the fixed factor."""

    def sizes(node: Node) -> set[sympy.Expr]:
        shape = getattr(node.meta.get("val"), "shape", ())
        return {expression(size) for size in shape if isinstance(size, torch.SymInt)}

    for node in graph.nodes:
        if aten.name(node) in aten.RESHAPES and (after := sizes(node)):
            before = sizes(node.all_input_nodes[0])
            for size in (size for size in after - before if isinstance(size, FloorDiv)):
                whole, divisor = size.args
                if whole in before and whole.is_Symbol and divisor.is_Integer:
                    yield whole, int(divisor)


def _is_pure(node: Node) -> bool:
    """Whether the node is an ATen op that writes to nothing and draws no random numbers."""
    if aten.name(node) == "getitem" or aten.is_idle_dropout(node):
        return True
    target = node.target
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return False
    return not aliasing.targets(node) and torch.Tag.nondeterministic_seeded not in target.tags
