"""Executes symbolically the part of a graph that follows from a few seed tensors."""

import heapq
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from mhc_export import aliasing
from mhc_export.capture import algebra, aten
from mhc_export.capture.algebra import AxesError, Expr, NoMatchError, Source
from mhc_export.capture.facts import Facts
from mhc_export.capture.grid import Axis, Dim, Grid
from mhc_export.capture.recorder import Recorder, expression_array
from mhc_export.capture.semantics import RULES, Call
from mhc_export.capture.semantics.call import TOO_MANY
from mhc_export.capture.semantics.elementwise import COMPARISONS
from mhc_export.gates.program import MAX_ROWS, MAX_STEP_CELLS
from mhc_export.spec import Slot
from mhc_export.torch_internals.symbolic import expression

_ODD_SHAPE = "its shape is not that of streams or gates"


@dataclass(frozen=True)
class Geometry:
    """The sizes and dtype that a tensor of streams is taken to have."""

    tokens: int
    m: int
    h: int
    dtype: torch.dtype

    @property
    def max_cells(self) -> int:
        """The most expressions that one tensor with a width may hold.

        This leaves room for four times mHC's rows of `fn` on every stream. A sublayer needs far
        more, so execution stops there.
        """
        return min(max(4 * self.m * self.m * (self.m + 2), 256), self.m * MAX_ROWS)

    def sizes(self, slot: Slot) -> tuple[int, int]:
        """Return how many cells a token has in this slot's tensor, and the width of each."""
        cells = {Slot.RESIDUAL: self.m, Slot.PRE: self.m, Slot.POST: self.m, Slot.COMB: self.m**2}
        return cells.get(slot, 1), self.h if slot.is_stream else 1

    def fits(self, grid: Grid, slot: Slot, dense: bool = True) -> bool:
        """Whether the grid has this slot's sizes and, if `dense`, is in row-major order."""
        cells, width = self.sizes(slot)
        sized = grid.cells.size == cells and grid.size(Axis.WIDTH) == width
        return sized and (not dense or grid.is_dense)

    def transposed(self, matrix: list[Expr]) -> list[Expr]:
        """Transpose an M × M matrix that is listed in row-major order."""
        return [cell for column in range(self.m) for cell in matrix[column :: self.m]]


