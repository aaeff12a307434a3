"""Symbolic execution of the part of a graph that follows from a few seed tensors."""

import heapq
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from mhc_export.capture import algebra, aten
from mhc_export.capture.algebra import Expr, Fn, NoMatchError
from mhc_export.capture.facts import Facts
from mhc_export.capture.grid import Axis, Grid, combine
from mhc_export.capture.semantics import RULES, Call
from mhc_export.spec import Slot

_ODD_SHAPE = "its shape is not that of streams or gates"


@dataclass(frozen=True)
class Geometry:
    tokens: int
    m: int
    h: int
    dtype: torch.dtype  # of the streams

    @property
    def max_cells(self) -> int:
        """Room for every row of fn on every stream, even if fn is padded."""
        return 2 * self.m * self.m * (self.m + 2)

    def layout(self, slot: Slot) -> tuple[int, int]:
        """How many cells a tensor of this role has, and its width."""
        cells = {Slot.RESIDUAL: self.m, Slot.PRE: self.m, Slot.POST: self.m, Slot.COMB: self.m**2}
        return cells.get(slot, 1), self.h if slot.is_stream else 1

    def fits(self, grid: Grid, slot: Slot) -> bool:
        return (grid.cells.size, grid.size(Axis.WIDTH)) == self.layout(slot) and grid.is_dense

    def symbols(self, slot: Slot) -> list[Expr]:
        fn = Fn.STREAM if slot.is_stream else Fn.INPUT
        return [algebra.atom(fn, slot, index) for index in range(self.layout(slot)[0])]


