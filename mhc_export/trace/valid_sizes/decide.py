"""Decides the contract of sizes: those at which a traced graph equals the model's code.

The trace holds wherever torch's guards and the model's own decisions do. That leaves out single
sizes which users need, above all 1. Such a size is added if the graph's shapes are true at it, and
the model either takes the same path there or another path with the same results.
"""

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import sympy

from mhc_export.errors import InputError
from mhc_export.options import Range
from mhc_export.progress import log
from mhc_export.sizes.contract import Contract, Sizes
from mhc_export.torch_internals.symbolic import guards_of
from mhc_export.trace import shapes
from mhc_export.trace.tracing import Traced, trace_at
from mhc_export.trace.valid_sizes.edges import find_edges
from mhc_export.trace.valid_sizes.proofs import always, never
from mhc_export.trace.valid_sizes.recorded_shapes import shapes_hold
from mhc_export.trace.valid_sizes.relations import describe, fails_at, in_axes, stored_form, symbol
from mhc_export.trace.valid_sizes.search import Search

Point = tuple[str, int]  # an axis at one size
Ranges = Mapping[str, Range]

_MOST_PATHS = 6  # each takes a trace; the sizes of further ones are refused
_LISTED = 256  # ranges up to this long are gone through size by size
_FAR = 1 << 31


def decide(traced: Traced, agrees: Callable[[Sizes], bool]) -> Contract:
    """The contract of `traced`. Translating a graph may add guards, so call this after it.

    `agrees` tells whether the graph and the model's code give the same results at some sizes.
    """
    if (env := traced.shape_env) is None:
        return Contract(example={})
    example = shapes.traced_sizes(traced.program, traced.axes)
    own = in_axes(traced.program, traced.axes, traced.decisions.claims)
    others = [guard for guard in guards_of(env) if guard not in traced.decisions.guards]
    guards = in_axes(traced.program, traced.axes, others)

    ranges = {a: Range(1, r.upper) if r.lower == 2 else r for a, r in traced.ranges.items()}
    points = [(axis, 1) for axis in ranges if ranges[axis] != traced.ranges[axis]]
    points += [p for p in map(_hole, (*guards, *own)) if p and ranges[p[0]].holds(p[1])]
    guards = [guard for guard in guards if _hole(guard) not in points]
    points = list(dict.fromkeys(points))

    binding = [claim for claim in own if not any(fails_at(claim, dict([p])) for p in points)]
    paths = _Paths(traced, agrees, Search(traced, _contract(ranges, guards + binding, example)))
    added = [point for point in points if paths.has_right_shapes(dict([point]))]
    guards += [_not_at(dict([point])) for point in points if point not in added]
    # A shape may also be wrong only where several axes are 1, as with `x.flatten(0, 1)[:2]`.
    ones = {axis: 1 for axis, size in added if size == 1}
    if len(ones) > 1 and paths.near(ones, example) and not paths.has_right_shapes(ones):
        guards.append(_not_at(ones))

    contract = _contract(ranges, guards + paths.widened(own, {}, added), example)
    edges = find_edges(traced.program, traced.axes, Search(traced, contract).short)
    return replace(
        contract,
        edges={axis: sorted(edges.get(axis, ())) for axis in ranges},
        added={
            axis: [size for a, size in added if a == axis and contract.allows({axis: size})]
            for axis in ranges
        },
    )


