"""Finds each POST, and each collapse by a gate from elsewhere: sums of gate × stream products.

Walking back from a sum gives the tensors that could be its operands. Each assignment of roles that
their sizes allow is executed symbolically, and the gates are read off as the streams' coefficients.
"""

import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from mhc_export.capture import algebra, aten
from mhc_export.capture.algebra import Expr, NoMatchError, Source, Term
from mhc_export.capture.facts import Facts
from mhc_export.capture.grid import Axis, Dim, layout_of
from mhc_export.capture.layouts import rearranged_from, ways_to_read
from mhc_export.capture.match import (
    Constant,
    Input,
    Match,
    axis_orders,
    make_spec,
    module_of,
    output_for,
    token_axes,
)
from mhc_export.capture.probe import probe
from mhc_export.capture.reading import Reading, Readings
from mhc_export.capture.region import Geometry, Region
from mhc_export.spec import MAX_STREAMS, Gate, Kind, Mix, Op, Recipe, Slot
from mhc_export.tensors import STREAM_DTYPES

_ANCHORS = aten.GATHERS | aten.PERMUTES | aten.CONTRACTIONS | {"addcmul"}
_ACCUMULATORS = ("addcmul", "addmm", "baddbmm")  # their first argument is added
_MAX_NODES = 4096  # M = 16 spelled as loops over i and j takes half of this
_MAX_LEAVES = 4
_MAX_ASSIGNMENTS = 256


@dataclass(frozen=True)
class Cone:
    """The nodes of a sum of products that ends at `anchor`, with the reshapes around them."""

    anchor: Node
    nodes: set[Node]
    leaves: set[Node]  # where the walk back from the anchor ended
    operands: list[Node]  # the roots that could be the streams, x or a gate, earliest first


@dataclass(frozen=True, eq=False)
class Post:
    """A POST that was found: R'[j] = post[j] · (x + bias) + Σ_i C[i, j] · R[i]."""

    cone: Cone
    region: Region
    post: list[Expr]
    comb: list[Expr] | None  # row-major; None for the identity
    bias: Constant | None
    tokens: tuple[object, ...]
    orders: Mapping[Slot, tuple[int, ...]]

    @property
    def streams(self) -> Node:
        """The root of the streams R that it mixes."""
        return self.region.seeds[Slot.RESIDUAL]

    def match(self, gates: Mapping[Slot, Input], transposed: bool = False) -> Match:
        """Make the op that takes its gates from these sources. The caller must probe it."""
        facts, anchor, seeds = self.region.facts, self.cone.anchor, self.region.seeds
        output, dtype = output_for(facts, anchor, _stream_dtype(seeds))
        op = Op(Kind.POST, Mix.DEEPSEEK if self.comb else Mix.IDENTITY)
        return Match(
            make_spec(op, Recipe(), self.region.geometry, dtype),
            self.tokens,
            {**seeds, **gates},
            {Slot.RESIDUAL_OUT: output},
            {Slot.RESIDUAL_OUT: anchor},
            frozenset([Slot.COMB] if transposed else []),
            module_of(anchor),
            bias=self.bias,
            orders=self.orders,
        )


@dataclass
class Sums:
    """Every POST of a graph, and every collapse by a gate from elsewhere."""

    posts: list[Post] = field(default_factory=list)
    # The POSTs whose gates are made from the streams that they mix, by the reading of those.
    own: dict[Reading, Post] = field(default_factory=dict)
    # The other POSTs, each matched as an op that takes its gates as inputs.
    alone: dict[Post, Match] = field(default_factory=dict)
    collapses: dict[Node, Match] = field(default_factory=dict)  # keyed by their streams
    # The matches in `alone` and `collapses`, keyed by each gate that they take.
    by_gate: dict[Node, Match] = field(default_factory=dict)
    inside: set[Node] = field(default_factory=set)  # the nodes of each POST and of its own gates
    outputs: set[Node] = field(default_factory=set)  # each R', also after its cast


