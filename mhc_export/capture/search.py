"""Finds every unfused op in a graph, and the near misses."""

import math
from collections.abc import Iterator

import torch
from torch.fx import Node

from mhc_export.capture import aten
from mhc_export.capture.algebra import NoMatchError
from mhc_export.capture.assembly import IncompleteError, match_mean, match_site
from mhc_export.capture.bilinear import find_sums
from mhc_export.capture.candidates import candidates
from mhc_export.capture.facts import Facts
from mhc_export.capture.match import Match
from mhc_export.capture.reading import OTHER_OPERATOR, Reading, read_streams
from mhc_export.errors import InputError
from mhc_export.ops import OP_OF_TARGET
from mhc_export.spec import MAX_STREAMS, Slot


def search(facts: Facts) -> tuple[list[Match], dict[Node, str]]:
    """The matches, and for each near miss the node that stopped it and why."""
    readings = {}
    explained: set[Node] = set()
    for candidate in candidates(facts, explained):
        reading = read_streams(facts, candidate.root, candidate.geometry)
        if reading.collapse or reading.gates or reading.comb or candidate.resembles_mhc:
            _refuse_broken_weights(reading)
            readings[candidate] = reading
        for node, _ in filter(None, [reading.collapse, reading.comb]):
            explained |= reading.region.interior([node]) - {node}
    streams = {candidate.root: candidate.geometry for candidate in readings}
    gates = {gate: c.root for c, reading in readings.items() for gate in reading.gates}
    collapsed = {c.root for c, reading in readings.items() if reading.collapse}
    sums = find_sums(facts, streams, gates, collapsed)

    # By projection, as several tensors can lead to one: the streams and their norm, say.
    sites: dict[Node, Match] = {}
    obstacles: dict[Node, tuple[Node, str]] = {}
    other_operators = set()
    for candidate, reading in readings.items():
        if candidate.projection in sites:
            continue
        try:
            sites[candidate.projection] = match_site(reading, sums, gates)
        except NoMatchError as reason:
            obstacle = reading.obstacle() if isinstance(reason, IncompleteError) else None
            obstacles.setdefault(
                candidate.projection, obstacle or (candidate.projection, str(reason))
            )
            if obstacle and obstacle[1] == OTHER_OPERATOR:
                other_operators.add(candidate.root)
    misses = dict(found for projection, found in obstacles.items() if projection not in sites)

    matches = list(sites.values())
    matches += [m for m in sums.posts.values() if m.node(Slot.RESIDUAL) not in other_operators]
    read = {candidate.root for candidate in readings}
    for root, collapse in sums.collapses.items():
        if root not in read and collapse.node(Slot.PRE) in gates:
            matches.append(collapse)
    for root in sums.posts:
        if root not in read and root not in sums.collapses and not other_operators:
            matches += filter(None, [match_mean(read_streams(facts, root, streams[root]), sums)])

    mixed = {post.node(Slot.RESIDUAL) for post in sums.posts.values()}
    for site in sites.values():
        gate = site.outputs.get(Slot.POST_OUT)
        unmixed = gate not in sums.by_gate and site.node(Slot.RESIDUAL) not in mixed
        if gate and unmixed and (user := _first_arithmetic_use(gate)):
            misses[user] = "the post gate does not go into post · x + Cᵀ · R"
    for post in sums.posts.values():
        gate = post.node(Slot.POST)
        if gate not in gates and post.node(Slot.RESIDUAL) not in read and _has_sigmoid(gate):
            misses[gate] = "the gates are not a projection of the streams by stored weights"
    return matches, misses | dict(_too_many_streams(facts))


def _refuse_broken_weights(reading: Reading) -> None:
    stored = reading.region.facts.stored
    for path, tensor in (stored[node] for node in reading.region.constants if node in stored):
        if isinstance(tensor, torch.nn.Parameter) and not tensor.isfinite().all():
            raise InputError(
                f"the mHC weight {path} holds NaN or infinite values. Use another checkpoint."
            )


def _too_many_streams(facts: Facts) -> Iterator[tuple[Node, str]]:
    """A weight [2M + M², M·H] beside a tensor [..., M, M], at an M that is not searched."""
    tails = {facts.shape(root)[-2:] for root in facts.views}
    for weight in facts.stored:
        if len(shape := facts.shape(weight)) == 2 and weight.users:
            m = math.isqrt(shape[0] + 1) - 1
            if m > MAX_STREAMS and shape[0] == m * (m + 2) and not shape[1] % m and (m, m) in tails:
                yield next(iter(weight.users)), f"it has {m} streams, and the most is {MAX_STREAMS}"


def _has_sigmoid(gate: Node) -> bool:
    """Whether a sigmoid is a few steps back, so that the model computes this gate itself."""
    nodes = [gate]
    for _ in range(4):
        nodes += [source for node in nodes for source in aten.data_inputs(node)]
    return any(aten.name(node) == "sigmoid" for node in nodes)


def _first_arithmetic_use(gate: Node) -> Node | None:
    pending = [gate]
    for node in pending:
        for user in aten.data_users(node):
            if aten.name(user) in aten.MOVES:
                pending.append(user)
            elif user.op != "output" and user.target not in OP_OF_TARGET:
                return user
    return None
