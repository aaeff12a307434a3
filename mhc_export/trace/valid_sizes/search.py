"""Finds sizes that a contract allows and that a model's inputs can be drawn at."""

import itertools

from mhc_export.sizes.contract import Contract, Sizes
from mhc_export.trace.loaded import Loaded, named_sizes

_SHORT = (2, 5, 3, 7)  # by axis, so that they differ
_SAMPLED = 32  # how many sizes near a wanted one to draw inputs for


class Search:
    """Finds valid sizes near wanted ones.

    `start` holds valid sizes for every axis. `short` and `least` hold small sizes and the smallest,
    which may not be valid until they have passed through `nearest`.
    """

    def __init__(self, loaded: Loaded, contract: Contract) -> None:
        self.loaded, self.contract, self.start = loaded, contract, contract.example or {}
        self.short = {
            axis: size + (size == self.start[axis])
            for axis, size in zip(self.start, itertools.cycle(_SHORT))
        }
        self.least = {axis: contract.ranges[axis].lower for axis in self.start}

    def nearest(self, wanted: Sizes, start: Sizes | None = None) -> Sizes:
        """Return valid sizes near `wanted`, by moving one axis at a time from the valid `start`."""
        sizes = dict(start or self.start)
        # Shrinking first keeps the inputs that are drawn on the way small.
        for axis in sorted(wanted, key=lambda axis: wanted[axis] > sizes[axis]):
            for size in itertools.islice(self.contract.around(axis, wanted[axis]), _SAMPLED):
                # Sampling brings along the axes that follow from this one.
                moved = named_sizes(self.loaded.axes, self.loaded.sample(sizes | {axis: size}))
                if self.contract.allows(moved):
                    sizes = moved
                    break
        return sizes
