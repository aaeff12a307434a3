"""Decides whether, and how far, a server may join requests along a model's first axis."""

from typing import NamedTuple

import onnx_ir as ir

from mhc_export.errors import InputError
from mhc_export.onnx import batch_record
from mhc_export.options import Range
from mhc_export.serving.pbtxt import interface
from mhc_export.sizes.contract import read_contract
from mhc_export.sizes.terms import axes_in
from mhc_export.tensorrt.profile import BATCH, Span

_DEFAULT = 8
_UNPROVEN = "the rows along {axis} are not proven to be independent"


class Batching(NamedTuple):
    """The largest batch, or 0 for none, and what the user should know about that choice."""

    size: int
    note: str | None = None


def first_axis(model: ir.Model) -> str | None:
    """Return the dynamic axis that starts every input and output, and is nowhere else in them."""
    shapes = [list(value.shape or ()) for values in interface(model).values() for value in values]
    if not all(shapes) or isinstance(shapes[0][0], int) or shapes[0][0].value is None:
        return None
    axis = shapes[0][0]
    return str(axis) if all(s[0] == axis and axis not in s[1:] for s in shapes) else None


def choose(model: ir.Model, asked: int | None, built_for: Span | None) -> Batching:
    """Choose the batching for `model`. `built_for` has an engine's sizes of the first axis.

    Unless a size is `asked` for, requests are joined only along an axis named `batch` whose rows
    export has proven to be independent.
    """
    axis, contract = first_axis(model), read_contract(model.metadata_props)
    allowed = contract.range_of(axis or "")
    if built_for:
        allowed = Range(built_for.min, built_for.max)
    proven, unproven = batch_record.is_proven(model), _UNPROVEN.format(axis=axis)
    if asked is not None:
        _check(asked, axis, allowed)
        leak = f"WARNING: {unproven}, so requests may change each other's results."
        return Batching(asked, leak if asked and not proven else None)
    if axis != BATCH or not allowed.holds(1):
        return Batching(0)
    for text, term in contract.relations:  # joining valid requests could make an invalid batch
        if axis in axes_in(term):
            return Batching(0, f"Batching is off, as the file needs {text}.")
    if not proven:
        return Batching(
            0,
            f"Batching is off, as {unproven}. Export proves that where it can, for files that no "
            "other tool changes. Export again, or give --max-batch-size if you know that they are.",
        )
    return Batching(built_for.max if built_for else min(_DEFAULT, allowed.upper or _DEFAULT))


def _check(asked: int, axis: str | None, allowed: Range) -> None:
    if asked and axis is None:
        raise InputError(
            "cannot be batched, as its inputs and outputs do not all start with one dynamic axis. "
            "Leave out --max-batch-size."
        )
    if asked and not (allowed.holds(1) and allowed.holds(asked)):
        raise InputError(
            f"takes {axis} = {allowed}, and batching needs 1 to {asked}. Change --max-batch-size."
        )
