"""Reads what a model computes from one tensor of streams: sums of them, and values of a token."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch.fx import Node

from mhc_export.capture import aten
from mhc_export.capture.algebra import Expr, Source, coefficients
from mhc_export.capture.facts import Facts
from mhc_export.capture.grid import Axis, Dim
from mhc_export.capture.region import Geometry, Region
from mhc_export.spec import Slot


class Exit(NamedTuple):
    """A tensor of gates or logits, at the point where it meets the streams or leaves the region."""

    node: Node
    users: list[Node]  # the users that are no part of the gates' own arithmetic
    # The earliest tensor that `node` only rearranges and that is laid out as a gate or as C.
    source: Node | None
    slot: Slot | None  # COMB if `source` is laid out as a matrix, and POST if as any gate


@dataclass(eq=False)
class Reading:
    """What the model computes from one tensor that is taken for streams, up to their gated sums."""

    region: Region

    @property
    def root(self) -> Node:
        """The node that is taken for the streams."""
        return self.region.seeds[Slot.RESIDUAL]

    @cached_property
    def gated(self) -> dict[Node, list[Expr]]:
        """The sums of the streams that are weighted by their own projection, with the weights."""
        return {n: w for n, w in self._sums.items() if _is_gated_sum(self.region, n)}

    @cached_property
    def fixed(self) -> dict[Node, list[Expr]]:
        """The sums of the streams that have constant weights, with the weights."""
        is_constant = self.region.recorder.is_constant
        return {n: weights for n, weights in self._sums.items() if all(map(is_constant, weights))}

    @property
    def collapses(self) -> bool:
        """Whether the streams are summed with gates of their own, or with constant weights."""
        return bool(self.gated or self.fixed)

    @cached_property
    def _sums(self) -> dict[Node, list[Expr]]:
        region = self.region
        roots = (node for node, _ in region.grids() if region.facts.root(node) is node)
        return {node: weights for node in roots if (weights := region.stream_weights(node))}

    @cached_property
    def projected(self) -> dict[Node, None]:
        """The tensors that have no width and depend on a projection, in the graph's order."""
        found: dict[Node, None] = {}
        for node, value in self.region.values.items():
            first = value[0] if isinstance(value, list) else value
            if first.size(Axis.WIDTH) == 1 and (
                any(argument in found for argument in aten.data_inputs(node))
                or self.region.recorder.is_projected(first.cells.flat[0])
            ):
                found[node] = None
        return found

    @cached_property
    def exits(self) -> list[Exit]:
        """The projected tensors that other code uses, in the graph's order."""
        region, found = self.region, []
        for node in filter(region.is_grid, self.projected):
            if users := [user for user in aten.data_users(node) if user not in self.projected]:
                laid_out = (
                    (source, slot)
                    for source in _moves_before(region, node)
                    for slot in (Slot.POST, Slot.COMB)
                    if region.holds(source, slot)
                )
                found.append(Exit(node, users, *next(laid_out, (None, None))))
        return found

    @property
    def has_gates(self) -> bool:
        """Whether the root is likely to be streams, and not a term of a sum of them."""
        is_product = aten.name(self.root) in aten.PRODUCTS
        return bool(self.gated) or (not is_product and any(one.source for one in self.exits))

    def returned_mix(self) -> tuple[Node, list[Expr]] | None:
        """Return a tensor Cᵀ · R that only leaves the graph, and its C in row-major order."""
        region, m = self.region, self.region.geometry.m
        streams = [(Source.STREAM, index) for index in range(m)]
        for node, grid in region.grids():
            users = aten.final_users(node) if region.geometry.fits(grid, Slot.RESIDUAL) else []
            if users and all(user.op == "output" for user in users):
                columns, rests = zip(
                    *(coefficients(x, streams) for x in grid.cells.flat), strict=True
                )
                comb = [column[index] for index in range(m) for column in columns]
                if not any(x.terms for x in rests) and all(map(region.recorder.is_projected, comb)):
                    return node, comb
        return None

    def holder(self, cells: list[Expr], slot: Slot) -> Node | None:
        """Return the first tensor that holds exactly this gate or matrix, if there is one."""
        return next((n for n in self.projected if self.region.holds(n, slot) == cells), None)


class Readings:
    """Keeps a graph's readings: one for each way of taking a tensor as M streams of width H."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._known: dict[tuple[Node, int, int, Dim], Reading] = {}
        self.gates: dict[Node, Node] = {}  # the streams behind each exit that is laid out as a gate

    def __iter__(self) -> Iterator[Reading]:
        return iter(list(self._known.values()))

    def get(self, root: Node, geometry: Geometry, read: bool) -> Reading | None:
        """Return the reading of `root` as [..., M, H]. If `read`, a missing one is made."""
        key = root, geometry.m, geometry.h, ()
        if read and key not in self._known:
            self.add(read_streams(self._facts, root, replace(geometry, dtype=aten.dtype(root))))
        return self._known.get(key)

    def tried(self, root: Node, geometry: Geometry, layout: Dim) -> Reading:
        """Return the reading of `root` in this layout. A new one is not kept until it is added."""
        known = self._known.get((root, geometry.m, geometry.h, layout))
        return known or read_streams(self._facts, root, geometry, layout)

    def add(self, reading: Reading) -> None:
        """Keep a reading, and note the gates that come from it."""
        root, region = reading.root, reading.region
        layout = region.layouts.get(Slot.RESIDUAL, ())
        self._known[root, region.geometry.m, region.geometry.h, layout] = reading
        self.gates |= {e.source: root for e in reading.exits if e.source and e.slot is Slot.POST}


def read_streams(facts: Facts, root: Node, geometry: Geometry, layout: Dim = ()) -> Reading:
    """Execute the graph symbolically from `root`, taken for streams, up to their gated sums.

    `layout` gives the root's factors if it is not [tokens, M, H] in row-major order.
    """
    seeds, layouts = {Slot.RESIDUAL: root}, {Slot.RESIDUAL: layout}
    return Reading(Region(facts, geometry, seeds, until=_is_gated_sum, layouts=layouts))


def _is_gated_sum(region: Region, node: Node) -> bool:
    weights = region.stream_weights(node) or []
    return all(w.terms for w in weights) and any(map(region.recorder.is_projected, weights))


def _moves_before(region: Region, node: Node) -> list[Node]:
    """List the arithmetic node that `node` only rearranges, and each step from there to `node`."""
    chain = [node]
    while aten.name(chain[-1]) in aten.MOVES and chain[-1].all_input_nodes[0] in region.values:
        chain.append(chain[-1].all_input_nodes[0])
    return chain[::-1]