class Region:
    """The nodes that can be written as formulas of the seeds, and where that stopped.

    Each seed is a root, taken to be its slot's tensor in row-major order. Execution stays `within`
    the given nodes, and does not go on past a node for which `until` is true.
    """

    def __init__(
        self,
        facts: Facts,
        geometry: Geometry,
        seeds: Mapping[Slot, Node],
        within: Container[Node] | None = None,
        until: Callable[[Grid], bool] = lambda grid: False,
    ) -> None:
        self.facts, self.geometry, self.seeds = facts, geometry, seeds
        self.constants: dict[Node, Any] = {}
        self.stops: dict[Node, str] = {}
        self.values: dict[Node, Any] = {}
        self.given: dict[Node, Slot] = {}  # the seeds and their views
        for slot, root in seeds.items():
            cells, width = geometry.symbols(slot), geometry.layout(slot)[1]
            for view in facts.views[root]:
                with suppress(NoMatchError):  # a view may split the width
                    self.values[view] = Grid.dense(cells, geometry.tokens, width, facts.shape(view))
                    self.given[view] = slot
        queue = sorted((facts.order[node], node) for node in self.values)
        seen = set(self.values)
        while queue:
            _, node = heapq.heappop(queue)
            if not self._know(node) or (self.is_grid(node) and until(self.values[node])):
                continue
            for user in aten.data_users(node):
                if user not in seen and user.op != "output" and (within is None or user in within):
                    seen.add(user)
                    heapq.heappush(queue, (facts.order[user], user))
        facts.touched |= seen

    def holds(self, node: Node, slot: Slot) -> list[Expr] | None:
        """The node's cells, if it is laid out as this slot's tensor."""
        grid = self.values.get(node)
        if not isinstance(grid, Grid) or not self.geometry.fits(grid, slot):
            return None
        return list(grid.cells.flat)

    def is_grid(self, node: Node) -> bool:
        return isinstance(self.values.get(node), Grid)

    def grids(self) -> list[tuple[Node, Grid]]:
        """In the graph's order, seeds first."""
        return [(node, grid) for node, grid in self.values.items() if isinstance(grid, Grid)]

    def interior(self, outputs: Iterable[Node]) -> set[Node]:
        """The outputs, and the nodes between the seeds and them."""
        found: set[Node] = set()
        pending = list(outputs)
        while pending:
            node = pending.pop()
            if node not in found and node in self.values and node not in self.given:
                found.add(node)
                pending += aten.data_inputs(node)
        return found

    def _know(self, node: Node) -> bool:
        if node in self.values or node in self.stops:
            return node in self.values
        facts = self.facts
        for argument in aten.data_inputs(node):
            if argument not in self.values and argument not in facts.constants:
                if not (argument in facts.fills and self._know(argument)):
                    return False
                facts.touched.add(argument)
        try:
            self.values[node] = self._evaluate(node)
        except NoMatchError as reason:
            self.stops[node] = str(reason)
        return node in self.values

    def _evaluate(self, node: Node) -> Any:
        word, geometry = aten.name(node), self.geometry
        if (word not in RULES and word not in aten.FILLS) or not aten.holds_tensors(node):
            raise NoMatchError(f"mHC has no {word}")
        if aten.mutates(node):
            raise NoMatchError("it works in place")
        shape = self.facts.shape(node)
        if any(0 in one for one in (shape if isinstance(shape, list) else [shape])):
            raise NoMatchError(_ODD_SHAPE)  # it is empty, or of a size that is not known
        self._check_rounding(node)
        args = aten.arguments(node)
        if word in aten.FILLS:
            return self._fill(node, args)
        if not any(argument in self.values for argument in aten.data_inputs(node)):
            if word not in aten.EXPANDS:
                raise NoMatchError("it gives a constant a token axis")
            zeros = self._filled(node, algebra.number(0))
            return combine(np.add, zeros, self.argument(args["input"]), geometry.max_cells)
        if word in aten.RESHAPES or word in aten.EXPANDS:
            args = {
                key: item for key, item in args.items() if key in ("input", "train", "p", "dtype")
            }
        resolved = {key: map_arg(item, self.argument) for key, item in args.items()}
        call = Call(node.target, word, resolved, shape, geometry.m, geometry.h, geometry.max_cells)
        result = RULES[word](call)
        if isinstance(result, Grid) and (result.shape != shape or not result.cells.size):
            raise NoMatchError(_ODD_SHAPE)
        return result

    def _check_rounding(self, node: Node) -> None:
        """Rounding to the streams' dtype may be dropped, as the kernels are closer to exact."""
        dtype = aten.dtype(node)
        if dtype in (self.geometry.dtype, torch.float32, torch.float64):
            return
        if aten.name(node) not in aten.MOVES or dtype is not aten.dtype(node.all_input_nodes[0]):
            raise NoMatchError(f"it rounds to {dtype}")

    def argument(self, node: Node) -> Any:
        """A grid, a constant tensor or a fixed size."""
        if node in self.values:
            return self.values[node]
        if node in self.facts.constants:
            if self.facts.numel(node) > self.geometry.max_cells * self.geometry.h:
                raise NoMatchError("it has more outputs than mHC has gates")
            return self.facts.value(node, self.constants)
        size = node.meta.get("val")
        if isinstance(size, torch.SymInt) and size.node.expr.is_Integer:
            size = int(size)
        if not isinstance(size, int):
            raise NoMatchError("it depends on a size that varies")
        return size

    def _fill(self, node: Node, args: Mapping[str, Any]) -> Grid:
        fill = aten.FILLS[aten.name(node)]
        value: Any = map_arg(args[fill], self.argument) if isinstance(fill, str) else fill
        if isinstance(value, Grid):
            raise NoMatchError(_ODD_SHAPE)
        unset = value is None
        return self._filled(
            node, algebra.atom(Fn.INPUT, node, 0) if unset else algebra.number(float(value))
        )

    def _filled(self, node: Node, cell: Expr) -> Grid:
        geometry, shape, numel = self.geometry, self.facts.shape(node), self.facts.numel(node)
        count, rest = divmod(numel, geometry.tokens)
        width = geometry.h if shape[-1:] == (geometry.h,) != (geometry.m,) else 1
        if rest or not 0 < count // width <= geometry.max_cells:
            raise NoMatchError(_ODD_SHAPE)
        return Grid.dense([cell] * (count // width), geometry.tokens, width, shape)
