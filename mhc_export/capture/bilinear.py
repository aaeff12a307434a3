"""Finds POST, and a collapse by a gate from elsewhere: sums of gate × stream products.

Walking back from a sum gives the tensors that could be its operands. Each assignment of roles
that their sizes allow is executed symbolically, and the one that gives the formula is taken.
"""

import itertools
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node

from mhc_export.capture import algebra, aten
from mhc_export.capture.algebra import Expr, NoMatchError
from mhc_export.capture.facts import Facts
from mhc_export.capture.match import Match, make_spec, module_of, settle, token_axes
from mhc_export.capture.probe import probe
from mhc_export.capture.region import Geometry, Region
from mhc_export.spec import Gate, Kind, Mix, Op, Recipe, Slot
from mhc_export.tensors import STREAM_DTYPES

_ANCHORS = aten.GATHERS | aten.PERMUTES | aten.CONTRACTIONS | {"addcmul"}
_ACCUMULATORS = ("addcmul", "addmm", "baddbmm")  # their first argument is added
_MAX_NODES = 4096  # M = 16 spelled as loops over i and j takes half of this
_MAX_LEAVES = 4
_MAX_ASSIGNMENTS = 256


@dataclass(frozen=True)
class Cone:
    """A sum of products of two, and the layout changes around them."""

    anchor: Node
    nodes: set[Node]
    operands: list[Node]  # roots, earliest first


@dataclass
class Sums:
    """Every POST, and every collapse by a gate from elsewhere, with indexes."""

    posts: dict[Node, Match] = field(default_factory=dict)  # by their output
    collapses: dict[Node, Match] = field(default_factory=dict)  # by their streams
    by_gate: dict[Node, Match] = field(default_factory=dict)  # by their post, comb and pre
    inside_posts: set[Node] = field(default_factory=set)


def find_sums(
    facts: Facts, streams: dict[Node, Geometry], gates: Container[Node], collapsed: Container[Node]
) -> Sums:
    """Adds each POST's output to `streams`. Those in `collapsed` already have their collapse."""
    sums = Sums()
    for node in facts.graph.nodes:
        cone = aten.name(node) in _ANCHORS and facts.numel(node) and _cone(facts, node, streams)
        if not cone:
            continue
        if match := _match_post(facts, cone, gates):
            output, size = match.outputs[Slot.RESIDUAL_OUT], match.spec.size
            tokens = facts.numel(output) // (size.m * size.h)
            streams[output] = Geometry(tokens, size.m, size.h, aten.dtype(output))
            sums.posts[output] = match
            sums.inside_posts |= cone.nodes
        elif not any(root in collapsed or root in sums.collapses for root in cone.operands) and (
            match := _match_collapse(facts, cone, streams)
        ):
            sums.collapses[match.node(Slot.RESIDUAL)] = match
        if match:
            sums.by_gate |= {match.node(s): match for s in match.inputs if not s.is_stream}
    return sums


def _cone(facts: Facts, anchor: Node, streams: Container[Node]) -> Cone | None:
    """Walk back from `anchor`, but not past known `streams`."""
    seen: set[tuple[Node, bool]] = set()
    leaves: set[Node] = set()
    pending = [(anchor, False)]
    while pending:
        node, factor = entry = pending.pop()
        if entry in seen or node in facts.constants or node in facts.fills:
            continue
        seen.add(entry)
        word = "" if node in streams and node is not anchor else aten.name(node)
        inputs = aten.data_inputs(node)
        if word in aten.MOVES:
            pending.append((inputs[0], factor))
        elif not factor and word in aten.GATHERS:
            pending += [(argument, False) for argument in inputs]
        elif not factor and word in aten.PRODUCTS:
            pending += [(a, word not in _ACCUMULATORS or a is not node.args[0]) for a in inputs]
        else:
            leaves.add(node)
        if len(leaves) > _MAX_LEAVES or len(seen) > _MAX_NODES:
            return None
    operands = {facts.root(node) for node, factor in seen if factor or node in leaves}
    floats = [n for n in operands if facts.numel(n) and aten.dtype(n).is_floating_point]
    if len(floats) < 2 or not any(factor for _, factor in seen):
        return None
    return Cone(anchor, {node for node, _ in seen}, sorted(floats, key=facts.order.__getitem__))