def find_sums(facts: Facts, readings: Readings) -> Sums:
    """Try each sum in the graph as a POST, or else as a collapse by a gate from elsewhere.

    Streams that turn out to have gates with no projection are added to `readings`.
    """
    sums = Sums()
    streams = {reading.root: reading.region.geometry for reading in readings if reading.has_gates}
    collapsed = {reading.root for reading in readings if reading.gated}
    for node in facts.graph.nodes:
        if aten.name(node) not in _ANCHORS or node in sums.inside or not facts.numel(node):
            continue
        match, cone = None, _cone(facts, node, streams)
        found = cone and _find_post(facts, cone, readings, streams)
        if not (found and isinstance(found[1], Reading) and found[1].collapses):
            found = _find_site(facts, node, cone, readings, streams) or found
        if found and found[1] in sums.own:  # a PRE gives gates to one POST
            found = match_alone(facts, found[0].cone, readings.gates)
        if found:
            post, source = found
            if isinstance(source, Match):
                match = sums.alone[post] = source
            else:
                sums.own[source] = post
            anchor = post.cone.anchor
            outputs = {anchor, output_for(facts, anchor, _stream_dtype(post.region.seeds))[0]}
            streams |= {n: replace(post.region.geometry, dtype=aten.dtype(n)) for n in outputs}
            sums.posts.append(post)
            sums.outputs |= outputs
            sums.inside |= post.region.interior([anchor])
        elif (
            cone
            and not any(root in collapsed or root in sums.collapses for root in cone.operands)
            and (match := _match_collapse(facts, cone, streams))
        ):
            sums.collapses[match.node(Slot.RESIDUAL)] = match
        if match:
            sums.by_gate |= {match.node(s): match for s in match.inputs if not s.is_stream}
    return sums


def _cone(
    facts: Facts, anchor: Node, streams: Container[Node], to_shared: bool = False
) -> Cone | None:
    """Walk back from `anchor` through sums and one layer of products, but not past `streams`.

    Return None if this is no sum of products of a few tensors. With `to_shared`, the walk also ends
    at a whole term that has other uses. The streams of a POST with no C are such a term.
    """
    seen: set[tuple[Node, bool]] = set()
    leaves: set[Node] = set()
    pending, multiplies = [(anchor, False)], False
    while pending:
        node, factor = entry = pending.pop()
        if entry in seen or facts.is_fixed(node):
            continue
        seen.add(entry)
        whole = to_shared and not factor and facts.numel(node) == facts.numel(anchor)
        known = node in streams or (whole and len(facts.consumers(node)) > 1)
        word = "" if known and node is not anchor else aten.name(node)
        inputs = aten.data_inputs(node)
        if word in aten.MOVES:
            pending.append((inputs[0], factor))
        elif not factor and (word in aten.GATHERS or (word and _only_scales(facts, node))):
            pending += [(argument, False) for argument in inputs]
        elif not factor and word in aten.PRODUCTS:
            pending += [(a, word not in _ACCUMULATORS or a is not node.args[0]) for a in inputs]
            multiplies = True
        else:
            leaves.add(node)
        if len(leaves) > _MAX_LEAVES or len(seen) > _MAX_NODES:
            return None
    operands = {facts.root(node) for node, factor in seen if factor or node in leaves}
    floats = [n for n in operands if facts.numel(n) and aten.dtype(n).is_floating_point]
    if len(floats) < 2 or not multiplies:
        return None
    return Cone(anchor, {node for node, _ in seen}, leaves, facts.in_order(floats))


def _only_scales(facts: Facts, node: Node) -> bool:
    """Whether the node multiplies the result of a product by one fixed number."""
    if aten.name(node) not in aten.SCALINGS:
        return False
    varying = [n for n in aten.data_inputs(node) if n not in facts.constants or facts.numel(n) > 1]
    if len(varying) != 1 or (aten.name(node) == "div" and varying[0] is not node.args[0]):
        return False
    return aten.name(aten.origin(varying[0])) in aten.PRODUCTS


def _find_post(
    facts: Facts, cone: Cone, readings: Readings, streams: Container[Node]
) -> tuple[Post, Reading | Match] | None:
    """Read the cone as a POST. Return it with the reading that makes its gates, if one does.

    Otherwise it comes with a match that takes the gates as inputs.
    """
    for geometry in _geometries(facts, cone):
        for seeds in _assignments(facts, cone, geometry, (Slot.RESIDUAL, Slot.X)):
            root = seeds[Slot.RESIDUAL]
            static = len(cone.leaves) == 2
            reading = readings.get(root, geometry, read=static)
            if reading and (post := _own_post(cone, reading, seeds[Slot.X], streams)):
                return post, reading
    if found := match_alone(facts, cone, readings.gates):
        post, _ = found
        # Gates may be made from the streams' squares alone.
        reading = readings.get(post.streams, post.region.geometry, read=True)
        if reading and (own := _own_post(cone, reading, post.region.seeds[Slot.X], streams)):
            return own, reading
    return found


