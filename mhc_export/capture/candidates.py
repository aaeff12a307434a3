"""Finds the tensors that could be streams: [..., M, H], and projected by constant weights."""

import heapq
from collections.abc import Container, Iterator
from dataclasses import dataclass

from torch.fx import Node

from mhc_export.capture import aten
from mhc_export.capture.facts import Facts
from mhc_export.capture.region import Geometry

_MAX_NODES = 256  # the most that are explored from one tensor, which keeps the search linear


@dataclass(frozen=True)
class Candidate:
    """A tensor that could be streams, and its first product with stored weights."""

    root: Node
    geometry: Geometry
    projection: Node
    # `weigher` is the first product that sums the streams with `weights` from their projection.
    weigher: Node | None
    weights: Node | None
    resembles_mhc: bool  # whether failing to capture it is reported as a near miss


def candidates(facts: Facts, explained: Container[Node]) -> Iterator[Candidate]:
    """Yield each tensor that could be streams, in the graph's order.

    Nodes in `explained` are skipped, and the caller may add to it between two candidates.
    """
    for root, views in list(facts.views.items()):
        if root in explained or facts.is_fixed(root):
            continue
        floats = facts.numel(root) and aten.dtype(root).is_floating_point
        for m, h in facts.stream_sizes(views) if floats else []:
            projection, weigher, weights = _explore(facts, root, m, h)
            if projection and projection not in explained:
                geometry = Geometry(facts.numel(root) // (m * h), m, h, aten.dtype(root))
                resembles = bool(weigher) and _has_stream_axis(facts, views, geometry)
                yield Candidate(root, geometry, projection, weigher, weights, resembles)


def _has_stream_axis(facts: Facts, views: list[Node], geometry: Geometry) -> bool:
    """Whether a view shows that the tensor is more than [batch, short fixed sequence, width]."""
    shapes = [facts.shape(view) for view in views]
    return any(len(shape) > 3 or shape[-1] == geometry.m * geometry.h for shape in shapes)


def _explore(facts: Facts, root: Node, m: int, h: int) -> tuple[Node | None, ...]:
    """Follow what is computed from `root` and constants alone, to the first product with gates.

    Return the fields `projection`, `weigher` and `weights` of a candidate.
    """
    numel = facts.numel(root)
    plain: set[Node] = set()
    projected: set[Node] = set()
    projection = None
    queue, seen = [(facts.order[root], root)], {root}
    while queue and len(plain) + len(projected) < _MAX_NODES:
        _, node = heapq.heappop(queue)
        inputs = [] if node is root else aten.data_inputs(node)
        weights = [n for n in inputs if facts.is_fixed(n)]
        if not all(n in plain or n in projected or n in weights for n in inputs):
            continue
        word = aten.name(node)
        summed = word in aten.CONTRACTIONS or (word in aten.PRODUCTS and is_summed(facts, node))
        weighed = max((facts.numel(n) for n in inputs if n in plain and summed), default=0)
        if any(n in projected for n in inputs):
            if weighed >= numel:
                return projection, node, next(n for n in inputs if n in projected)
            projected.add(node)
        elif weighed * m >= numel and any(facts.numel(n) >= h for n in weights):
            projection = projection or node
            projected.add(node)
        elif facts.numel(node) <= numel:
            plain.add(node)
        else:
            continue
        for user in aten.data_users(node):
            if user not in seen and aten.holds_tensors(user) and user.op != "output":
                seen.add(user)
                heapq.heappush(queue, (facts.order[user], user))
    return projection, None, None


def is_summed(facts: Facts, node: Node) -> bool:
    """Whether the node goes into a sum or a mean."""
    return any(aten.name(user) in ("sum", "mean") for user in facts.consumers(node))