def _match_post(facts: Facts, cone: Cone, gates: Container[Node]) -> Match | None:
    """POST. With no C it is too common a formula, and counts only if `post` is one of `gates`."""
    numel = facts.numel(cone.anchor)
    ordered = sorted(cone.nodes, key=facts.order.__getitem__)
    for m, h in facts.stream_sizes(node for node in ordered if facts.numel(node) == numel):
        for op in (Op(Kind.POST), Op(Kind.POST, Mix.IDENTITY)):
            geometry = Geometry(numel // (m * h), m, h, torch.float32)
            for seeds in _assignments(facts, cone, geometry, op):
                if op.has_comb or seeds[Slot.POST] in gates:
                    with suppress(NoMatchError):
                        return _match(facts, cone, geometry, op, seeds)
    return None


def _match_collapse(facts: Facts, cone: Cone, streams: Mapping[Node, Geometry]) -> Match | None:
    """Σ_i pre[i] · R[i] over known streams, as a HEAD whose gate is an input."""
    op = Op(Kind.HEAD, gate=Gate.DELAYED)
    for root in cone.operands:
        geometry = streams.get(root)
        if geometry and facts.numel(cone.anchor) == geometry.tokens * geometry.h:
            for seeds in _assignments(facts, cone, geometry, op):
                if seeds[Slot.RESIDUAL] is root:
                    with suppress(NoMatchError):
                        return _match(facts, cone, geometry, op, seeds)
    return None


def _assignments(
    facts: Facts, cone: Cone, geometry: Geometry, op: Op
) -> Iterator[dict[Slot, Node]]:
    choices = []
    for slot in op.inputs:
        cells, width = geometry.layout(slot)
        choices.append(
            [n for n in cone.operands if facts.numel(n) == geometry.tokens * cells * width]
        )
    distinct = (nodes for nodes in itertools.product(*choices) if len(set(nodes)) == len(nodes))
    for nodes in itertools.islice(distinct, _MAX_ASSIGNMENTS):
        yield dict(zip(op.inputs, nodes, strict=True))


def _match(facts: Facts, cone: Cone, geometry: Geometry, op: Op, seeds: dict[Slot, Node]) -> Match:
    dtypes = {aten.dtype(node) for slot, node in seeds.items() if slot.is_stream}
    if not dtypes <= STREAM_DTYPES.keys():
        raise NoMatchError("the kernels have no such dtype")
    geometry = replace(geometry, dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32)
    region = Region(facts, geometry, seeds, within=cone.nodes)
    cells = region.holds(cone.anchor, Slot.RESIDUAL if op.has_post else Slot.HIDDEN)
    for transposed in (False, True):
        if cells == _formula(geometry, op, transposed):
            output, dtype = settle(facts, cone.anchor, geometry.dtype)
            shaped = [*facts.views[seeds[Slot.RESIDUAL]], *sorted(cone.nodes, key=facts.order.get)]  # type: ignore[arg-type]
            match = Match(
                make_spec(op, Recipe(), geometry, dtype),
                token_axes(facts, shaped, geometry),
                seeds,
                {op.outputs[0]: cone.anchor},
                frozenset([Slot.COMB] if transposed else []),
                module_of(cone.anchor),
            )
            probe(region, match)
            return replace(match, outputs={op.outputs[0]: output})
    raise NoMatchError("it is another formula")


def _formula(geometry: Geometry, op: Op, transposed: bool) -> list[Expr]:
    m, streams = geometry.m, geometry.symbols(Slot.RESIDUAL)

    def weighted(weights: list[Expr]) -> Expr:
        return algebra.total(w * stream for w, stream in zip(weights, streams, strict=True))

    if not op.has_post:
        return [weighted(geometry.symbols(Slot.PRE))]
    if op.has_comb:
        comb = geometry.symbols(Slot.COMB)
        streams = [
            weighted(comb[j * m : (j + 1) * m] if transposed else comb[j::m]) for j in range(m)
        ]
    (x,) = geometry.symbols(Slot.X)
    return [gate * x + r for gate, r in zip(geometry.symbols(Slot.POST), streams, strict=True)]
