"""Whether, and how far, a server may join requests along a model's first axis."""

import onnx_ir as ir

from mhc_export.errors import InputError
from mhc_export.onnx import ranges
from mhc_export.serving.pbtxt import interface
from mhc_export.tensorrt.profile import BATCH, Span

_DEFAULT = 8


def first_axis(model: ir.Model) -> str | None:
    """The dynamic axis that starts every input and output, and is nowhere else in them."""
    shapes = [list(value.shape or ()) for values in interface(model).values() for value in values]
    if not all(shapes) or isinstance(shapes[0][0], int) or shapes[0][0].value is None:
        return None
    axis = shapes[0][0]
    return str(axis) if all(s[0] == axis and axis not in s[1:] for s in shapes) else None


def max_batch_size(model: ir.Model, asked: int | None, built_for: Span | None) -> int:
    """0 is no batching. By default only an axis named `batch` is used.

    Along another one, such as a sequence, requests could change each other's results.
    """
    axis = first_axis(model)
    allowed = ranges.read(model).get(axis or "", ranges.Range(1))
    if built_for:
        allowed = ranges.Range(built_for.min, built_for.max)
    if asked is None:
        if axis != BATCH or not allowed.holds(1):
            return 0
        return built_for.max if built_for else min(_DEFAULT, allowed.upper or _DEFAULT)
    if asked and axis is None:
        raise InputError(
            "cannot be batched, as its inputs and outputs do not all start with one dynamic axis. "
            "Leave out --max-batch-size."
        )
    if asked and not (allowed.holds(1) and allowed.holds(asked)):
        raise InputError(
            f"takes {axis} = {allowed}, and batching needs 1 to {asked}. Change --max-batch-size."
        )
    return asked
