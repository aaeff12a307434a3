"""Lets one process at a time make an entry of the cache."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mhc_export.errors import UnavailableError


@contextmanager
def cache_entry(entry: Path) -> Iterator[Path]:
    """The sole right to make `entry`, and a scratch folder beside it."""
    from filelock import FileLock

    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.parent / "lock"):
            for abandoned in entry.parent.glob("scratch-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            # A new name each time: the compilers of a killed build may still be writing.
            with tempfile.TemporaryDirectory(
                prefix="scratch-", dir=entry.parent, ignore_cleanup_errors=True
            ) as scratch:
                yield Path(scratch)
    except OSError as error:
        raise UnavailableError(
            f"{entry.parent}: the cache cannot be written: {error.strerror or error}. "
            "Set MHC_EXPORT_CACHE to a writable folder with free space."
        ) from error
