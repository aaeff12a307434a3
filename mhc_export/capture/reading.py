"""Reads what a model computes from one tensor of streams: gates, C and the collapse."""

from dataclasses import dataclass, field

import numpy as np
from torch.fx import Node

from mhc_export.capture import aten, formulas
from mhc_export.capture.algebra import Expr, NoMatchError
from mhc_export.capture.facts import Facts
from mhc_export.capture.grid import Axis, Grid, cell_array
from mhc_export.capture.region import Geometry, Region
from mhc_export.capture.sinkhorn import Comb, read_comb
from mhc_export.spec import Slot

OTHER_OPERATOR = (
    "each stream is normalised by itself, so this is another operator, such as "
    "hyper-connections or a gated residual"
)


@dataclass
class Reading:
    region: Region
    collapse: tuple[Node, formulas.Gate] | None = None  # by the streams' own gate
    gates: dict[Node, formulas.Gate] = field(default_factory=dict)  # all other gates
    comb: tuple[Node, Comb] | None = None
    fixed: dict[Node, list[float]] = field(default_factory=dict)  # collapses by constant weights
    # Values made from the projection that leave the region and are none of the above:
    # the node to blame for each, and why.
    leaks: dict[Node, tuple[Node, str]] = field(default_factory=dict)

    def obstacle(self) -> tuple[Node, str] | None:
        """The first thing that kept this from being read whole."""
        if self.region.geometry.m > 1:
            for node, grid in self.region.grids():
                if formulas.has_norm_of_one_stream(grid.cells.flat[0]) and grid.cells.size > 1:
                    return node, OTHER_OPERATOR
        found = list(self.leaks.values()) or list(self.region.stops.items())
        return min(found, key=lambda item: self.region.facts.order[item[0]], default=None)


def read_streams(facts: Facts, root: Node, geometry: Geometry) -> Reading:
    def weights(grid: Grid) -> list[Expr] | None:
        if not geometry.fits(grid, Slot.HIDDEN):
            return None
        return formulas.stream_weights(grid.cells.flat[0], geometry.m)

    def is_gated_sum(grid: Grid) -> bool:
        return not any(w.is_number for w in weights(grid) or [Expr({})])

    region = Region(facts, geometry, {Slot.RESIDUAL: root}, until=is_gated_sum)
    reading, own_gate = Reading(region), None
    for node, grid in region.grids():
        found = weights(grid)
        if found and all(w.is_number for w in found) and facts.root(node) is node:
            reading.fixed[node] = [w.constant for w in found]
        elif found and is_gated_sum(grid) and not reading.collapse:
            try:
                reading.collapse, own_gate = (node, formulas.read_gate(found, geometry.h)), found
            except NoMatchError:
                continue  # a row of C · R, or a gate that the exits below will explain
    known: dict[Node, str | None] = {}
    for node in _exits(region):
        chain = _moves_before(region, node)
        if own_gate and any(region.holds(source, Slot.PRE) == own_gate for source in chain):
            continue
        reasons = []
        for source in chain:
            if source not in known:
                known[source] = _read_source(reading, source)
            reasons.append(known[source])
            if known[source] is None:
                break
        else:
            stopped = [user for user in node.users if user in region.stops]
            reason = next((r for r in reasons if r), "it is neither a gate nor C")
            blamed = (stopped[0], region.stops[stopped[0]]) if stopped else (chain[0], reason)
            reading.leaks[node] = blamed
    return reading


def _exits(region: Region) -> list[Node]:
    """Per-token values that come from a projection, and meet the streams or leave the region."""

    def is_per_token(node: Node) -> bool:
        value = region.values.get(node)
        first = value[0] if isinstance(value, list) else value
        return first is not None and first.size(Axis.WIDTH) == 1

    projected: dict[Node, None] = {}
    for node, value in region.values.items():
        if is_per_token(node) and (
            any(argument in projected for argument in aten.data_inputs(node))
            or (isinstance(value, Grid) and formulas.is_projection(value.cells.flat[0]))
        ):
            projected[node] = None
    return [
        node
        for node in projected
        if region.is_grid(node) and not all(user in projected for user in aten.data_users(node))
    ]


def _moves_before(region: Region, node: Node) -> list[Node]:
    """The arithmetic node that `node` only rearranges, then each step from there to `node`."""
    chain = [node]
    while aten.name(chain[-1]) in aten.MOVES and chain[-1].all_input_nodes[0] in region.values:
        chain.append(chain[-1].all_input_nodes[0])
    return chain[::-1]


def _read_source(reading: Reading, node: Node) -> str | None:
    """Record `node` if it is a gate or C. Otherwise say why not, or "" if it has neither size."""
    region, geometry = reading.region, reading.region.geometry
    try:
        if cells := region.holds(node, Slot.POST):
            reading.gates[node] = formulas.read_gate(cells, geometry.h)
        elif cells := region.holds(node, Slot.COMB):
            matrix: np.ndarray = cell_array(cells).reshape(geometry.m, geometry.m)
            logarithms = any("log" in aten.name(step) for step in region.interior([node]))
            # Of several, the last has had the most rounds.
            reading.comb = node, read_comb(matrix, geometry.h, logarithms)
        else:
            return ""
    except NoMatchError as reason:
        return str(reason)
    return None
