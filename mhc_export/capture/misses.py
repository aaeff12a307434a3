"""Says why something that resembles a hyper-connection stays as standard ops."""

import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from torch.fx import Node

from mhc_export.capture import aten
from mhc_export.capture.algebra import NoMatchError
from mhc_export.capture.candidates import Candidate, is_summed
from mhc_export.capture.facts import Facts
from mhc_export.capture.match import Match
from mhc_export.capture.posts import Sums
from mhc_export.capture.reading import Reading
from mhc_export.capture.region import Region
from mhc_export.ops import OP_OF_TARGET
from mhc_export.spec import MAX_STREAMS, Slot

_MAX_NODES = 8192  # between some streams and their gates


class Miss(NamedTuple):
    """The node to blame, and why."""

    node: Node
    reason: str | NoMatchError
    projection: Node | None = None  # of the streams, where no reading of them knows it


def obstacle(reading: Reading, candidate: Candidate | None, sums: Sums) -> Miss | None:
    """The first thing that kept the gates of these streams from being read."""
    region, facts, geometry = reading.region, reading.region.facts, reading.region.geometry
    gates = _gates_of_posts(reading, sums)
    if candidate and candidate.weigher and candidate.weights:
        whole = facts.numel(aten.origin(candidate.weights)) == facts.numel(reading.root)
        if whole and geometry.h not in (geometry.m, geometry.m + 1):
            reason = "its gates have a value for each channel, and not one for each stream"
            return Miss(candidate.weigher, reason)
        gates.append(candidate.weigher)
    if miss := _first_outside(region, gates):
        return miss
    stopped = [user for one in reading.exits for user in one.users if user in region.stops]
    if stopped := facts.in_order(stopped):
        return Miss(stopped[0], region.stops[stopped[0]])
    outside = [gate for gate in gates if gate not in region.values and not _is_given(gate)]
    if outside and not candidate:
        return Miss(outside[0], "its gates are not computed from the streams that they mix")
    return None


def is_given(reading: Reading, sums: Sums, replaced: Container[Node]) -> bool:
    """Whether the POST of these streams gets its gates as inputs, or from an op."""
    gates = _gates_of_posts(reading, sums)
    return bool(gates) and all(gate in replaced or _is_given(gate) for gate in gates)


def _is_given(gate: Node) -> bool:
    origin = aten.origin(gate)
    return origin.op == "placeholder" or origin.target in OP_OF_TARGET


def _gates_of_posts(reading: Reading, sums: Sums) -> list[Node]:
    posts = (match for post, match in sums.alone.items() if post.streams is reading.root)
    return [post.node(slot) for post in posts for slot in post.inputs if not slot.is_stream]


def _first_outside(region: Region, targets: Iterable[Node]) -> Miss | None:
    """The first step on the way from the streams to these nodes that the region does not have."""
    facts = region.facts
    between = _ancestors(facts, targets, region.seeds[Slot.RESIDUAL], region.values)
    for node in facts.in_order(between):
        inputs = [n for n in aten.data_inputs(node) if not facts.is_fixed(n)]
        others = [n for n in inputs if n not in region.values]
        if node in region.stops:
            return Miss(node, region.stops[node])
        if others and len(others) < len(inputs):
            origin = aten.origin(others[0])
            what = f"the input `{origin.name}`" if origin.op == "placeholder" else "another tensor"
            return Miss(
                node, f"it reads {what}, but gates come from the streams and stored weights"
            )
        if inputs and not others:
            return Miss(node, "it projects the streams after they have been gated")
    return None


def _ancestors(
    facts: Facts, nodes: Iterable[Node], root: Node, known: Container[Node]
) -> set[Node]:
    """These nodes and what they are computed from, back to `root` or to `known` nodes."""
    found, pending = set[Node](), list(nodes)
    while pending and len(found) < _MAX_NODES:
        node = pending.pop()
        skipped = node in found or node in known or facts.is_fixed(node)
        if not skipped and facts.order[node] > facts.order[root]:
            found.add(node)
            pending += aten.data_inputs(node)
    return found


