"""Turns what was read from a tensor of streams into a PRE with its POST, or into a HEAD."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.fx import Node

from mhc_export.capture import aten
from mhc_export.capture.algebra import Expr, NoMatchError, number
from mhc_export.capture.grid import layout_of
from mhc_export.capture.live import is_live
from mhc_export.capture.match import (
    Constant,
    Input,
    Match,
    OutputOf,
    axis_orders,
    make_spec,
    module_of,
    output_for,
    token_axes,
)
from mhc_export.capture.named import Named, read_gates
from mhc_export.capture.posts import Post, Sums
from mhc_export.capture.probe import probe
from mhc_export.capture.reading import Reading, read_streams
from mhc_export.spec import Gate, Kind, Mix, Op, Recipe, Slot

_GATE_SLOTS = (Slot.PRE_OUT, Slot.POST_OUT, Slot.COMB_OUT)


class IncompleteError(NoMatchError):
    """A part of the site is missing. What stopped its region may say why."""


@dataclass
class _Parts:
    """The pieces of a site, filled in as they are found."""

    hidden: Node | None = None  # the collapse
    weights: Input | None = None  # the collapse's weights, if they are not the site's own pre gate
    gates: dict[Slot, list[Expr]] = field(default_factory=dict)  # each gate's formula, by slot
    nodes: dict[Slot, Node] = field(default_factory=dict)  # tensors that hold those gates
    mixed: Node | None = None  # Cᵀ · R, where the graph ends before the rest of POST
    transposed: bool = False  # whether the tensor for C holds its transpose


def match_site(reading: Reading, sums: Sums, gates: Mapping[Node, Node]) -> list[Match]:
    """Match a reading as a PRE or HEAD, followed by the POST that uses its gates if there is one.

    `gates` maps every gate in the graph to the streams that it is made from. Raises NoMatchError.
    """
    region, post = reading.region, sums.own.get(reading)
    facts, geometry = region.facts, region.geometry
    parts = _find_parts(reading, sums, gates)
    has_pre = parts.weights is not None or any(slot in parts.gates for slot in _GATE_SLOTS[1:])
    slots = _GATE_SLOTS[: 3 if Slot.COMB_OUT in parts.gates else 2 if has_pre else 1]
    kind, gate = Kind.PRE if has_pre else Kind.HEAD, Gate.DELAYED if parts.weights else Gate.OWN

    if named := _named(reading, parts, slots):
        op = Op(kind, named.mix if has_pre else Mix.DEEPSEEK, gate)
        recipe, values = named.recipe, named.parameters
    else:
        mixed = post or Slot.COMB_OUT in slots or parts.nodes.get(Slot.POST_OUT) in sums.by_gate
        if not mixed and aten.origin(reading.root, sums.outputs) not in sums.outputs:
            raise IncompleteError("no post · x + Cᵀ · R was found before or after this sum")
        zeros = [number(0)] * geometry.m
        program, fn, base = region.recorder.finish([parts.gates.get(s, zeros) for s in slots])
        op = Op(kind, Mix.IDENTITY if len(slots) == 2 else Mix.DEEPSEEK, gate, program=program)
        recipe, values = Recipe(), {Slot.FN: fn, Slot.BASE: base}

    whole = post.region if post else region
    inputs: dict[Slot, Input] = {Slot.RESIDUAL: reading.root}
    inputs |= {Slot.PRE: parts.weights} if parts.weights else {}
    inputs |= {slot: Constant.made_from(facts, v, whole.constants) for slot, v in values.items()}
    outputs, compared, dtype = dict(parts.nodes), dict(parts.nodes), geometry.dtype
    if parts.hidden:
        compared[op.outputs[-1]] = parts.hidden
        outputs[op.outputs[-1]], dtype = output_for(facts, parts.hidden, dtype)
    last = post.cone.anchor if post else parts.mixed
    tokens = post.tokens if post else token_axes(region, facts.views[reading.root])
    moved = {Slot.RESIDUAL: reading.root} | ({op.outputs[-1]: parts.hidden} if parts.hidden else {})
    pre = Match(
        make_spec(op, recipe, geometry, dtype),
        tokens,
        inputs,
        outputs,
        compared,
        frozenset([Slot.COMB_OUT] if parts.transposed else []),
        module_of(next(iter(compared.values()), last or reading.root)),
        orders=axis_orders(region, {s: n for s, n in moved.items() if n in region.values}, tokens),
        before=last,
    )
    matches = [pre]
    if post:
        pairs = {Slot.POST: Slot.POST_OUT} | ({Slot.COMB: Slot.COMB_OUT} if post.comb else {})
        matches.append(post.match({slot: OutputOf(pre, given) for slot, given in pairs.items()}))
    elif parts.mixed:
        matches.append(_mix_alone(reading, parts.mixed, pre))
    probe(whole, matches)
    if parts.hidden in whole.given:  # with no sublayer between them, it is also the POST's x
        probe(region, [pre])
    if not pre.is_placeable(facts):
        raise NoMatchError("the gate of the collapse is computed after the other gates")
    return matches


def _mix_alone(reading: Reading, node: Node, pre: Match) -> Match:
    """Match Cᵀ · R as a POST that adds nothing to the streams."""
    region, geometry = reading.region, reading.region.geometry
    output, dtype = output_for(region.facts, node, geometry.dtype)
    inputs: dict[Slot, Input] = {
        Slot.X: Constant(torch.zeros(geometry.h), ()),
        Slot.RESIDUAL: reading.root,
        Slot.POST: Constant(torch.zeros(geometry.m, 1), ()),
        Slot.COMB: OutputOf(pre, Slot.COMB_OUT),
    }
    return Match(
        make_spec(Op(Kind.POST), Recipe(), geometry, dtype),
        pre.tokens,
        inputs,
        {Slot.RESIDUAL_OUT: output},
        {Slot.RESIDUAL_OUT: node},
        module=module_of(node),
        orders=axis_orders(region, {Slot.RESIDUAL: reading.root}, pre.tokens),
    )


def _named(reading: Reading, parts: _Parts, slots: Sequence[Slot]) -> Named | None:
    """Recognise the site's gates as a named op's. This may swap pre and post in `parts`."""
    recorder = reading.region.recorder
    named = read_gates(recorder, [parts.gates.get(slot) for slot in slots])
    if not named and parts.weights and all(slot in parts.nodes for slot in slots[:2]):
        # Two gates that only leave the graph can take each other's place.
        order = [slots[1], slots[0], *slots[2:]]
        if named := read_gates(recorder, [parts.gates.get(slot) for slot in order]):
            if any(aten.name(user) for s in slots[:2] for user in aten.final_users(parts.nodes[s])):
                return None
            parts.nodes |= {slots[0]: parts.nodes[slots[1]], slots[1]: parts.nodes[slots[0]]}
    return named


def _find_parts(reading: Reading, sums: Sums, gates: Mapping[Node, Node]) -> _Parts:
    """Find the collapse and the gates of a reading, and the tensors that hold them."""
    region, post, parts = reading.region, sums.own.get(reading), _Parts()
    parts.hidden = next((node for node in reading.gated if node not in sums.inside), None)
    if parts.hidden:
        parts.gates[Slot.PRE_OUT] = reading.gated[parts.hidden]
    if post:
        parts.gates[Slot.POST_OUT] = post.post
        if node := reading.holder(post.post, Slot.POST):
            parts.nodes[Slot.POST_OUT] = node
    if post and post.comb:
        parts.gates[Slot.COMB_OUT] = post.comb
        for transposed, comb in enumerate((post.comb, region.geometry.transposed(post.comb))):
            node, other = reading.holder(comb, Slot.COMB), parts.nodes.get(Slot.COMB_OUT)
            if node and (not other or region.facts.order[node] < region.facts.order[other]):
                parts.nodes[Slot.COMB_OUT], parts.transposed = node, bool(transposed)

    spare = _other_exits(reading, sums, parts)
    # One product may give the collapse and Cᵀ · R, and then no tensor holds C.
    if (
        parts.hidden
        and Slot.COMB_OUT not in parts.gates
        and not post
        and (mix := reading.returned_mix())
    ):
        parts.mixed, parts.gates[Slot.COMB_OUT] = mix
    if not parts.hidden:
        later = [node for node in spare if node in sums.by_gate]
        if node := next(iter(later or spare), None):
            parts.nodes[Slot.PRE_OUT] = node
            parts.gates[Slot.PRE_OUT] = list(region.values[node].cells.flat)
        _other_collapse(reading, sums, gates, parts)
    return parts


def _other_exits(reading: Reading, sums: Sums, parts: _Parts) -> list[Node]:
    """Return the gates that leave the site with no role yet.

    If the site has no POST of its own, this first takes its post gate and C from what leaves it,
    and puts them in `parts`.
    """
    region, own = reading.region, reading in sums.own
    on_the_way = region.interior([parts.hidden] if parts.hidden else [])
    exits = [
        one
        for one in reading.exits
        if not (one.node in on_the_way or one.source in on_the_way)
        and not (own and one.source in sums.inside)
    ]
    spare = list(dict.fromkeys(e.source for e in exits if e.source and e.slot is Slot.POST))
    if own:
        return [
            n for n in spare if n in sums.by_gate or not any(map(aten.name, aten.final_users(n)))
        ]
    if any(not e.source or any(user in region.stops for user in e.users) for e in exits):
        raise IncompleteError("a value made from the projection is neither a gate nor C")
    # Of several matrices, the last has had the most rounds.
    comb = [e.source for e in exits if e.slot is Slot.COMB][-1:]
    posts = [n for n in spare if n in sums.by_gate and sums.by_gate[n].spec.op.has_post]
    posts += [n for n in spare if n not in sums.by_gate]
    for slot, node in ((Slot.POST_OUT, next(iter(posts), None)), (Slot.COMB_OUT, [*comb, None][0])):
        if node:
            parts.nodes[slot], parts.gates[slot] = node, list(region.values[node].cells.flat)
    return [node for node in spare if node not in posts[:1]]


def _other_collapse(
    reading: Reading, sums: Sums, gates: Mapping[Node, Node], parts: _Parts
) -> None:
    """Find the collapse of streams that do not use a gate from their own projection."""
    root, recorder = reading.root, reading.region.recorder
    missing = IncompleteError("the streams are not summed into one input for the sublayer")
    passes_on = parts.nodes.get(Slot.PRE_OUT) in sums.by_gate or len(parts.gates) == 3
    if not parts.gates:
        raise missing
    if collapse := sums.collapses.get(root):
        given = collapse.node(Slot.PRE)
        is_input = aten.origin(given).op == "placeholder" and len(parts.gates) > 1
        if not (passes_on or is_input or gates.get(given, root) is not root):
            raise missing
        parts.hidden, parts.weights = collapse.outputs[Slot.HIDDEN], given
        return
    parts.hidden = _fixed_collapse(
        reading, sums.inside | reading.region.interior(parts.nodes.values())
    )
    if passes_on and (parts.hidden or reading in sums.own):
        first = torch.eye(recorder.m, 1, dtype=torch.float64)
        weights = recorder.static_gate(reading.fixed[parts.hidden]) if parts.hidden else first
        parts.weights = Constant(weights, ())
    elif parts.hidden and reading in sums.own:
        parts.nodes.pop(Slot.PRE_OUT, None)
        parts.gates[Slot.PRE_OUT] = reading.fixed[parts.hidden]
    else:
        raise missing


def _fixed_collapse(reading: Reading, explained: set[Node]) -> Node | None:
    """Return the sum of the streams with constant weights that the rest of the model uses.

    Uses by other such sums, and by `explained` nodes, do not count.
    """
    facts, fixed = reading.region.facts, reading.fixed

    def is_used(node: Node) -> bool:
        users = [user for user in facts.consumers(node) if user not in explained]
        return any(facts.root(user) not in fixed for user in users)

    # A sum of the most streams comes first: a single one may only be a term of another tensor.
    used = (node for node in fixed if is_used(node))
    return max(used, key=lambda node: sum(bool(w.terms) for w in fixed[node]), default=None)


def match_fixed_head(post: Post, match: Match) -> Match | None:
    """Match the mean, the sum or another fixed sum of all the streams after a POST, as a HEAD."""
    facts, anchor = post.region.facts, post.cone.anchor
    root = match.outputs[Slot.RESIDUAL_OUT]
    geometry = replace(post.region.geometry, dtype=aten.dtype(root))
    reading = read_streams(facts, root, geometry, layout_of(post.region.values[anchor].factors))
    node = _fixed_collapse(reading, set())
    if not node or not all(weight.terms for weight in reading.fixed[node]):
        return None
    weights: Tensor = reading.region.recorder.static_gate(reading.fixed[node])
    mean = not is_live(weights) and bool((weights == 1 / geometry.m).all())
    inputs: dict[Slot, Input] = {Slot.RESIDUAL: OutputOf(match, Slot.RESIDUAL_OUT, geometry.dtype)}
    inputs |= (
        {} if mean else {Slot.PRE: Constant.made_from(facts, weights, reading.region.constants)}
    )
    output, dtype = output_for(facts, node, geometry.dtype)
    op = Op(Kind.HEAD, gate=Gate.MEAN if mean else Gate.DELAYED)
    spec = make_spec(op, Recipe(), geometry, dtype)
    head = Match(
        spec,
        post.tokens,
        inputs,
        {Slot.HIDDEN: output},
        {Slot.HIDDEN: node},
        module=module_of(node),
        orders=axis_orders(reading.region, {Slot.HIDDEN: node}, post.tokens),
    )
    probe(reading.region, [head])
    return head
