"""Measures whether each row of a batch gets the result that it would get alone.

An axis's name proves nothing: a sequence-first model has its tokens on the first axis, and a model
may take statistics over its batch, or read a row's position.
"""

from collections.abc import Callable, Mapping

import numpy as np

ROWS = 3  # enough for a row to have another on each side
# Of a value, plus the typical value of its output. A batch's size changes the order of fp32 sums.
_TOLERANCE = 1e-4

Arrays = Mapping[str, np.ndarray]


def rows_independent(run: Callable[[Arrays], Arrays], feeds: Arrays) -> bool | None:
    """Run `feeds` as one batch and then row by row, along their first axis, and compare.

    `run` must compute in fp32 or better, and take a single row. The answer is None if the feeds
    could not show a dependence: they have one row, or give equal rows, or results that are NaN.
    """
    counts = {array.shape[0] if array.ndim else 0 for array in feeds.values()}
    if len(counts) != 1:
        return False
    rows = counts.pop()
    if rows < 2:
        return None
    joined = {name: np.asarray(array, np.float64) for name, array in run(feeds).items()}
    if any(array.shape[:1] != (rows,) for array in joined.values()):
        return False
    for row in range(rows):
        alone = run({name: array[row : row + 1] for name, array in feeds.items()})
        if not all(_close(alone[name], array[row : row + 1]) for name, array in joined.items()):
            return False
    if any(np.isnan(array).any() for array in joined.values()):
        return None
    return None if all(_close(array[1:], array[:-1]) for array in joined.values()) else True


def _close(found: np.ndarray, expected: np.ndarray) -> bool:
    if found.shape != expected.shape:
        return False
    # The median, since a mask of -1e9 in an output must not hide what happens beside it.
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    typical = np.median(sizes[sizes < 1e4]) if (sizes < 1e4).any() else 0
    wide = np.asarray(found, np.float64)
    return bool(np.allclose(wide, expected, _TOLERANCE, _TOLERANCE * typical, equal_nan=True))