def beside_site(reading: Reading, site: Match, sums: Sums) -> list[Miss]:
    """What belongs to a captured site and was left out of it."""
    region, gate = reading.region, site.outputs.get(Slot.POST_OUT)
    if miss := _first_outside(region, _gates_of_posts(reading, sums)):
        return [miss]
    mixed = any(post.streams is reading.root for post in sums.posts)
    if gate and not mixed and gate not in sums.by_gate:
        users = (user for user in aten.final_users(gate) if user.target not in OP_OF_TARGET)
        if user := next(filter(aten.name, users), None):
            return [Miss(user, "the post gate does not go into post · x + Cᵀ · R")]
    extra = [n for n in reading.gated if n not in sums.inside and n not in site.compared.values()]
    reason = "the streams are summed into several inputs, and an op gives only one"
    return [Miss(extra[0], reason)] if extra and mixed else []


def other_layouts(facts: Facts, captured: Container[Node]) -> list[Miss]:
    """Streams that are mixed by gates from their own projection, but are not [..., M ≥ 2, H]."""
    found: dict[Node, Miss] = {}
    for node in facts.graph.nodes:
        word = aten.name(node)
        if word not in aten.PRODUCTS or node in captured or not facts.numel(node):
            continue
        operands = [n for n in aten.data_inputs(node) if facts.numel(n) and not facts.is_fixed(n)]
        if len(operands) != 2 or (word not in aten.CONTRACTIONS and not is_summed(facts, node)):
            continue
        for streams, gates in (operands, operands[::-1]):
            origin, reason = aten.origin(streams), _layout(facts, node, streams, gates)
            if reason and origin not in found and (projection := _projection(facts, gates, origin)):
                found[origin] = Miss(node, reason, projection)
    return list(found.values())


def _layout(facts: Facts, product: Node, streams: Node, gates: Node) -> str | None:
    """What is wrong with the layout, if the sizes are those of streams times their gates."""
    shape, count, gate_count = facts.shape(streams), facts.numel(streams), facts.numel(gates)
    if len(shape) < 3:
        return None
    if shape[-2] == 1 < shape[-1] and gate_count * shape[-1] in (count, 2 * count):
        return "it has only one stream, and the kernels take 2 or more"
    width = [size for size in shape if size != 1][-1:]
    for m in {size for size in shape if 1 < size <= MAX_STREAMS} & set(facts.shape(gates)):
        for outputs in (m, m + 1):
            h, rest = divmod(count * outputs, gate_count)
            fits = facts.numel(product) in (count * outputs, count * outputs // m)
            if fits and not rest and outputs < h < 1 << 31 and h in shape and [h] != width:
                return "its streams have their channels first, and the kernels take [..., M, H]"
    return None


def _projection(facts: Facts, gates: Node, origin: Node) -> Node | None:
    """The first product with stored weights, if `gates` are made from `origin` and nothing else."""
    between = _ancestors(facts, [gates], origin, ())
    sources = {n for node in between for n in aten.data_inputs(node) if not facts.is_fixed(n)}
    if sources - between != {origin}:
        return None
    products = (n for n in facts.in_order(between) if aten.name(n) in aten.PROJECTIONS)
    return next((n for n in products if any(map(facts.is_fixed, aten.data_inputs(n)))), None)


def too_many_streams(facts: Facts) -> list[Miss]:
    """A weight [2M + M², M·H] beside a tensor [..., M, M], at an M that is not searched."""
    tails, found = {facts.shape(root)[-2:] for root in facts.views}, []
    for weight in facts.stored:
        if len(shape := facts.shape(weight)) == 2 and weight.users:
            m = math.isqrt(shape[0] + 1) - 1
            if m > MAX_STREAMS and shape[0] == m * (m + 2) and not shape[1] % m and (m, m) in tails:
                reason = f"it has {m} streams, and the most is {MAX_STREAMS}"
                found.append(Miss(next(iter(weight.users)), reason))
    return found
