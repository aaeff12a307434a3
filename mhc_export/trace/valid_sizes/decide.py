"""Decides the contract of sizes: those at which a traced graph equals the model's code.

The trace holds wherever torch's guards and the model's own branches do. That leaves out single
sizes which users need, above all 1. Such a size is added if the graph's shapes are true at it, and
the model either takes the same path there or another path with the same results.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations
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
from mhc_export.trace.valid_sizes.recorded_shapes import shapes_hold
from mhc_export.trace.valid_sizes.relations import fails_at, in_axes, symbol
from mhc_export.trace.valid_sizes.search import Search
from mhc_export.trace.valid_sizes.simplify import contract_from

Point = tuple[str, int]  # an axis at one size

_MOST_PATHS = 6  # each takes a trace; the sizes of further ones are refused
_CHEAP = 256  # an edge that two paths share is tried up to this length


def decide(traced: Traced, agrees: Callable[[Sizes], bool]) -> Contract:
    """Return the contract of `traced`. Translating a graph may add guards, so call this after it.

    `agrees` tells whether the graph and the model's code give the same results at some sizes.
    """
    if (env := traced.shape_env) is None:
        return Contract(example={})
    example = shapes.traced_sizes(traced.program, traced.axes)
    # The model's own claims may be loosened, by following its other paths. torch's guards stay.
    own = in_axes(traced.program, traced.axes, traced.branches.claims)
    others = [guard for guard in guards_of(env) if guard not in traced.branches.guards]
    guards = in_axes(traced.program, traced.axes, others)

    # Collect the single sizes that the trace left out: 1, and each n of a guard `axis != n`.
    ranges = {a: Range(1, r.upper) if r.lower == 2 else r for a, r in traced.ranges.items()}
    points = [(axis, 1) for axis in ranges if ranges[axis] != traced.ranges[axis]]
    points += [p for p in map(_hole, (*guards, *own)) if p and ranges[p[0]].holds(p[1])]
    guards = [guard for guard in guards if _hole(guard) not in points]
    points = list(dict.fromkeys(points))

    # Add those at which the graph's shapes are true, and refuse the others.
    binding = [claim for claim in own if not any(fails_at(claim, dict([p])) for p in points)]
    paths = _Paths(traced, agrees, Search(traced, contract_from(ranges, guards + binding, example)))
    added = [point for point in points if paths.has_right_shapes(dict([point]))]
    guards += [_not_at(dict([point])) for point in points if point not in added]
    guards += map(_not_at, paths.wrong_together([axis for axis, size in added if size == 1]))

    contract = contract_from(ranges, guards + paths.widened(own, {}, added), example)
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
        """Return valid sizes near `wish` that include the `fixed` ones, if any are found."""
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
        """Return whether the graph's recorded shapes are true at the `fixed` sizes."""
        sizes = self.near(fixed, self.search.short)
        return sizes is not None and shapes_hold(self.traced, sizes)

    def wrong_together(self, axes: Sequence[str]) -> list[Sizes]:
        """Return the smallest groups of `axes` that make a shape wrong when all of them are 1.

        `x.flatten(0, 1).squeeze(0)`, for example, keeps its rank if only one of its two axes is 1.
        """

        @cache
        def groups(names: tuple[str, ...]) -> list[tuple[str, ...]]:
            ones = dict.fromkeys(names, 1)
            if len(names) < 2 or self.has_right_shapes(ones):
                return []
            smaller = (g for fewer in combinations(names, len(names) - 1) for g in groups(fewer))
            is_possible = self.near(ones, self.search.start)
            return list(dict.fromkeys(smaller)) or ([names] if is_possible else [])

        return [dict.fromkeys(names, 1) for names in groups(tuple(axes))]

    def widened(self, claims: Sequence[Any], fixed: Sizes, points: Sequence[Point]) -> list[Any]:
        """Loosen the `claims` of one path, to admit each point whose own path equals the graph.

        That other path brings claims of its own, which are loosened in turn. `fixed` has the points
        that led to this path.
        """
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
        """Return the conditions under which the model's path at `fixed` equals the graph.

        The result is None if the two differ, or if that cannot be told.
        """
        key = frozenset(fixed.items())
        if key not in self.tried and len(self.tried) < _MOST_PATHS:
            self.tried[key] = None
            if (sizes := self.near(fixed, self.search.start)) and self.agrees(sizes):
                log.debug("Tracing again at %s, where the model takes another path.", fixed)
                with suppress(InputError):
                    other = trace_at(self.traced, sizes, fixed.keys())
                    claims = in_axes(other.program, self.traced.axes, other.branches.claims)
                    axes = set(map(symbol, fixed))
                    claims = [claim for claim in claims if claim.free_symbols - axes]
                    self.tried[key] = claims + self._limits_at_edges(other, fixed, sizes)
        return self.tried.get(key)

    def _limits_at_edges(self, other: Traced, fixed: Sizes, agreed: Sizes) -> list[Any]:
        """Return a limit for each axis along which two paths may part, beyond the `agreed` sizes.

        A window that only one path has leaves no branch on a size, and acts only on long inputs.
        So the paths are compared once more beyond their edges, if that is cheap enough.
        """
        axes, limits = self.traced.axes, []
        ours, theirs = (find_edges(each.program, axes, agreed) for each in (self.traced, other))
        for axis in sorted(agreed.keys() - fixed.keys()):
            first, second = ours.get(axis, set()), theirs.get(axis, set())
            edges = (first ^ second) | {edge for edge in first & second if edge <= _CHEAP}
            valid = self.search.contract.range_of(axis)
            if not (edges := {n for n in edges if n >= agreed[axis] and valid.holds(n + 1)}):
                continue
            last = max(edges)
            beyond = last <= shapes.LARGEST_TRIED and self.near(fixed, agreed | {axis: last + 2})
            if not (beyond and beyond[axis] > last and self.agrees(beyond)):
                limits.append(symbol(axis) < min(edges))
        return limits


def _hole(relation: Any) -> Point | None:
    """Return the axis and the size that a relation of the form `axis != n` rules out."""
    size = shapes.excluded_size(relation)
    return (next(iter(relation.free_symbols)).name, size) if size else None


def _not_at(sizes: Sizes) -> Any:
    return sympy.Or(*(sympy.Ne(symbol(axis), size) for axis, size in sizes.items()))