@dataclass
class _Paths:
    """Follows the model's code down the other paths that it takes at single sizes."""

    traced: Traced
    agrees: Callable[[Sizes], bool]
    search: Search
    tried: dict[frozenset[Point], list[Any] | None] = field(default_factory=dict)

    def near(self, fixed: Sizes, wish: Sizes) -> Sizes | None:
        """Sizes near `wish` that have the `fixed` ones among them. None if there are none."""
        search = self.search
        if not search.contract.allows(fixed):
            return None
        longer = {axis: 4 * size for axis, size in search.start.items() if axis not in fixed}
        found = (
            search.nearest(fixed, search.nearest(rest | fixed))
            for rest in (wish, search.least, longer)
        )
        return next((sizes for sizes in found if fixed.items() <= sizes.items()), None)

    def has_right_shapes(self, fixed: Sizes) -> bool:
        sizes = self.near(fixed, self.search.short)
        return sizes is not None and shapes_hold(self.traced, sizes)

    def widened(self, claims: Sequence[Any], fixed: Sizes, points: Sequence[Point]) -> list[Any]:
        """The `claims` of one path, loosened to take in each point whose own path is as good."""
        loose, further = list(claims), []
        for axis, size in points:
            here = {axis: size}
            if axis in fixed or not any(fails_at(claim, here) for claim in claims):
                continue
            if (theirs := self._claims_at(fixed | here)) is not None:
                loose = [c | ~_not_at(here) if fails_at(c, here) else c for c in loose]
                further += [(here, c) for c in self.widened(theirs, fixed | here, points)]
        return loose + [_not_at(here) | claim for here, claim in further if claim not in loose]

    def _claims_at(self, fixed: Sizes) -> list[Any] | None:
        """What the model's path at these sizes relies on. None unless it equals the graph."""
        key = frozenset(fixed.items())
        if key not in self.tried and len(self.tried) < _MOST_PATHS:
            self.tried[key] = None
            if (sizes := self.near(fixed, self.search.start)) and self.agrees(sizes):
                log.debug("Tracing again at %s, where the model takes another path.", fixed)
                with suppress(InputError):
                    program, decisions = trace_at(self.traced, sizes, fixed.keys())
                    claims = in_axes(program, self.traced.axes, decisions.claims)
                    axes = set(map(symbol, fixed))
                    self.tried[key] = [claim for claim in claims if claim.free_symbols - axes]
        return self.tried.get(key)


def _hole(relation: Any) -> Point | None:
    size = shapes.excluded_size(relation)
    return (next(iter(relation.free_symbols)).name, size) if size else None


def _not_at(sizes: Sizes) -> Any:
    return sympy.Or(*(sympy.Ne(symbol(axis), size) for axis, size in sizes.items()))


def _contract(ranges: Ranges, relations: Iterable[Any], example: Sizes) -> Contract:
    """The tightest ranges that `relations` allow, and those relations that they leave open."""
    relations = [r for r in dict.fromkeys(relations) if r is not sympy.true]
    ranges = {axis: _tightened(axis, ranges[axis], relations, example[axis]) for axis in ranges}
    kept = []
    for relation in (r for r in relations if not _implied(r, ranges)):
        try:
            kept.append(stored_form(relation))
        except ValueError:
            log.warning("%s cannot be checked in ONNX, so its axes are fixed.", describe(relation))
            names = (free.name for free in relation.free_symbols)
            ranges |= {axis: Range(example[axis], example[axis]) for axis in names}
    return Contract(ranges, tuple(kept), example)


def _tightened(axis: str, limit: Range, relations: Sequence[Any], traced: int) -> Range:
    own = [r for r in relations if r.free_symbols == {symbol(axis)}]

    def none_in(sizes: Range) -> bool:
        return any(never(relation, {axis: sizes}) for relation in own)

    lower, upper = limit
    while lower < traced and any(fails_at(relation, {axis: lower}) for relation in own):
        lower += 1
    candidates = range(traced, _FAR if upper is None else upper)
    if candidates and none_in(Range(candidates.stop, upper)):
        index = bisect.bisect_left(candidates, True, key=lambda n: none_in(Range(n + 1, upper)))
        upper = candidates[index]
    return Range(lower, upper)


def _implied(relation: Any, ranges: Ranges) -> bool:
    if always(relation, ranges):
        return True
    axis, *others = (free.name for free in relation.free_symbols)
    lower, upper = ranges[axis]
    if others:
        return False
    if upper is not None and upper - lower <= _LISTED:
        return not any(fails_at(relation, {axis: size}) for size in range(lower, upper + 1))
    # Such as `seq == 1 or seq > 1`.
    return not fails_at(relation, {axis: lower}) and always(
        relation, {axis: Range(lower + 1, upper)}
    )
