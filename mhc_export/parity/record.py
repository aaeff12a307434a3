"""A file's record of whether export compared it with PyTorch, and up to which lengths."""

import json
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

KEY = "mhc_export.check"
_UNCHECKED = json.dumps({"checked": False})


def append(path: Path, longest: Mapping[str, int] | None) -> None:
    """Add the record to the draft at `path`. `longest` is None if nothing was compared.

    Protobuf merges messages that follow each other, so the weights are not written again.
    """
    text = _UNCHECKED if longest is None else json.dumps({"checked": True, "longest": longest})
    entry = onnx.StringStringEntryProto(key=KEY, value=text)
    with path.open("ab") as file:
        file.write(onnx.ModelProto(metadata_props=[entry]).SerializeToString())


def is_unchecked(model: ir.Model) -> bool:
    """Whether the file was written with `--no-check`."""
    return model.metadata_props.get(KEY) == _UNCHECKED
