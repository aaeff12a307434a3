"""Whether the rows along a model's first axis are independent, so that requests can share a run.

An axis called `batch` may really be a sequence, along which one request would read another's
tokens. Only a run can tell. This module needs no torch.
"""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

KEY = "mhc_export.independent_rows"  # in a file's metadata: "true" or "false"
ROWS = 8  # how many to test with
_TOLERANCE = 1e-4  # runtimes sum in another order when the number of rows changes

Arrays = Mapping[str, np.ndarray]


def first_axis(model: ir.Model) -> str | None:
    """The dynamic axis that starts every input and output, and is nowhere else in them."""
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    shapes = [list(value.shape or ()) for value in (*inputs, *model.graph.outputs)]
    if not all(shapes) or isinstance(shapes[0][0], int) or shapes[0][0].value is None:
        return None
    axis = shapes[0][0]
    return str(axis) if all(s[0] == axis and axis not in s[1:] for s in shapes) else None


def recorded(model: ir.Model) -> bool | None:
    """What export measured. None if the file does not say."""
    return {"true": True, "false": False}.get(model.metadata_props.get(KEY, ""))


def independent(run: Callable[[Arrays], Arrays], feeds: Arrays) -> bool:
    """Whether rows keep their results when their place, their neighbours and their number change.

    `feeds` holds at least three rows, of which the first and last are run again alone, swapped.
    Rows that are alike can show nothing, and give False.
    """
    count = len(next(iter(feeds.values())))
    if count < 3 or all(np.array_equal(array[0], array[-1]) for array in feeds.values()):
        return False
    chosen = [count - 1, 0]
    together = {name: array[chosen] for name, array in run(feeds).items()}
    apart = run({name: array[chosen] for name, array in feeds.items()})
    return all(_same(apart[name], array) for name, array in together.items())


def _same(got: np.ndarray, expected: np.ndarray) -> bool:
    if got.shape != expected.shape or expected.dtype.kind in "biu":
        return np.array_equal(got, expected)
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    ordinary = np.abs(expected[np.abs(expected) < 1e4])  # without the stand-ins for infinity
    typical = float(ordinary.mean()) if ordinary.size else 0.0
    return bool(np.allclose(got, expected, rtol=_TOLERANCE, atol=_TOLERANCE * typical))
