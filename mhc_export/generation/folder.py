"""The files that stand beside a decoder in its folder: its tokenizer, chat template and settings.

They are copied byte for byte. The ONNX file records a digest of each one that export wrote, which
is how a later export tells them from files of the user's.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import onnx_ir as ir

from mhc_export.errors import InputError
from mhc_export.files import note_input, output_file, staging_dir, user_path
from mhc_export.onnx import metadata, storage

KEY = metadata.Key.COMPANIONS
CONFIG, SETTINGS, GENAI = "config.json", "generation_config.json", "genai_config.json"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
COPIED = (
    *VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", CONFIG, SETTINGS),
)
_MAX_BYTES = 256 << 20  # the largest file that is copied

Contents = Mapping[str, bytes]  # by file name


def model_in(path: Path) -> Path:
    """Return the ONNX file that the user means: `path` itself, or the only one in that folder."""
    if not path.is_dir():
        return path
    found = sorted(file for file in path.glob("[!.]*.onnx") if file.is_file())
    if not found:
        raise InputError(
            f"{path}: holds no ONNX file. Write one: mhc-export MODEL --kv-cache --out {path}/"
        )
    if len(found) > 1:
        raise InputError(f"{path}: holds {len(found)} ONNX files. Name one, such as {found[0]}.")
    return found[0]


def contents_of(model: Any) -> dict[str, bytes]:
    """Read the files to copy, from a path, a hub id or a transformers model in memory."""
    if not isinstance(model, str | os.PathLike):
        parts = {CONFIG: "config", SETTINGS: "generation_config"}
        found: Any = {name: getattr(model, attribute, None) for name, attribute in parts.items()}
        texts = {n: c.to_json_string() for n, c in found.items() if hasattr(c, "to_json_string")}
        return {name: text.encode() for name, text in texts.items()}
    if (path := user_path(model)).exists():
        files = [(path if path.is_dir() else path.parent) / name for name in COPIED]
    else:
        from mhc_export.hf.hub import Repository

        files = Repository(os.fspath(model)).files(COPIED)
    return {file.name: _read(file) for file in files if file.is_file()}


def has_companions(path: Path) -> bool:
    """Return whether there is a model at `path` that was written with such files."""
    return KEY in storage.metadata_of(path)


class Companions:
    """The files to write beside the model at `path`. Raises InputError if one is in the way."""

    def __init__(self, path: Path, contents: Contents) -> None:
        self._folder, self._contents = path.parent, contents
        self._earlier = _unchanged_since_export(path)
        self._own = {}  # a file that is there already, and is not ours, stays the user's
        for name, content in contents.items():
            file = self._folder / name
            if name in self._earlier or not os.path.lexists(file):
                self._own[name] = content
            elif not file.is_file() or _digest_of(file) != _digest(content):
                raise InputError(
                    f"{file}: would be replaced, and is not as an export of {path.name} left it. "
                    "Move it away, or write to another folder."
                )

    @property
    def files(self) -> tuple[Path, ...]:
        """The paths that the files will have."""
        return tuple(self._folder / name for name in self._contents)

    def record(self, model: ir.Model) -> None:
        """Note in `model` which files are written with it."""
        model.metadata_props.pop(KEY, None)
        if self._own:
            metadata.write(model, KEY, {n: _digest(c) for n, c in self._own.items()})

    @contextmanager
    def published(self) -> Iterator[None]:
        """Put the files in place if the block succeeds, and remove ours that are not wanted now."""
        changed = {n: c for n, c in self._own.items() if self._earlier.get(n) != _digest(c)}
        stale = self._earlier.keys() - self._contents.keys() if self._contents else ()
        targets = {name: output_file(self._folder / name) for name in (*changed, *stale)}
        with staging_dir(self._folder / KEY) as drafts:
            for name, content in changed.items():
                (drafts / name).write_bytes(content)
            yield
            for name, target in targets.items():
                if name in changed:
                    (drafts / name).replace(target)
                else:
                    target.unlink(missing_ok=True)


def _unchanged_since_export(path: Path) -> dict[str, str]:
    """Return the digests of the files written with the model at `path` that are unchanged."""
    with suppress(ValueError, AttributeError):
        recorded = json.loads(storage.metadata_of(path).get(KEY, "{}"))
        files = (path.parent / name for name in (*COPIED, GENAI) if recorded.get(name))
        found = {file.name: _digest_of(file) for file in files if file.is_file()}
        return {name: digest for name, digest in found.items() if digest == recorded[name]}
    return {}


def _read(file: Path) -> bytes:
    note_input(file)
    if file.stat().st_size > _MAX_BYTES:
        raise InputError(f"{file}: is above the limit of {_MAX_BYTES >> 20} MiB for such a file.")
    return file.read_bytes()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest_of(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
