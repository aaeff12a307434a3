"""Chooses the input sizes at which a whole model is checked."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from mhc_export.onnx.conditions import Conditions, conditions_of
from mhc_export.onnx.limits import Point, doubtful, limits
from mhc_export.options import Range
from mhc_export.trace.loaded import named_sizes
from mhc_export.trace.tracing import Traced

_SHORT = (2, 5, 3, 7)  # by axis, so that they differ
_LONG = 131  # odd, and past two chunks of 64 tokens
_SEARCHED = 1024  # how far from a wanted size to look for a valid one
_SAMPLED = 32  # how many of those to draw inputs for
_ANY = Range(0)

Sizes = dict[str, int]


def probe_sizes(
    traced: Traced, stored: Mapping[str, Range], added: Sequence[Point] | None
) -> list[Sizes]:
    """The example's, short ones, each axis long, each axis least, all least, and those `added`."""
    conditions = conditions_of(traced)
    if added is None:
        points = doubtful(traced.ranges, conditions)
        added = [(axis, size) for axis, size in points if stored.get(axis, _ANY).holds(size)]
    valid = limits(traced.ranges, conditions, added)
    ranges = {**valid.ranges, **stored}
    search = _Search(traced, valid.conditions, ranges)
    traced_at = search.conditions.traced_sizes
    short = {
        axis: size + (size == traced_at[axis])
        for axis, size in zip(traced_at, itertools.cycle(_SHORT))
    }
    least = {axis: ranges[axis].lower for axis in short}
    wanted = [short, *(short | {axis: _LONG} for axis in short if axis != "batch")]
    wanted += [*(short | {axis: size} for axis, size in least.items()), least]
    wanted += [short | {axis: size} for axis, size in added]
    found = [traced.sizes] if search.allows(traced.sizes) else []
    found += map(search.nearest, wanted)
    return [sizes for index, sizes in enumerate(found) if sizes not in found[:index]]


class _Search:
    def __init__(self, traced: Traced, conditions: Conditions, ranges: Mapping[str, Range]) -> None:
        self.traced, self.conditions, self.ranges = traced, conditions, ranges

    def allows(self, sizes: Sizes) -> bool:
        inside = all(self.ranges[axis].holds(size) for axis, size in sizes.items())
        return inside and not self.conditions.broken_by(sizes)

    def nearest(self, wanted: Sizes) -> Sizes:
        """Start at the traced sizes, which are valid, and move one axis at a time."""
        sizes = dict(self.conditions.traced_sizes)
        for axis, target in wanted.items():
            for size in itertools.islice(self.around(axis, target), _SAMPLED):
                # Sampling brings along the axes that follow from this one.
                moved = named_sizes(self.traced.axes, self.traced.sample(sizes | {axis: size}))
                if self.allows(moved):
                    sizes = moved
                    break
        return sizes

    def around(self, axis: str, target: int) -> Iterator[int]:
        lower, upper = self.ranges[axis]
        target = max(lower, target if upper is None else min(target, upper))
        for distance in range(_SEARCHED):
            for size in dict.fromkeys((target + distance, target - distance)):
                if self.allows({axis: size}):
                    yield size
