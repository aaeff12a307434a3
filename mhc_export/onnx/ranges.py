"""The sizes that a file's named axes may take, as recorded in its metadata."""

import json
from collections.abc import Mapping

import onnx_ir as ir

from mhc_export.errors import InputError
from mhc_export.options import Range

KEY = "mhc_export.ranges"
# Starts the name of each node that fails on sizes which the file is not valid for.
MARK = "mhc-export: this file needs"


def read(model: ir.Model) -> dict[str, Range]:
    """The range of each named axis. Empty for fixed shapes, or a file from another tool."""
    try:
        return {
            axis: Range(int(lower), None if upper is None else int(upper))
            for axis, (lower, upper) in json.loads(model.metadata_props.get(KEY, "{}")).items()
        }
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"The metadata {KEY} is damaged. Export the model again.") from error


def write(model: ir.Model, ranges: Mapping[str, tuple[int, int | None]]) -> None:
    """Record the range of each named axis in `model`."""
    model.metadata_props[KEY] = json.dumps(ranges)
