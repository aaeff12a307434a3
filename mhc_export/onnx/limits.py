"""The sizes that a file accepts: those of its trace, and single further ones that were checked.

torch traces as if no size were 1, and rules out sizes at which only a stride would differ, such as
the full length of a mask that is sliced. The model's own branch on a size looks the same, so only
a run at that size can tell.
"""

import bisect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mhc_export.onnx.conditions import Conditions, symbol
from mhc_export.onnx.proofs import always, never
from mhc_export.options import Range
from mhc_export.trace.shapes import excluded_size

Point = tuple[str, int]  # an axis at one size

_LISTED = 256  # ranges up to this long are gone through size by size
_FAR = 1 << 31


@dataclass(frozen=True)
class Limits:
    """The range of each axis, and the further conditions that the sizes must meet."""

    ranges: Mapping[str, Range]
    conditions: Conditions


def doubtful(ranges: Mapping[str, Range], conditions: Conditions) -> list[Point]:
    """The sizes that nothing rules out but an assumption which may not matter."""
    points = [(axis, 1) for axis, limit in ranges.items() if limit.lower == 2]
    holes = filter(None, map(_hole, conditions.relations))
    points += [(axis, size) for axis, size in holes if ranges[axis].holds(size)]
    hoped = _without_holes(conditions, points)
    return [
        (axis, size) for axis, size in dict.fromkeys(points) if not hoped.broken_by({axis: size})
    ]


def limits(ranges: Mapping[str, Range], conditions: Conditions, added: Collection[Point]) -> Limits:
    """The tightest ranges that hold the `added` sizes, and the conditions that they leave open."""
    conditions = _without_holes(conditions, added)
    ranges = {
        axis: _tightened(
            axis, Range(min(lower, 1) if (axis, 1) in added else lower, upper), conditions
        )
        for axis, (lower, upper) in ranges.items()
    }
    needed = tuple(r for r in conditions.relations if not _implied(r, ranges, conditions))
    return Limits(ranges, replace(conditions, relations=needed))


def _hole(relation: Any) -> Point | None:
    size = excluded_size(relation)
    return (next(iter(relation.free_symbols)).name, size) if size else None


def _without_holes(conditions: Conditions, points: Collection[Point]) -> Conditions:
    kept = tuple(relation for relation in conditions.relations if _hole(relation) not in points)
    return replace(conditions, relations=kept)


def _tightened(axis: str, limit: Range, conditions: Conditions) -> Range:
    own = [r for r in conditions.relations if r.free_symbols == {symbol(axis)}]
    traced = conditions.traced_sizes[axis]

    def none_in(sizes: Range) -> bool:
        return any(never(relation, {axis: sizes}) for relation in own)

    lower, upper = limit
    while lower < traced and conditions.broken_by({axis: lower}):
        lower += 1
    candidates = range(traced, _FAR if upper is None else upper)
    if candidates and none_in(Range(candidates.stop, upper)):
        index = bisect.bisect_left(candidates, True, key=lambda n: none_in(Range(n + 1, upper)))
        upper = candidates[index]
    return Range(lower, upper)


def _implied(relation: Any, ranges: Mapping[str, Range], conditions: Conditions) -> bool:
    if always(relation, ranges):
        return True
    axis, *others = (free.name for free in relation.free_symbols)
    lower, upper = ranges[axis]
    if others or upper is None or upper - lower > _LISTED:
        return False
    alone = replace(conditions, relations=(relation,))
    return not any(alone.broken_by({axis: size}) for size in range(lower, upper + 1))
