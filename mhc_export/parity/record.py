"""Records in a file whether export compared it with PyTorch, and up to which lengths."""

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from mhc_export.onnx import metadata
from mhc_export.onnx.metadata import Key

KEY = Key.CHECK
_UNCHECKED = {"checked": False}


def append(path: Path, longest: Mapping[str, int] | None) -> None:
    """Add the record to the draft at `path`. `longest` is None if nothing was compared."""
    entry = _UNCHECKED if longest is None else {"checked": True, "longest": longest}
    metadata.append(path, KEY, entry)


def is_unchecked(model: ir.Model) -> bool:
    """Return whether the file was written with `--no-check`."""
    return metadata.holds(model, KEY, _UNCHECKED)
