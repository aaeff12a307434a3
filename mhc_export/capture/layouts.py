"""Reads streams that are not stored as [..., M, H], such as [B·M, S, H] or [B, M, H, x, y].

A layout is the list of a tensor's factors, and is empty for [..., M, H]. The ops take only that
one, so the editor transposes around them, and fusion removes the transposes between two sites.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

from torch.fx import Node

from mhc_export.capture import aten
from mhc_export.capture.candidates import is_summed
from mhc_export.capture.facts import Facts
from mhc_export.capture.grid import Axis, Dim, Factor, layout_of
from mhc_export.capture.region import Geometry
from mhc_export.spec import MAX_STREAMS, MAX_WIDTH


class Weighing(NamedTuple):
    """A summed product of two tensors that may be streams and their gates."""

    node: Node
    streams: Node
    gates: Node


def rearranged_from(facts: Facts, node: Node) -> list[Node]:
    """Return the roots that have the same elements as `node` in any order, earliest first."""
    roots = [facts.root(node)]
    while aten.name(roots[0]) in aten.PERMUTES:
        roots.insert(0, facts.root(roots[0].all_input_nodes[0]))
    return roots


def ways_to_read(facts: Facts, root: Node, m: int) -> list[tuple[Geometry, Dim]]:
    """Return each way that a view of `root` has an axis of `m` streams and one for the width.

    Of equal sizes, later axes are tried first.
    """
    found: dict[tuple[Geometry, Dim], None] = {}
    for shape in dict.fromkeys(map(facts.shape, facts.views[root])):
        axes = range(len(shape))[::-1]
        for width, streams in ((w, s) for w in axes for s in axes if s != w and shape[s] == m):
            if 1 < (h := shape[width]) <= MAX_WIDTH:
                kinds = {streams: Axis.SMALL, width: Axis.WIDTH}
                factors = (Factor(kinds.get(d, Axis.TOKEN), n) for d, n in enumerate(shape))
                geometry = Geometry(facts.numel(root) // (m * h), m, h, aten.dtype(root))
                found[geometry, layout_of(factors)] = None
    return list(found)


def weighings(facts: Facts, captured: Container[Node]) -> Iterator[Weighing]:
    """Yield each summed product that is not captured, with its operands in both roles."""
    for node in facts.graph.nodes:
        word = aten.name(node)
        if word not in aten.PRODUCTS or node in captured or not facts.numel(node):
            continue
        operands = [n for n in aten.data_inputs(node) if facts.numel(n) and not facts.is_fixed(n)]
        if len(operands) == 2 and (word in aten.CONTRACTIONS or is_summed(facts, node)):
            yield Weighing(node, *operands)
            yield Weighing(node, *operands[::-1])


def ways_to_weigh(facts: Facts, weighing: Weighing, root: Node) -> list[tuple[Geometry, Dim]]:
    """Return the ways to read `root` that fit the gates' size."""
    if facts.numel(root) != facts.numel(weighing.streams):
        return []
    # With three axes it may be a plain [batch, short fixed sequence, width] tensor.
    has_stream_axis = any(len(facts.shape(view)) > 3 for view in facts.views[root])
    return [
        (geometry, layout)
        for m in sorted(set(facts.shape(weighing.gates)))
        if has_stream_axis and 1 < m <= MAX_STREAMS
        for geometry, layout in ways_to_read(facts, root, m)
        if facts.numel(weighing.gates) in (geometry.tokens * m * n for n in (1, m, m + 1))
    ]


def own_projection(facts: Facts, gates: Node, root: Node) -> Node | None:
    """Return the first product with stored weights, if `gates` are made from `root` alone."""
    between = facts.ancestors([gates], root)
    sources = {n for node in between for n in aten.data_inputs(node) if not facts.is_fixed(n)}
    if sources - between != {root}:
        return None
    products = (n for n in facts.in_order(between) if aten.name(n) in aten.PROJECTIONS)
    return next((n for n in products if any(map(facts.is_fixed, aten.data_inputs(n)))), None)
