"""Tells from an engine's first bytes which TensorRT built it, with no TensorRT or GPU."""

from pathlib import Path

from mhc_export.errors import InputError
from mhc_export.toolchain.tensorrt_headers import OLDEST_MAJOR, Version

# Places in the header of an engine of TensorRT 10 or TensorRT-RTX 1. NVIDIA does not document them.
_MARK, _MAJOR, _MINOR = slice(1, 4), 24, 25
_FIRST_NUMBERED = 8  # TensorRT-RTX counts its versions from 1


def standard_version(path: Path) -> Version:
    """Return the version of TensorRT that built the engine.

    Raises InputError if the file is no engine, or is from TensorRT-RTX or too old a TensorRT.
    """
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
