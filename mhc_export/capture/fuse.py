"""Fuses the `torch.ops.mhc` nodes of a graph with each other and with their neighbours."""

import math
from contextlib import suppress
from dataclasses import replace

from torch.fx import Node

from mhc_export.capture import aten
from mhc_export.capture.algebra import NoMatchError, Term
from mhc_export.capture.editor import MODULE
from mhc_export.capture.facts import Facts
from mhc_export.capture.finite import refuse_broken_weights
from mhc_export.capture.match import Constant, Input, Match, module_of, output_for
from mhc_export.capture.named import read_rms_norm
from mhc_export.capture.probe import probe_norm
from mhc_export.capture.region import Geometry, Region
from mhc_export.ops import OP_OF_TARGET
from mhc_export.reference import stream_count
from mhc_export.spec import OPS, Kind, Recipe, Size, Slot, Spec
from mhc_export.tensors import STREAM_DTYPES, TORCH_DTYPES

_COPIES = (aten.MOVES - aten.CASTS) | {"stack", "cat", "concat", "concatenate"}


def spec_of(node: Node) -> Spec:
    """Read the op, the sizes and the recipe off a `torch.ops.mhc` node."""
    op = OP_OF_TARGET[node.target]
    values = {slot: arg.meta["val"] for slot, arg in zip(op.inputs, node.args, strict=True)}  # type: ignore[union-attr]
    residual = values[Slot.RESIDUAL]
    size = Size(
        int(stream_count(op, values)), int(residual.shape[-1]), STREAM_DTYPES[residual.dtype]
    )
    return Spec(op, size, Recipe(**node.kwargs))  # type: ignore[arg-type]


def fuse(facts: Facts) -> list[Match]:
    """Return a match for every op in the graph, fused with its neighbours where that is exact."""
    done: list[Match] = []
    posts: dict[Node, Match] = {}  # the POSTs that are not fused yet, by their output
    for node in facts.graph.nodes:
        if node.target not in OP_OF_TARGET or not node.users:
            continue
        match = _with_source(facts, _with_norm(facts, _as_match(facts, node)))
        if match.spec.op.kind is Kind.POST:
            posts[node] = match
            continue
        streams = facts.root(match.node(Slot.RESIDUAL))
        if streams in posts and (boundary := _boundary(facts, posts[streams], match)):
            match = boundary
            del posts[streams]
        done.append(match)
    return done + list(posts.values())


def _as_match(facts: Facts, node: Node) -> Match:
    """Describe an op that is in the graph already as a match that replaces itself."""
    spec = spec_of(node)
    inputs: dict[Slot, Input] = {}
    for slot, argument in zip(spec.op.inputs, node.args, strict=True):
        assert isinstance(argument, Node)
        inputs[slot] = argument
        sources: dict[Node, object] = {argument: None} if argument in facts.stored else {}
        if slot.is_parameter and argument in facts.constants and argument not in facts.stored:
            inputs[slot] = Constant.made_from(facts, facts.value(argument, sources), sources)
        refuse_broken_weights(facts, sources)
    outputs = {spec.op.outputs[0]: node}
    if len(spec.op.outputs) > 1:
        outputs = {spec.op.outputs[user.args[1]]: user for user in node.users}  # type: ignore[index]
    residual = node.args[spec.op.inputs.index(Slot.RESIDUAL)].meta["val"]  # type: ignore[union-attr]
    tokens = tuple(residual.shape[: -1 if spec.op.equal else -2])
    return Match(spec, tokens, inputs, outputs, module=node.meta.get(MODULE, module_of(node)))


def _geometry(facts: Facts, match: Match, m: int) -> Geometry:
    size = match.spec.size
    tokens = math.prod(facts.number(axis) or 0 for axis in match.tokens)
    return Geometry(tokens, m, size.h, TORCH_DTYPES[size.dtype])


