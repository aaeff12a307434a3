"""Tells from an engine's first bytes which TensorRT built it, with no TensorRT or GPU."""

from pathlib import Path

from mhc_export.errors import InputError
from mhc_export.toolchain.tensorrt_headers import OLDEST_MAJOR, Version

# NVIDIA does not document these. They are as engines of TensorRT 10 and TensorRT-RTX 1 have them.
_MARK, _MAJOR, _MINOR = slice(1, 4), 24, 25
_FIRST_NUMBERED = 8  # TensorRT-RTX counts its versions from 1


def standard_version(path: Path) -> Version:
    """The version of TensorRT that built the engine. Raises InputError for any other file."""
    try:
        with path.open("rb") as file:
            head = file.read(_MINOR + 1)
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read: {error.strerror}. Build it with `mhc-export engine`."
        ) from error
    if head[_MARK] != b"trt" or len(head) <= _MINOR:
        raise InputError(f"{path}: is not a TensorRT engine. Build it with `mhc-export engine`.")
    version = Version(head[_MAJOR], head[_MINOR])
    if version.major < OLDEST_MAJOR:
        edition = "TensorRT-RTX" if 0 < version.major < _FIRST_NUMBERED else "an older TensorRT"
        raise InputError(
            f"{path}: was built by {edition}, which the server cannot load. Build it with "
            f"TensorRT {OLDEST_MAJOR} or later, on the server's kind of GPU."
        )
    return version
