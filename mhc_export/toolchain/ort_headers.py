"""Finds ONNX Runtime's C headers. No wheel holds them, so they may have to be downloaded."""

import os
from pathlib import Path

from mhc_export.errors import UnavailableError
from mhc_export.files import cache_dir
from mhc_export.progress import log
from mhc_export.toolchain.cache import cached

# Only headers are taken from this package, so it serves every platform.
_PACKAGE = "onnxruntime-cpp-1.24.2-hc421db2_0_cpu"
_URL = f"https://conda.anaconda.org/conda-forge/linux-64/{_PACKAGE}.conda"
_SHA256 = "b7bfb985994f2fd5efec3e513e07f4ee54b5b452db93f9e3c377fbffc4a1561c"
_HEADER = "onnxruntime_c_api.h"
_OVERRIDE = "ONNXRUNTIME_INCLUDE_DIR"


def include_dir() -> Path:
    """Return the folder of the headers, downloading them once if this machine has none."""

    def make(draft: Path) -> None:
        _fetch(package := draft.with_name("package"))
        draft.mkdir()
        for header in c_headers(package / "include/onnxruntime/core/session"):
            header.replace(draft / header.name)

    return find() or cached(_downloaded(), make)


def find() -> Path | None:
    """Return the folder that the user names, or an earlier download. It uses no network."""
    if chosen := os.environ.get(_OVERRIDE):
        if not Path(chosen, _HEADER).is_file():
            raise UnavailableError(
                f"{chosen}: holds no {_HEADER}. Correct {_OVERRIDE}, or unset it to fetch them."
            )
        return Path(chosen)
    return _downloaded() if _downloaded().exists() else None


def c_headers(folder: Path) -> list[Path]:
    """List the headers of the C interface, which are all that the kernels include."""
    return [path for path in folder.glob("onnxruntime_*.h") if not _is_cpp(path)]


def _downloaded() -> Path:
    return cache_dir() / _PACKAGE / "include"


def _is_cpp(header: Path) -> bool:
    return any(word in header.name for word in ("cxx", "lite_custom_op", "float16"))


def _fetch(folder: Path) -> None:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    from rattler.networking import Client
    from rattler.package_streaming import download_and_extract

    log.info("Fetching ONNX Runtime's headers from conda-forge (20 MB, once)")
    download = download_and_extract(Client(), _URL, folder, bytes.fromhex(_SHA256))
    try:
        with ThreadPoolExecutor(1) as thread:  # the caller, a notebook say, may have an event loop
            digest, _ = thread.submit(asyncio.run, download).result()
        if digest.hex() != _SHA256:
            raise ValueError("its checksum is wrong")
    except Exception as error:  # rattler's errors have no common base
        raise UnavailableError(
            f"{_URL}: could not be fetched: {error}. Without a network, set {_OVERRIDE} to a "
            f"folder that holds {_HEADER} from ONNX Runtime 1.18 or later."
        ) from error
