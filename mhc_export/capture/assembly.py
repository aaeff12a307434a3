"""Turns what was read from a tensor of streams into a PRE or a HEAD."""

from dataclasses import replace

import torch
from torch.fx import Node

from mhc_export.capture import formulas
from mhc_export.capture.algebra import NoMatchError
from mhc_export.capture.bilinear import Sums
from mhc_export.capture.match import Constant, Match, make_spec, module_of, settle, token_axes
from mhc_export.capture.parameters import canonical_parameters
from mhc_export.capture.probe import probe
from mhc_export.capture.reading import Reading
from mhc_export.spec import Gate, Kind, Mix, Op, Recipe, Slot


class IncompleteError(NoMatchError):
    """A part of the site is missing. `Reading.obstacle` may know why."""


def match_site(reading: Reading, sums: Sums, gates: dict[Node, Node]) -> Match:
    """`gates` gives the streams behind every gate in the graph."""
    region = reading.region
    facts, geometry, root = region.facts, region.geometry, region.seeds[Slot.RESIDUAL]
    inputs: dict[Slot, Node | Constant] = {Slot.RESIDUAL: root}
    outputs: dict[Slot, Node] = {}

    users = {node: sums.by_gate[node].spec.op for node in reading.gates if node in sums.by_gate}
    later = next((node for node, op in users.items() if op.has_head), None)
    spare = [node for node in reading.gates if node not in users]
    post = next((node for node, op in users.items() if op.has_post), spare[0] if spare else None)
    hidden: Node | None
    pre: formulas.Gate | None
    if reading.collapse:
        (hidden, pre), gate = reading.collapse, Gate.OWN
    else:
        hidden, inputs[Slot.PRE] = _delayed_collapse(reading, sums, gates, passes_on=bool(later))
        later = later or next((node for node in spare if node is not post), None)
        pre, gate = reading.gates[later] if later else None, Gate.DELAYED
        outputs |= {Slot.PRE_OUT: later} if later else {}
    if pre and pre.multiplier != 1:
        raise NoMatchError("the pre gate is a multiple of a sigmoid")

    # A leak is harmless if it cannot be the remains of a part that was not recognised.
    if post:
        harmless = bool(reading.comb) or (post in users and not users[post].has_comb)
    else:
        on_the_way = region.interior([hidden] if hidden else [])
        harmless = not reading.comb and reading.leaks.keys() <= on_the_way
    if reading.leaks and not harmless:
        raise IncompleteError("a value made from the projection is neither a gate nor C")

    recipe = Recipe(pre_eps=pre.eps if pre else 0.0)
    groups = [pre.logits if pre else None, None, None]
    op, transposed = Op(Kind.HEAD), frozenset[Slot]()
    if post or reading.comb or gate is Gate.DELAYED:
        op = Op(Kind.PRE, Mix.IDENTITY, gate)
    if post:
        found = reading.gates[post]
        outputs[Slot.POST_OUT], groups[1] = post, found.logits
        recipe = replace(recipe, post_mult=found.multiplier, post_eps=found.eps)
    if reading.comb:
        node, comb = reading.comb
        outputs[Slot.COMB_OUT], groups[2], op = node, comb.logits, replace(op, mix=comb.mix)
        # The op returns C the way round that POST wants it.
        transposed = frozenset([Slot.COMB_OUT] if _post_transposes(sums, node) else [])
        recipe = replace(
            recipe,
            softmax_eps=comb.softmax_eps,
            sinkhorn_eps=comb.sinkhorn_eps,
            sinkhorn_iters=comb.rounds,
            transpose_comb=int(comb.transposed != bool(transposed)),
        )
    rms_eps = formulas.same([one.rms_eps for group in groups for one in group or ()], "rms_eps")
    values = canonical_parameters(
        groups[: op.groups], op.group_rows(geometry.m), geometry.m, geometry.h
    )
    inputs |= {s: Constant.made_from(facts, v, region.constants) for s, v in values.items()}

    module = module_of(next(iter(outputs.values()), hidden))  # type: ignore[arg-type]
    settled, dtype = settle(facts, hidden, geometry.dtype) if hidden else (None, geometry.dtype)
    spec = make_spec(op, replace(recipe, rms_eps=rms_eps), geometry, dtype)
    tokens = token_axes(facts, facts.views[root], geometry)
    last = op.outputs[-1]
    match = Match(
        spec, tokens, inputs, outputs | ({last: hidden} if hidden else {}), transposed, module
    )
    probe(region, match)
    match = replace(match, outputs=outputs | ({last: settled} if settled else {}))
    if not match.is_placeable(facts):
        raise IncompleteError("the gate of the collapse is computed after the other gates")
    return match


def _post_transposes(sums: Sums, comb: Node) -> bool:
    return comb in sums.by_gate and Slot.COMB in sums.by_gate[comb].transposed


def _delayed_collapse(
    reading: Reading, sums: Sums, gates: dict[Node, Node], passes_on: bool
) -> tuple[Node | None, Node | Constant]:
    """The collapse of streams that do not use their own gate, and its weights."""
    root, m = reading.region.seeds[Slot.RESIDUAL], reading.region.geometry.m
    collapse = sums.collapses.get(root)
    receives = collapse and gates.get(collapse.node(Slot.PRE), root) is not root
    if not (passes_on or receives) or not (reading.gates or reading.comb):
        raise IncompleteError("the streams are not summed with a sigmoid gate of their projection")
    if collapse:
        return collapse.outputs[Slot.HIDDEN], collapse.inputs[Slot.PRE]
    node = _fixed_collapse(reading, sums)
    weights = reading.fixed[node] if node else [1.0] + [0.0] * (m - 1)
    return node, Constant(torch.tensor(weights, dtype=torch.float64).view(m, 1), ())


def _fixed_collapse(reading: Reading, sums: Sums) -> Node | None:
    """The collapse by constant weights whose result is used outside this region and POST."""
    facts = reading.region.facts
    for node in reading.fixed:
        users = [user for user in facts.consumers(node) if user not in sums.inside_posts]
        if any(facts.root(user) not in reading.fixed for user in users):
            return node
    return None


def match_mean(reading: Reading, sums: Sums) -> Match | None:
    """A head that is the plain mean of a POST's output."""
    region = reading.region
    facts, geometry, root = region.facts, region.geometry, region.seeds[Slot.RESIDUAL]
    for node, weights in reading.fixed.items():
        if all(weight == 1 / geometry.m for weight in weights):
            output, dtype = settle(facts, node, geometry.dtype)
            spec = make_spec(Op(Kind.HEAD, gate=Gate.MEAN), Recipe(), geometry, dtype)
            tokens = sums.posts[root].tokens
            match = Match(
                spec, tokens, {Slot.RESIDUAL: root}, {Slot.HIDDEN: node}, module=module_of(node)
            )
            probe(region, match)
            return replace(match, outputs={Slot.HIDDEN: output})
    return None
