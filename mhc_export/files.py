"""Where our files live, and how outputs are written without loss."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mhc_export.errors import InputError

_PACKAGE = Path(__file__).parent
# A wheel carries these folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent
TEMPLATES = _ROOT / "templates"
PLUGINS = _ROOT / "plugins"


def cache_dir() -> Path:
    """The folder for built libraries and fetched headers; MHC_EXPORT_CACHE overrides it."""
    import platformdirs

    return Path(os.environ.get("MHC_EXPORT_CACHE") or platformdirs.user_cache_dir("mhc-export"))


@contextmanager
def staging_dir(target: Path) -> Iterator[Path]:
    """A scratch folder on `target`'s file system, from which results are renamed into place."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".mhc-export-", dir=target.parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise InputError(
            f"{target}: cannot be written: {error.strerror or error}. "
            "Choose a writable place with enough free space."
        ) from error


@contextmanager
def atomic_file(target: Path) -> Iterator[Path]:
    """A path to write, which replaces `target` only if the block succeeds."""
    with staging_dir(target) as folder:
        yield folder / target.name
        (folder / target.name).replace(target)