def _find_site(
    facts: Facts, anchor: Node, cone: Cone | None, readings: Readings, streams: Container[Node]
) -> tuple[Post, Reading] | None:
    """Find a POST whose streams have another layout, or whose gates have no projection.

    Such streams are no candidates, so they count only if they are also collapsed.
    """
    if aten.name(anchor) not in ("add", *_ACCUMULATORS):
        return None
    shorter, numel = _cone(facts, anchor, streams, to_shared=True), facts.numel(anchor)
    for one in filter(None, [shorter] if cone == shorter else [shorter, cone]):
        wholes = (node for node in one.operands if facts.numel(node) == numel)
        roots = facts.in_order({root for node in wholes for root in rearranged_from(facts, node)})
        for root, x in itertools.product(roots, one.operands):
            m, rest = divmod(numel, facts.numel(x))
            if rest or not 1 < m <= MAX_STREAMS or len(facts.consumers(root)) < 2:
                continue
            for geometry, layout in ways_to_read(facts, root, m):
                reading = readings.tried(root, geometry, layout)
                without_streams = layout_of(f for f in layout if f.axis is not Axis.SMALL)
                for of_x in dict.fromkeys([without_streams, ()]) if reading.collapses else ():
                    if post := _own_post(one, reading, x, streams, of_x):
                        readings.add(reading)
                        return post, reading
    return None


def _own_post(
    cone: Cone, reading: Reading, x: Node, streams: Container[Node], layout: Dim = ()
) -> Post | None:
    """Read the cone as a POST whose gates come from `reading`, or return None.

    `x` is the sublayer's output, and `layout` gives its factors.
    """
    parent, facts = reading.region, reading.region.facts
    seeds, layouts = {**parent.seeds, Slot.X: x}, {**parent.layouts, Slot.X: layout}
    geometry = replace(parent.geometry, dtype=_stream_dtype(seeds))
    try:
        region = Region(
            facts, geometry, seeds, cone.nodes, layouts=layouts, parent=parent, kept=cone.leaves
        )
        post = _read_post(cone, region)
    except NoMatchError:
        return None
    # The sublayer's bias may be added last.
    (user, *others) = facts.consumers(cone.anchor) or [cone.anchor]
    longer = aten.name(user) == "add" and not others and user is not cone.anchor
    wider = _cone(facts, user, streams) if longer else None
    if wider and wider.leaves == cone.leaves:
        return _own_post(wider, reading, x, streams, layout) or post
    return post


def match_alone(facts: Facts, cone: Cone, gates: Container[Node]) -> tuple[Post, Match] | None:
    """Match the cone as a POST whose gates are tensors of the graph, or return None.

    With no C the formula is too common, so it counts only if its gate is one of `gates`.
    """
    for geometry in _geometries(facts, cone):
        for op in (Op(Kind.POST), Op(Kind.POST, Mix.IDENTITY)):
            for seeds in _assignments(facts, cone, geometry, op.inputs):
                if not op.has_comb and seeds[Slot.POST] not in gates:
                    continue
                with suppress(NoMatchError):
                    region = Region(
                        facts, replace(geometry, dtype=_stream_dtype(seeds)), seeds, cone.nodes
                    )
                    post, given = _read_post(cone, region), region.symbols.get(Slot.COMB)
                    turned = given and region.geometry.transposed(given)
                    if post.post == region.symbols[Slot.POST] and post.comb in (given, turned):
                        match = post.match({}, transposed=post.comb != given)
                        probe(region, [match])
                        return post, match
    return None


