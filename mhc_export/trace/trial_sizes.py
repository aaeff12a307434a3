"""Chooses the sizes at which a model is traced."""

import itertools
from collections.abc import Mapping

from mhc_export.options import Range
from mhc_export.trace.inputs.dry_run import dry_run
from mhc_export.trace.inputs.guessed_axes import weight_sizes
from mhc_export.trace.loaded import Loaded


def telling_sizes(loaded: Loaded) -> dict[str, int]:
    """Return new sizes for the axes whose size in the example would mislead the trace.

    torch takes a size of 0 or 1 for a constant, and a size that equals a weight's or another axis's
    can hide a mix-up of the two.
    """
    taken = {0, 1} | weight_sizes(loaded.module) | set(loaded.trace_sizes.values())
    taken |= {axis for axes in loaded.axes for axis in axes if isinstance(axis, int)}
    taken |= {size for buffer in loaded.module.buffers() for size in buffer.shape}
    moved = dict(loaded.trace_sizes)
    for name, size in loaded.sizes.items():
        if name in moved:
            continue
        if size in taken:
            avoided = taken | set(loaded.sizes.values())
            lower, upper = loaded.ranges.get(name, Range(1, None))
            size = next(n for n in itertools.count(max(lower, 3) | 1, 2) if n not in avoided)
            if upper is None or size <= upper:
                moved[name] = size
        taken.add(size)
    return {name: size for name, size in moved.items() if size != loaded.sizes[name]}


def workable_moves(loaded: Loaded, moves: Mapping[str, int]) -> dict[str, int]:
    """Return those new sizes in `moves` that the model runs with.

    If an axis of size 1 does not take its new size, 2 is tried.
    """
    kept: dict[str, int] = {}
    for name, size in moves.items():
        for candidate in (size, 2) if loaded.sizes[name] < 2 else (size,):
            tensors = loaded.sample(kept | {name: candidate})
            with loaded.tracing():
                if not dry_run(loaded.module, loaded.forward, tensors).error:
                    kept[name] = candidate
                    break
    return kept
