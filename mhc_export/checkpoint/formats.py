"""Tells the kind of a file from its content, and says what is wrong with a damaged one."""

import json
import zipfile
from enum import Enum, auto
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from mhc_export.errors import InputError
from mhc_export.failures import first_line
from mhc_export.files import note_input

MAX_JSON_BYTES = 256 << 20

_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_AGAIN = "Copy or download it again."
_KINDS = "Give a torch.save or torch.export.save file, a .safetensors file or a model's folder."


class Format(Enum):
    """The kinds of file that can hold a model or example inputs."""

    PICKLE = auto()  # torch.save
    LEGACY_PICKLE = auto()  # torch.save before zip files, which cannot be memory-mapped
    PROGRAM = auto()  # torch.export.save
    SAFETENSORS = auto()
    JSON = auto()
    NUMPY = auto()


def first_bytes(path: Path) -> bytes:
    """Return the start of a file, and note it as an input. Every reader of a model begins here.

    Raises InputError if the file is missing, empty or only a Git LFS pointer.
    """
    note_input(path)
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: is not a regular file. Give the path of a file.")
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    if not start:
        raise InputError(f"{path}: is empty. {_AGAIN}")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return start


def format_of(path: Path) -> Format:
    """Return the kind of a file. Raises InputError, with the cause, if it is none that we read."""
    start = first_bytes(path)
    if start.startswith(b"PK"):
        return _zip_format(path)
    if start.startswith(b"\x93NUMPY"):
        return Format.NUMPY
    if start.startswith(b"\x80") and _LEGACY_MAGIC in start:
        return Format.LEGACY_PICKLE
    if path.suffix.lower() == ".json":
        return Format.JSON
    if start[4:9] == b"\0\0\0\0{":
        return Format.SAFETENSORS
    if start[0] == 0x80:
        raise InputError(f"{path}: is a plain pickle, or cut short. Save it with torch.save.")
    raise InputError(f"{path}: is not in a format that PyTorch saves. {_KINDS}")


def zip_records(path: Path) -> dict[str, zipfile.ZipInfo]:
    """Return the files of a zip archive, by their names below its top folder."""
    try:
        with zipfile.ZipFile(path) as archive:
            infos = archive.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError) as error:
        raise InputError(f"{path}: is truncated or damaged. {_AGAIN}") from error
    for info in infos:
        if escapes(info.filename):
            raise InputError(
                f"{path}: holds the path {info.filename!r}, which escapes the archive. "
                "Get the model from a source that you trust."
            )
    return {info.filename.partition("/")[2] or info.filename: info for info in infos}


def escapes(name: str) -> bool:
    """Return whether a path from an archive or an index would lead out of its folder."""
    relative = PurePosixPath(name.replace("\\", "/"))
    return relative.is_absolute() or ".." in relative.parts or name[1:2] == ":"


def _zip_format(path: Path) -> Format:
    records = zip_records(path)
    if records and all(name.endswith(".npy") for name in records):
        return Format.NUMPY
    # torch's own reader ignores case.
    names = {name.lower() for name in records}
    if "constants.pkl" in names:
        raise InputError(
            f"{path}: is TorchScript, which holds code and no ATen graph. Save the original "
            "module with torch.save(model, path), or its state_dict() for use with --model."
        )
    if "serialized_exported_program.json" in names:
        raise InputError(f"{path}: is from torch 2.7 or older. Export and save it again.")
    if not names & {"data.pkl", "archive_format"}:
        raise InputError(f"{path}: is a zip file that torch did not write. Unpack it. {_KINDS}")
    if any(info.compress_type != zipfile.ZIP_STORED for info in records.values()):
        raise InputError(
            f"{path}: was compressed after torch wrote it, so it cannot be memory-mapped. "
            "Use the original file, or load it in PyTorch and save it again."
        )
    return Format.PROGRAM if "archive_format" in names else Format.PICKLE


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON file that holds an object."""
    first_bytes(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path}: is above the limit of {MAX_JSON_BYTES >> 20} MiB for JSON.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: is not valid JSON: {first_line(error)}. Correct it, or download it again."
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: must hold a JSON object. Correct it, or download it again.")
    return content
