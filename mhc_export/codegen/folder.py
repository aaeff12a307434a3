"""Writes a project into the user's folder, replacing only what an earlier run left there."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from mhc_export.errors import InputError
from mhc_export.files import staging_dir

# Lists what we wrote, in the format of sha256sum.
MANIFEST = ".mhc-export.sha256"


def check(folder: Path, files: Mapping[str, bytes]) -> None:
    """Refuse if writing `files` would replace a file that is the user's, or that they edited."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is not a folder. Give --out a folder for the project.")
    ours = _recorded(folder) | {_entry(name, content) for name, content in files.items()}
    for name in files:
        if (folder / name).exists() and _found(folder, name) not in ours:
            raise InputError(
                f"{folder / name}: would be replaced, but mhc-export did not write it, or it was "
                "edited since. Move it away, or choose another --out folder."
            )


def write(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, and remove those of an earlier run that are unedited and no longer wanted."""
    check(folder, files)
    old = _recorded(folder)
    new = {name: _entry(name, content) for name, content in files.items()}
    changed = [name for name in files if _found(folder, name) != new[name]]
    # Whatever takes room is written before anything is replaced, so a full disk changes nothing.
    with staging_dir(folder / MANIFEST) as scratch:
        for index, name in enumerate(changed):
            (scratch / str(index)).write_bytes(files[name])
        for name, entries in (("both", [*old, *new.values()]), ("new", new.values())):
            (scratch / name).write_text("".join(f"{entry}\n" for entry in entries), "utf-8")
        for name in changed:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        # Both are recorded first, so that a run that is killed half way can be repeated.
        (scratch / "both").replace(folder / MANIFEST)
        for index, name in enumerate(changed):
            (scratch / str(index)).replace(folder / name)
        for entry in old:
            name = entry.partition("  ")[2]
            inside = (folder / name).resolve().is_relative_to(folder.resolve())
            if name not in files and inside and _found(folder, name) == entry:
                (folder / name).unlink(missing_ok=True)
        (scratch / "new").replace(folder / MANIFEST)


def _entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}"


def _found(folder: Path, name: str) -> str | None:
    return _entry(name, (folder / name).read_bytes()) if (folder / name).is_file() else None


def _recorded(folder: Path) -> set[str]:
    path = folder / MANIFEST
    return set(path.read_text("utf-8", "replace").splitlines()) if path.is_file() else set()
