"""Finds TensorRT's C++ headers. pip's TensorRT has none, so they may have to be downloaded."""

import os
import platform
import re
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from mhc_export.errors import InputError, UnavailableError
from mhc_export.files import cache_dir
from mhc_export.progress import log
from mhc_export.toolchain.cache import cached

OLDEST_MAJOR = 10  # the first with IPluginV3
_OVERRIDE = "TENSORRT_INCLUDE_DIR"
_URL_OVERRIDE = "MHC_TENSORRT_HEADERS_URL"  # a mirror; empty turns downloads off
_URL = "https://raw.githubusercontent.com/NVIDIA/TensorRT"
_ROOT, _VERSION = "NvInferRuntime.h", "NvInferVersion.h"
_MAX_FILES, _MAX_BYTES, _TIMEOUT_S = 64, 8 << 20, 20
_SDK_FOLDERS = (
    f"usr/include/{platform.machine()}-linux-gnu",
    "usr/include",
    "usr/local/tensorrt/include",
    "usr/local/TensorRT-*/include",
    "usr/local/include",
    "opt/tensorrt/include",
    "opt/TensorRT-*/include",
)
_REMEDY = (
    f"Give --tensorrt-include, or set {_OVERRIDE}: the include folder of the TensorRT SDK, or of "
    "the repository NVIDIA/TensorRT at your version."
)


class Version(NamedTuple):
    """A release of TensorRT."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


def include_dir(given: Path | None = None) -> Path:
    """Return the folder of the headers, downloading the installed version's once if need be."""
    if folder := find(given):
        return folder
    installed = downloadable()

    def make(draft: Path) -> None:
        draft.mkdir()
        for name, content in _download(installed).items():
            (draft / name).write_bytes(content)

    return cached(_downloaded(installed), make)


def downloadable() -> Version:
    """Return the version whose headers would be downloaded, or raise UnavailableError."""
    installed = installed_version()
    if installed is None:
        raise UnavailableError(
            "TensorRT's headers were not found, and no TensorRT package says which version to "
            f"download. Run `pip install 'mhc-export[tensorrt]'`. Or: {_REMEDY}"
        )
    if not os.environ.get(_URL_OVERRIDE, _URL):
        raise _not_downloaded(installed, f"{_URL_OVERRIDE} is empty, which turns downloads off")
    return installed


def find(given: Path | None = None) -> Path | None:
    """Return the folder that the user names, or one for the installed version, with no network."""
    if chosen := given or os.environ.get(_OVERRIDE):
        for folder in (Path(chosen), Path(chosen, "include")):
            if version := version_in(folder):
                if version.major < OLDEST_MAJOR:
                    raise InputError(
                        f"{folder}: holds TensorRT {version}, and the plugins need "
                        f"{OLDEST_MAJOR} or later."
                    )
                return folder
        raise InputError(f"{chosen}: does not hold TensorRT's headers, such as {_ROOT}. {_REMEDY}")
    installed = installed_version()
    for folder in (*_sdk_folders(), *([_downloaded(installed)] if installed else [])):
        version = version_in(folder)
        if version and version.major >= OLDEST_MAJOR and version.major == (installed or version)[0]:
            return folder
    return None


def version_in(folder: Path) -> Version | None:
    """Return the version of the headers in `folder`, or None if it holds none."""
    if (folder / _ROOT).is_file() and (folder / _VERSION).is_file():
        return _version((folder / _VERSION).read_bytes())
    return None


def files_in(folder: Path) -> list[Path]:
    """List the headers that the plugins include."""

    def read(name: str) -> bytes:
        try:
            return (folder / name).read_bytes()
        except OSError as error:
            raise InputError(f"{folder / name}: cannot be read: {error.strerror}.") from error

    return [folder / name for name in _with_includes(read)]


def installed_version() -> Version | None:
    """Return the version of pip's TensorRT, or else of its lean or dispatch runtime."""
    for kind in ("", "-lean", "-dispatch"):
        for suffix in ("", "-cu13-bindings", "-cu12-bindings", "-cu11-bindings"):
            try:
                major, minor, *_ = metadata.version(f"tensorrt{kind}{suffix}").split(".")
            except metadata.PackageNotFoundError:
                continue
            return Version(int(major), int(minor)) if int(major) >= OLDEST_MAJOR else None
    return None


def _sdk_folders() -> Iterator[Path]:
    for name in ("TENSORRT_ROOT", "TRT_ROOT"):
        if root := os.environ.get(name):
            yield Path(root, "include")
    for pattern in _SDK_FOLDERS:
        yield from sorted(Path("/").glob(pattern), reverse=True)


def _downloaded(version: Version) -> Path:
    return cache_dir() / f"tensorrt-{version}" / "include"


def _version(header: bytes) -> Version | None:
    major, minor = (
        re.search(rb"#define (?:NV_TENSORRT_%b|TRT_%b_ENTERPRISE) +([0-9]+)" % (part, part), header)
        for part in (b"MAJOR", b"MINOR")
    )
    return Version(int(major[1]), int(minor[1])) if major and minor else None


def _with_includes(read: Callable[[str], bytes]) -> dict[str, bytes]:
    """Read the runtime's headers, and all that they include, by file name."""
    found: dict[str, bytes] = {}
    waiting = [_ROOT, _VERSION]
    while waiting and len(found) < _MAX_FILES:
        if (name := waiting.pop()) not in found:
            found[name] = read(name)
            waiting += map(bytes.decode, re.findall(rb'(?m)^#include "(Nv\w+\.h)"', found[name]))
    return found


def _download(wanted: Version) -> dict[str, bytes]:
    """Download the headers of `wanted`, or else of the nearest earlier minor version.

    NVIDIA's repository can lag behind pip, and plugins built for an earlier minor version load too.
    """
    from http.client import HTTPException
    from urllib.error import HTTPError

    url = os.environ.get(_URL_OVERRIDE, _URL).rstrip("/")
    for minor in range(wanted.minor, -1, -1):
        version = Version(wanted.major, minor)
        try:
            files = _fetch_release(f"{url}/release/{version}/include", version)
        except (OSError, HTTPException, ValueError) as error:
            problem = f"{url}: {error}"
            if isinstance(error, HTTPError) and error.code == 404:
                continue
            break
        log.info("Downloaded the headers of TensorRT %s from %s, for %s", version, url, wanted)
        return files
    raise _not_downloaded(wanted, problem)


def _not_downloaded(wanted: Version, problem: str) -> UnavailableError:
    return UnavailableError(
        f"The headers of TensorRT {wanted} are not on this machine, and could not be downloaded "
        f"({problem}). {_REMEDY}"
    )


def _fetch_release(url: str, version: Version) -> dict[str, bytes]:
    from urllib.request import urlopen

    def fetch(name: str) -> bytes:
        with urlopen(f"{url}/{name}", timeout=_TIMEOUT_S) as response:
            content: bytes = response.read(_MAX_BYTES)
            whole = not response.length and not response.read(1)
        if not whole or b"#ifndef NV_" not in content:
            raise ValueError(f"{name} is cut short, or is not a header")
        return content

    files = _with_includes(fetch)
    if _version(files[_VERSION]) != version:
        raise ValueError(f"it does not hold version {version}")
    return files