class Region:
    """The nodes that can be written as formulas of the seeds. Making a region executes them.

    `values` has the formulas, and `stops` says why each node that ended the execution has none.

    Each seed is a root, and is taken to be its slot's tensor in row-major order, unless `layouts`
    gives it other factors. Execution stays `within` the given nodes, and does not go past a node
    for which `until` is true. A region with a `parent` starts from the parent's values. It computes
    those `within` again, except for the `kept` ones.
    """

    def __init__(
        self,
        facts: Facts,
        geometry: Geometry,
        seeds: Mapping[Slot, Node],
        within: Container[Node] | None = None,
        *,
        until: Callable[["Region", Node], bool] = lambda region, node: False,
        layouts: Mapping[Slot, Dim] | None = None,
        parent: "Region | None" = None,
        kept: Container[Node] = (),
    ) -> None:
        self.facts, self.geometry, self.seeds = facts, geometry, seeds
        self.layouts = {slot: layout for slot, layout in (layouts or {}).items() if layout}
        self.recorder: Recorder = parent.recorder if parent else Recorder(geometry.m, geometry.h)
        self.constants: dict[Node, Any] = dict(parent.constants) if parent else {}
        self.stops: dict[Node, NoMatchError] = {}
        self.values: dict[Node, Any] = {}
        self.given: dict[Node, Slot] = {}  # the seeds and their views
        self.symbols = {slot: self._symbols(slot) for slot in seeds}
        if parent:
            stale = within or ()
            self.values = {n: v for n, v in parent.values.items() if n in kept or n not in stale}
        for slot, root in seeds.items():
            cells, width = self.symbols[slot], geometry.sizes(slot)[1]
            layout = self.layouts.get(slot)
            whole = Grid(expression_array(cells), (layout,)) if layout else None
            whole = whole or Grid.dense(cells, geometry.tokens, width)
            for view in facts.views[root]:
                with suppress(NoMatchError):  # a view may split the width
                    self.values[view], self.given[view] = whole.reshape(facts.shape(view)), slot
        starts = (n for n in self.values if within is None or n in within or n in self.given)
        queue = sorted((facts.order[node], node) for node in starts)
        seen = set(self.values)
        while queue:
            _, node = heapq.heappop(queue)
            if not self._know(node) or until(self, node):
                continue
            for user in aten.data_users(node):
                if user not in seen and user.op != "output" and (within is None or user in within):
                    seen.add(user)
                    heapq.heappush(queue, (facts.order[user], user))
        facts.touched |= seen

    def _symbols(self, slot: Slot) -> list[Expr]:
        """Make one unknown for each cell of a seed."""
        count = self.geometry.sizes(slot)[0]
        if not slot.is_stream:
            return self.recorder.unknown(count)
        source = Source.SUBLAYER if slot is Slot.X else Source.STREAM
        return [algebra.of_stream(source, index) for index in range(count)]

    def holds(self, node: Node, slot: Slot) -> list[Expr] | None:
        """Return the node's expressions if it is laid out as this slot's tensor, or else None.

        Where the streams are not in row-major order, their sum need not be either.
        """
        grid, dense = self.values.get(node), not (slot is Slot.HIDDEN and self.layouts)
        if not isinstance(grid, Grid) or not self.geometry.fits(grid, slot, dense):
            return None
        return list(grid.cells.flat)

    def stream_weights(self, node: Node) -> list[Expr] | None:
        """Return w if the node is Σ_i w[i] · R[i] and no w depends on h, or else None."""
        if cells := self.holds(node, Slot.HIDDEN):
            streams = ((Source.STREAM, index) for index in range(self.geometry.m))
            weights, rest = algebra.coefficients(cells[0], streams)
            if cells[0].terms and not rest.terms:
                return weights
        return None

    def is_grid(self, node: Node) -> bool:
        """Whether the region has a formula for the node, and the node is a single tensor."""
        return isinstance(self.values.get(node), Grid)

    def grids(self) -> list[tuple[Node, Grid]]:
        """List the nodes that are single tensors, seeds first and then in the graph's order."""
        return [(node, grid) for node, grid in self.values.items() if isinstance(grid, Grid)]

    def interior(self, outputs: Iterable[Node]) -> set[Node]:
        """Return the outputs, and the nodes between the seeds and them."""
        found: set[Node] = set()
        pending = list(outputs)
        while pending:
            node = pending.pop()
            if node not in found and node in self.values and node not in self.given:
                found.add(node)
                pending += aten.data_inputs(node)
        return found

    def _know(self, node: Node) -> bool:
        """Evaluate the node if all its inputs are known. Return whether it now has a formula."""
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
            self.stops[node] = reason.with_traceback(None)
        return node in self.values

    def _evaluate(self, node: Node) -> Any:
        """Apply the rule of the node's op. Raises NoMatchError if it has none or refuses."""
        word = aten.name(node)
        if (word not in RULES and word not in aten.FILLS) or not aten.holds_tensors(node):
            raise NoMatchError(f"gate programs have no `{aten.written_name(node)}`")
        if aliasing.targets(node):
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
                raise AxesError("it gives a constant a token axis")
            zeros = self._filled(node, algebra.number(0))
            return self._call(node, {}).add(zeros, self.argument(args["input"]))
        if word in aten.RESHAPES or word in aten.EXPANDS:
            args = {
                key: item for key, item in args.items() if key in ("input", "train", "p", "dtype")
            }
        resolved = {key: map_arg(item, self.argument) for key, item in args.items()}
        result = RULES[word](self._call(node, resolved))
        if isinstance(result, Grid) and (result.shape != shape or not result.cells.size):
            raise NoMatchError(_ODD_SHAPE)
        return result

    def _call(self, node: Node, args: dict[str, Any]) -> Call:
        sizes = self.facts.shape(node), self.recorder, self.geometry.max_cells
        return Call(node.target, aten.name(node), args, *sizes, in_post=Slot.X in self.seeds)

    def _check_rounding(self, node: Node) -> None:
        """Refuse a node that rounds to less than the streams' dtype.

        Rounding to the streams' dtype may be dropped, as the kernels are then closer to exact.
        """
        dtype = aten.dtype(node)
        if dtype in (self.geometry.dtype, torch.float32, torch.float64):
            return
        if aten.name(node) in COMPARISONS:
            return
        if aten.name(node) not in aten.MOVES or dtype is not aten.dtype(node.all_input_nodes[0]):
            raise NoMatchError(f"it rounds to {dtype}")

    def argument(self, node: Node) -> Any:
        """Return the value of an op's argument: a grid, a constant tensor or a fixed size."""
        if node in self.values:
            return self.values[node]
        if node in self.facts.constants:
            most = max(self.geometry.max_cells * self.geometry.h, MAX_STEP_CELLS)
            if self.facts.numel(node) > most:
                raise AxesError(TOO_MANY)
            return self.facts.value(node, self.constants)
        size = node.meta.get("val")
        if isinstance(size, torch.SymInt) and expression(size).is_Integer:
            size = int(size)
        if not isinstance(size, int):
            raise NoMatchError("it depends on a size that varies")
        return size

    def _fill(self, node: Node, args: Mapping[str, Any]) -> Grid:
        """Evaluate an op such as `zeros_like`. The elements of an `empty` tensor are unknowns."""
        fill = aten.FILLS[aten.name(node)]
        value: Any = map_arg(args[fill], self.argument) if isinstance(fill, str) else fill
        if isinstance(value, Grid):
            raise NoMatchError(_ODD_SHAPE)
        (cell,) = self.recorder.unknown(1) if value is None else [algebra.number(float(value))]
        return self._filled(node, cell)

    def _filled(self, node: Node, cell: Expr) -> Grid:
        """Make a grid of the node's shape in which every expression is `cell`."""
        geometry, shape, numel = self.geometry, self.facts.shape(node), self.facts.numel(node)
        count, rest = divmod(numel, geometry.tokens)
        width = geometry.h if shape[-1:] == (geometry.h,) != (geometry.m,) else 1
        if rest or not 0 < count // width <= geometry.max_cells:
            raise NoMatchError(_ODD_SHAPE)
        return Grid.dense([cell] * (count // width), geometry.tokens, width).reshape(shape)
