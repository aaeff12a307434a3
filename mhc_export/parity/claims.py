"""Reads which sizes a stored file claims to take, so that `verify` can hold it to them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from mhc_export.errors import InputError
from mhc_export.failures import about
from mhc_export.options import Range
from mhc_export.parity.comparison import graph_agrees
from mhc_export.sizes.contract import Contract, read_contract
from mhc_export.trace.tracing import Traced
from mhc_export.trace.valid_sizes.decide import decide

_REMEDY = "Give the model and the options that it was exported with."


def claimed_sizes(traced: Traced, file: ir.Model, path: Path) -> Contract:
    """Return the file's contract, under the trace's names for its axes.

    Call this after translating. Raises InputError if the file has other inputs or outputs than the
    model.
    """
    inputs = [value for value in file.graph.inputs if not value.is_initializer()]
    for kind, values, wanted in (
        ("inputs", inputs, traced.input_names),
        ("outputs", file.graph.outputs, traced.output_names),
    ):
        if (found := [value.name for value in values]) != list(wanted):
            raise InputError(
                f"{path}: has the {kind} {found}, but the model has {list(wanted)}. {_REMEDY}"
            )
    with about(path):
        claimed = read_contract(file.metadata_props)
    names, fixed = {}, {}
    for axes, value in zip(traced.axes, inputs, strict=True):
        for axis, size in zip(axes, value.shape or (), strict=False):
            if isinstance(axis, int):
                if not isinstance(size, int) and claimed.range_of(str(size)) != (axis, axis):
                    raise InputError(
                        f"{path}: the axis {size} of {value.name} is dynamic, but the model takes "
                        f"only {axis} there, so no other size can be compared. {_REMEDY} "
                        "If you did, export it again."
                    )
            elif isinstance(size, int):
                fixed[axis] = size
            else:
                names[str(size)] = axis
    claimed = claimed.renamed(names)
    if claimed.example is None or traced.sizes.keys() - claimed.ranges.keys() - fixed.keys():
        claimed = _completed(claimed, decide(traced, partial(graph_agrees, traced)))
    ranges = {**claimed.ranges, **{axis: Range(size, size) for axis, size in fixed.items()}}
    example = {**(claimed.example or {}), **fixed}
    return replace(
        claimed,
        ranges={axis: ranges[axis] for axis in traced.sizes},
        example={axis: example[axis] for axis in traced.sizes},
    )


def _completed(stored: Contract, decided: Contract) -> Contract:
    """Complete the contract of an older file, which records only its ranges.

    Such a file has no guard of the form `batch != 1 or seq <= 100`, so it claims those sizes too.
    """
    return replace(
        decided,
        ranges={axis: stored.ranges.get(axis, limit) for axis, limit in decided.ranges.items()},
        relations=tuple(r for r in decided.relations if r.term[0] != "or"),  # type: ignore[index]
    )
