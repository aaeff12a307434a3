"""Keeps what is slow to make, such as built libraries and downloaded headers, on disk.

An entry appears by one rename. So whatever is found in the cache is whole, whoever else is making
it and whenever they were killed.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from mhc_export.errors import UnavailableError
from mhc_export.files import cache_dir


def entry_path(kind: str, name: str, *sources: object) -> Path:
    """Return the cache's place for the file `name`, under a hash of all that it is made from."""
    key = hashlib.sha256(repr(sources).encode()).hexdigest()[:32]
    return cache_dir().absolute() / kind / key / name


def cached(entry: Path, make: Callable[[Path], object]) -> Path:
    """Return `entry`, a file or folder of the cache, after making it if it is not there.

    `make` writes it at the path that it is given, and may use that path's folder for scratch.
    One process makes an entry while the others wait.
    """
    if entry.exists():
        return entry
    from filelock import FileLock

    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.parent / "lock"):
            if not entry.exists():
                _make(entry, make)
    except OSError as error:
        raise UnavailableError(
            f"{entry.parent}: the cache cannot be written: {error.strerror or error}. "
            "Set MHC_EXPORT_CACHE to a writable folder with free space."
        ) from error
    return entry


def _make(entry: Path, make: Callable[[Path], object]) -> None:
    for abandoned in entry.parent.glob("scratch-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # The folder gets a new name each time: the compilers of a killed build may still be writing.
    with tempfile.TemporaryDirectory(
        prefix="scratch-", dir=entry.parent, ignore_cleanup_errors=True
    ) as scratch:
        make(draft := Path(scratch, entry.name))
        for path in draft.iterdir() if draft.is_dir() else [draft]:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(entry)