def _read_post(cone: Cone, region: Region) -> Post:
    """Read post, C and any bias off the formula of the cone's anchor. Raises NoMatchError."""
    facts, geometry, m = region.facts, region.geometry, region.geometry.m
    grid: Any = region.values.get(cone.anchor)
    if not region.is_grid(cone.anchor) or not geometry.fits(grid, Slot.RESIDUAL, dense=False):
        raise NoMatchError("it is not a tensor of streams")
    roles = [*((Source.STREAM, i) for i in range(m)), (Source.SUBLAYER, 0)]
    columns, rests = zip(*(algebra.coefficients(x, roles) for x in grid.cells.flat), strict=True)
    post, comb = [column[m] for column in columns], [c[i] for i in range(m) for c in columns]
    if not any(x.terms for x in post) or not any(x.terms for x in comb):
        raise NoMatchError("it lacks the streams or the sublayer's output")
    bias = None
    if any(rest.terms for rest in rests):
        weights = next(term.weights for rest in rests for term in rest.terms)
        if not weights or list(rests) != [x * Expr({Term(weights=weights): 1.0}) for x in post]:
            raise NoMatchError("it adds something other than the sublayer's bias")
        bias = Constant.made_from(facts, region.recorder.product(weights), region.constants)
    identity = comb == [algebra.number(i == j) for i in range(m) for j in range(m)]
    shaped = [*facts.views[region.seeds[Slot.RESIDUAL]], *facts.in_order(cone.nodes)]
    tokens = token_axes(region, shaped)
    laid_out = {slot: region.seeds[slot] for slot in region.layouts}
    orders = axis_orders(region, laid_out | {Slot.RESIDUAL_OUT: cone.anchor}, tokens)
    return Post(cone, region, post, None if identity else comb, bias, tokens, orders)


def _match_collapse(facts: Facts, cone: Cone, streams: Mapping[Node, Geometry]) -> Match | None:
    """Match Σ_i pre[i] · R[i] over known streams, as a HEAD whose gate is an input."""
    op, anchor = Op(Kind.HEAD, gate=Gate.DELAYED), cone.anchor
    for root in cone.operands:
        geometry = streams.get(root)
        if not geometry or facts.numel(anchor) != geometry.tokens * geometry.h:
            continue
        for seeds in _assignments(facts, cone, geometry, op.inputs):
            if seeds[Slot.RESIDUAL] is not root:
                continue
            region = Region(facts, geometry, seeds, cone.nodes)
            if region.stream_weights(anchor) != region.symbols[Slot.PRE]:
                continue
            with suppress(NoMatchError):
                output, dtype = output_for(facts, anchor, geometry.dtype)
                match = Match(
                    make_spec(op, Recipe(), geometry, dtype),
                    token_axes(region, [*facts.views[root], *facts.in_order(cone.nodes)]),
                    seeds,
                    {Slot.HIDDEN: output},
                    {Slot.HIDDEN: anchor},
                    module=module_of(anchor),
                )
                probe(region, [match])
                return match
    return None


def _geometries(facts: Facts, cone: Cone) -> list[Geometry]:
    """List the sizes that the streams could have, going by the shapes in the cone."""
    numel = facts.numel(cone.anchor)
    whole = (node for node in facts.in_order(cone.nodes) if facts.numel(node) == numel)
    return [Geometry(numel // (m * h), m, h, torch.float32) for m, h in facts.stream_sizes(whole)]


def _assignments(
    facts: Facts, cone: Cone, geometry: Geometry, slots: Sequence[Slot]
) -> Iterator[dict[Slot, Node]]:
    """Yield each way to give the cone's operands the roles in `slots` that their sizes allow."""
    choices = []
    for slot in slots:
        cells, width = geometry.sizes(slot)
        numel = geometry.tokens * cells * width
        choices.append([node for node in cone.operands if facts.numel(node) == numel])
    distinct = (nodes for nodes in itertools.product(*choices) if len(set(nodes)) == len(nodes))
    for nodes in itertools.islice(distinct, _MAX_ASSIGNMENTS):
        yield dict(zip(slots, nodes, strict=True))


def _stream_dtype(seeds: Mapping[Slot, Node]) -> torch.dtype:
    """Return the dtype of the op's streams: that of the seeds if they agree, or else a wider."""
    dtypes = {aten.dtype(node) for slot, node in seeds.items() if slot.is_stream}
    if len(dtypes) == 1:
        return dtypes.pop()
    return torch.float32 if dtypes <= STREAM_DTYPES.keys() else torch.float64
