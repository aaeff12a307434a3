"""Reads and writes the entries that mhc-export keeps in a file's metadata. Each value is JSON.

The valid sizes are stored here too, by `sizes/contract.py`. docs/onnx.md describes every entry.
"""

import json
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

import onnx
import onnx_ir as ir

from mhc_export.errors import InputError

_Parsed = TypeVar("_Parsed")


class Key(StrEnum):
    """The name of each entry."""

    OPTIONS = "mhc_export.options"  # how the model was loaded and traced
    TARGET = "mhc_export.target"  # the runtime that the file was made for
    CHECK = "mhc_export.check"  # whether export compared the file with PyTorch
    ROWS = "mhc_export.rows"  # that the rows of a batch are independent
    COMPANIONS = "mhc_export.companions"  # the tokenizer and settings written beside the file
    TENSORRT = "mhc_export.tensorrt"  # that the file is a copy for TensorRT's own tools


def write(model: ir.Model, key: Key, value: Any) -> None:
    """Store `value` in `model`, in the place of any earlier entry."""
    model.metadata_props[key.value] = json.dumps(value)


def append(draft: Path, key: Key, value: Any) -> None:
    """Add a new entry to a file that is already written, but not yet published.

    Protobuf merges messages that follow each other, so the weights are not written again.
    """
    entry = onnx.StringStringEntryProto(key=key.value, value=json.dumps(value))
    with draft.open("ab") as file:
        file.write(onnx.ModelProto(metadata_props=[entry]).SerializeToString())


def read(model: ir.Model, key: Key, parse: Callable[[Any], _Parsed]) -> _Parsed | None:
    """Return `parse` of the stored value, or None if `model` has no such entry.

    Raises InputError if the entry is not JSON, or `parse` cannot use it.
    """
    if key not in model.metadata_props:
        return None
    try:
        return parse(json.loads(model.metadata_props[key]))
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"The metadata {key} is damaged. Export the model again.") from error


def holds(model: ir.Model, key: Key, value: Any) -> bool:
    """Tell whether the entry is exactly what `write` would store for `value`."""
    return model.metadata_props.get(key) == json.dumps(value)
