"""Reads a folder that `torch.distributed.checkpoint.save` wrote, on any number of ranks.

torch's own reader unpickles the folder's index without limits, so it is read here. Each tensor is
put together from its pieces in a temporary file, one piece in memory at a time.
"""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from mhc_export.checkpoint.allowed import Ignored, Rule
from mhc_export.checkpoint.formats import escapes, first_bytes
from mhc_export.checkpoint.mapped import mapped_empty
from mhc_export.checkpoint.pickles import read_pickle, read_plain_pickle
from mhc_export.checkpoint.user_code import UserCode
from mhc_export.errors import InputError, MhcError
from mhc_export.failures import first_line
from mhc_export.files import note_input

_INDEX = ".metadata"
_OWN_CLASSES = re.compile(r"torch\.distributed\.checkpoint\.(metadata|filesystem)")
_CONVERT = "Convert it with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch`."


class _Record:
    """Holds the fields of one of the index's classes."""

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"dtype": state[0]})

    def __getattr__(self, name: str) -> Any:
        """Return None for a missing field, since torch leaves out the fields that are None."""
        if name.startswith("_"):
            raise AttributeError(name)
        return None


class _IndexRule(Rule):
    def find(self, module: str, name: str) -> Any:
        if name in ("_MEM_FORMAT_ENCODING", "_get_layout"):
            return Ignored
        return _Record if _OWN_CLASSES.fullmatch(module) else super().find(module, name)


def is_distributed(path: Path) -> bool:
    """Return whether `path` is a distributed checkpoint's folder, or one of its files."""
    if path.is_dir():
        return (path / _INDEX).exists()
    return path.name == _INDEX or path.suffix == ".distcp"


def read_distributed(path: Path, wanted: Callable[[Sequence[Any]], bool]) -> dict[Any, Any]:
    """Read the tensors whose keys are `wanted`, nested as they were given to `save`."""
    folder = path if path.is_dir() else path.parent
    note_input(folder)
    first_bytes(folder / _INDEX)
    index = read_plain_pickle(folder / _INDEX, _IndexRule(UserCode()))
    try:
        return _Folder(folder, index).tensors(wanted)
    except MhcError:
        raise
    except Exception as error:
        raise InputError(
            f"{folder / _INDEX}: is damaged ({type(error).__name__}: {first_line(error)}). "
            "Copy the folder again."
        ) from error


class _Folder:
    def __init__(self, folder: Path, index: Any) -> None:
        self._folder, self._index = folder, index
        self._places = {(key.fqn, key.offset): place for key, place in index.storage_data.items()}
        self._unread = sum(file.stat().st_size for file in folder.glob("*.distcp"))

    def tensors(self, wanted: Callable[[Sequence[Any]], bool]) -> dict[Any, Any]:
        saved: dict[Any, Any] = {}
        for name, entry in self._index.state_dict_metadata.items():
            *parents, last = keys = (self._index.planner_data or {}).get(name, (name,))
            if entry.chunks is not None and wanted(keys):
                table = saved
                for key in parents:
                    table = table.setdefault(key, {})
                table[last] = self._joined(name, entry)
        return saved

    def _joined(self, name: str, entry: Any) -> Tensor:
        chunks = [chunk for chunk in entry.chunks if math.prod(chunk.sizes)]
        files = [self._file(self._places[name, chunk.offsets]) for chunk in chunks]
        self._unread -= math.prod(entry.size) * entry.properties.dtype.itemsize
        if self._unread < 0:
            raise InputError(f"its files are too short to hold {name!r}. Copy the folder again.")
        whole = mapped_empty(entry.size, entry.properties.dtype)
        for chunk, file in zip(chunks, files, strict=True):
            spans = zip(chunk.offsets, chunk.sizes, strict=True)
            target = whole[tuple(slice(start, start + size) for start, size in spans)]
            piece = self._piece(file, self._places[name, chunk.offsets])
            if not piece.shape == target.shape == chunk.sizes:
                raise ValueError(f"a piece of {name!r} has another shape")
            target.copy_(piece.detach())
        if (
            sum(math.prod(c.sizes) for c in {c.offsets: c for c in chunks}.values())
            != whole.numel()
        ):
            raise InputError(
                f"holds only a part of {name!r}. Every rank must save into the same folder."
            )
        return whole

    def _file(self, place: Any) -> Path:
        if escapes(place.relative_path):
            raise ValueError(f"{place.relative_path!r} lies outside the folder")
        file = self._folder / place.relative_path
        if not file.exists():
            raise InputError(f"{file}: is missing. Copy the files of every rank into this folder.")
        first_bytes(file)
        if place.offset + place.length > file.stat().st_size:
            raise InputError(f"{file}: is truncated. Copy it again.")
        return file

    def _piece(self, file: Path, place: Any) -> Tensor:
        with file.open("rb") as stream:
            stream.seek(place.offset)
            data = stream.read(place.length)
        if not data.startswith(b"PK"):
            raise InputError(f"{file}: is compressed, or not in torch's own format. {_CONVERT}")
        return read_pickle(data, UserCode(), trusted=False)