def _with_norm(facts: Facts, match: Match) -> Match:
    """Fuse an RMSNorm into the op, if the norm is the only consumer of the op's collapse."""
    op, geometry = match.spec.op, _geometry(facts, match, m=1)
    hidden = match.outputs.get(op.outputs[-1])
    if op.norm or op.kind is Kind.POST or hidden is None:
        return match

    def read(region: Region, node: Node) -> tuple[Term, float, float] | None:
        cells = region.holds(node, Slot.HIDDEN)
        return read_rms_norm(region.recorder, cells[0]) if cells else None

    def is_weighted(region: Region, node: Node) -> bool:
        return bool((found := read(region, node)) and found[0].weights)

    region = Region(facts, geometry, {Slot.RESIDUAL: hidden}, until=is_weighted)
    norms = [(node, found) for node, _ in region.grids() if (found := read(region, node))]
    for node, (term, gain, eps) in sorted(norms, key=lambda item: not item[1][0].weights):
        output, dtype = output_for(facts, node, geometry.dtype)
        inside = region.interior([node]) | set(facts.views[hidden])
        private = all(user in inside for n in inside - {node} for user in aten.data_users(n))
        if private and dtype is geometry.dtype:
            weight = region.recorder.product(term.weights, gain)
            with suppress(NoMatchError):
                probe_norm(region, node, weight, eps)
                recipe = replace(match.spec.recipe, norm_eps=eps)
                constant = Constant.made_from(facts, weight, region.constants)
                return replace(
                    match,
                    spec=replace(match.spec, op=replace(op, norm=True), recipe=recipe),
                    inputs={**match.inputs, Slot.NORM_WEIGHT: constant},
                    outputs={**match.outputs, op.outputs[-1]: output},
                )
    return match


def _with_source(facts: Facts, match: Match) -> Match:
    """Let the op read its streams from their source, past any reshapes and copies.

    The source is either one tensor that the streams are M copies of, or the output of a POST.
    """
    op, geometry = match.spec.op, _geometry(facts, match, match.spec.size.m)
    streams = source = facts.root(match.node(Slot.RESIDUAL))
    between: set[Node] = set()
    while not op.equal and aten.name(source) in _COPIES:
        between |= set(facts.views[source])
        sources = {facts.root(node) for node in aten.data_inputs(source)}
        if len(sources) != 1 or facts.is_fixed(source := sources.pop()):
            break
        equal = facts.numel(source) * geometry.m == facts.numel(streams) and not op.has_head
        if equal or (_is_op_output(source) and facts.numel(source) == facts.numel(streams)):
            slot = Slot.X if equal else Slot.RESIDUAL
            region = Region(facts, geometry, {slot: source}, between)
            copies = region.symbols[slot] * (geometry.m if equal else 1)
            if region.holds(streams, Slot.RESIDUAL) == copies:
                spec = replace(match.spec, op=replace(op, equal=equal))
                return replace(match, spec=spec, inputs={**match.inputs, Slot.RESIDUAL: source})
    return match


def _is_op_output(node: Node) -> bool:
    """Whether the node is an output of one of our ops."""
    return (
        node.all_input_nodes[0] if aten.name(node) == "getitem" else node
    ).target in OP_OF_TARGET


def _boundary(facts: Facts, post: Match, after: Match) -> Match | None:
    """Join a POST and the PRE or HEAD after it into one op, or return None if there is none."""
    first, second = post.spec.op, after.spec.op
    if second.has_post or post.spec.size != after.spec.size:
        return None
    outputs = dict(after.outputs)
    if second.has_pre:
        if first.has_comb != second.has_comb:
            return None
        op = replace(second, kind=Kind.POST_PRE, equal=first.equal)
        outputs |= post.outputs
    else:
        if len(aten.final_users(post.outputs[Slot.RESIDUAL_OUT])) > 1:
            return None
        op = replace(second, kind=Kind.POST_HEAD, mix=first.mix, equal=first.equal)
    inputs = {**after.inputs, **post.inputs}
    fused = replace(after, spec=replace(after.spec, op=op), inputs=inputs, outputs=outputs)
    exists = replace(op, program=None).name in OPS
    return replace(fused, tokens=post.tokens) if exists and fused.is_placeable(facts) else None
