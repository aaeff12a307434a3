"""Says why something that resembles a hyper-connection stays as standard ops."""

import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from torch.fx import Node

from mhc_export.capture import aten
from mhc_export.capture.algebra import NoMatchError
from mhc_export.capture.candidates import Candidate
from mhc_export.capture.facts import Facts
from mhc_export.capture.layouts import own_projection, weighings
from mhc_export.capture.match import Match
from mhc_export.capture.posts import Sums
from mhc_export.capture.reading import Reading
from mhc_export.capture.region import Region
from mhc_export.ops import OP_OF_TARGET
from mhc_export.spec import MAX_STREAMS, Slot


class Miss(NamedTuple):
    """The node that keeps some code from being captured, and the reason."""

    node: Node
    reason: str | NoMatchError
    projection: Node | None = None  # the streams' projection, if no reading of them has it


def obstacle(reading: Reading, candidate: Candidate | None, sums: Sums) -> Miss | None:
    """Find the first thing that kept the gates of these streams from being read."""
    region, facts, geometry = reading.region, reading.region.facts, reading.region.geometry
    if miss := _weighs_channels(reading) or _gated_by_sublayer(reading):
        return miss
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
    """Return the gates of each POST that mixes these streams with gates from elsewhere."""
    posts = (match for post, match in sums.alone.items() if post.streams is reading.root)
    return [post.node(slot) for post in posts for slot in post.inputs if not slot.is_stream]


def _first_outside(region: Region, targets: Iterable[Node]) -> Miss | None:
    """Blame the first step between the streams and `targets` that the region has no formula for."""
    facts = region.facts
    between = facts.ancestors(targets, region.seeds[Slot.RESIDUAL], region.values)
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


def _weighs_channels(reading: Reading) -> Miss | None:
    """Find a gated sum of the streams in which each channel also has a stored weight."""
    region = reading.region
    for node, _ in region.grids() if not reading.gated else ():
        for x in region.holds(node, Slot.HIDDEN) or ():
            streams = {term.streams for term in x.terms if term.varies and term.weights}
            if len(streams) == region.geometry.m and region.recorder.is_projected(x):
                return Miss(node, "its sum of the streams has a stored weight for each channel")
    return None


def _gated_by_sublayer(reading: Reading) -> Miss | None:
    """Find a product that is added to the streams, and whose gate comes from their gated sum."""
    region, facts, geometry = reading.region, reading.region.facts, reading.region.geometry
    whole = (n for n, grid in region.grids() if geometry.fits(grid, Slot.RESIDUAL, dense=False))
    sums = [user for node in whole for user in node.users if aten.name(user) == "add"]
    for node in facts.in_order(facts.ancestors(sums, reading.root, region.values)):
        if aten.name(node) in aten.PRODUCTS and facts.numel(node) == facts.numel(reading.root):
            size = geometry.tokens * geometry.m
            gates = [gate for gate in aten.data_inputs(node) if facts.numel(gate) == size]
            between = facts.ancestors(gates, reading.root, region.values)
            if any(user in between for hidden in reading.gated for user in hidden.users):
                return Miss(node, "its post gate is computed from the sublayer's output")
    return None


def beside_site(reading: Reading, site: Match, sums: Sums) -> list[Miss]:
    """Find what belongs to a captured site, but was left out of it."""
    region, gate = reading.region, site.outputs.get(Slot.POST_OUT)
    if reading not in sums.own and (miss := _gated_by_sublayer(reading)):
        return [miss]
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


def one_stream(facts: Facts, captured: Container[Node]) -> list[Miss]:
    """Find tensors [..., 1, H] that are weighed by gates from their own projection."""
    found: dict[Node, Miss] = {}
    for node, streams, gates in weighings(facts, captured):
        shape, count, origin = facts.shape(streams), facts.numel(streams), aten.origin(streams)
        if len(shape) < 3 or not shape[-2] == 1 < shape[-1] or origin in found:
            continue
        fits = facts.numel(gates) * shape[-1] in (count, 2 * count)
        if fits and (projection := own_projection(facts, gates, origin)):
            reason = "it has only one stream, and the kernels take 2 or more"
            found[origin] = Miss(node, reason, projection)
    return list(found.values())


def too_many_streams(facts: Facts) -> list[Miss]:
    """Find a weight [2M + M², M·H] beside a tensor [..., M, M], with an M above the limit."""
    tails, found = {facts.shape(root)[-2:] for root in facts.views}, []
    for weight in facts.stored:
        if len(shape := facts.shape(weight)) == 2 and weight.users:
            m = math.isqrt(shape[0] + 1) - 1
            if m > MAX_STREAMS and shape[0] == m * (m + 2) and not shape[1] % m and (m, m) in tails:
                reason = f"it has {m} streams, and the most is {MAX_STREAMS}"
                found.append(Miss(next(iter(weight.users)), reason))
    return found
