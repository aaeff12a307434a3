"""The training log: one JSON object a line, each with the format's name and version.

Within a version, fields may be added but never removed or given another meaning.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from mhc_export.diagnosis.report import History, SiteSignals, Snapshot
from mhc_export.errors import InputError
from mhc_export.files import failure_type, note_input, user_path

FORMAT = "mhc-export streams"
VERSION = 1
MAX_LINE_BYTES = 16 << 20

_SUFFIXES = (".jsonl", ".ndjson", ".log")


def is_log(source: object) -> bool:
    """Return whether `source` is the path of a training log, as opposed to a model."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = user_path(source)
    if not path.is_file():
        return False
    with _reporting(path), path.open("rb") as file:
        return path.suffix.lower() in _SUFFIXES or FORMAT.encode() in file.read(64)


def read_log(path: Path) -> tuple[History, list[str]]:
    """Return a log's records, and notes on those that are unfinished or that a restart replaced."""
    note_input(path)
    snapshots: list[Snapshot] = []
    notes, replaced = [], 0
    for number, _, snapshot in _records(path):
        if snapshot is None:
            notes.append(f"{path}: line {number} is unfinished, and was left out.")
            continue
        while snapshots and (snapshots[-1].step or 0) >= (snapshot.step or 0):
            snapshots.pop()
            replaced += 1
        snapshots.append(snapshot)
    if not snapshots:
        raise InputError(f"{path}: holds no record. Call Monitor.step during training.")
    if replaced:
        notes.append(f"{path}: training restarted, so later records replace {replaced} earlier.")
    return History(str(path), tuple(snapshots)), notes


class LogWriter:
    """Appends to a log. It refuses any other file, and removes only a half-written record."""

    def __init__(self, path: Path) -> None:
        self.path = user_path(path).absolute()
        with _reporting(path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
            unfinished = [start for _, start, snapshot in _records(self.path) if snapshot is None]
            with self.path.open("rb+") as file:
                if unfinished:
                    file.truncate(unfinished[0])
                if file.seek(0, os.SEEK_END):
                    file.seek(-1, os.SEEK_END)
                    file.write(b"" if file.read(1) == b"\n" else b"\n")

    def append(self, snapshot: Snapshot) -> None:
        """Add one record to the end of the log."""
        record = {
            "format": FORMAT,
            "version": VERSION,
            "step": snapshot.step,
            "metrics": dict(snapshot.metrics),
            "sites": [asdict(site) for site in snapshot.sites],
        }
        with _reporting(self.path), self.path.open("ab") as file:
            file.write(json.dumps(record, allow_nan=False).encode() + b"\n")


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure_type(error)(
            f"{path}: {error.strerror}. Check the path, and the free space there."
        ) from error


def _records(path: Path) -> Iterator[tuple[int, int, Snapshot | None]]:
    """Yield each line's number, offset and record. A last line that was cut short has None."""
    opening = json.dumps({"format": FORMAT})[:-1].encode()
    with _reporting(path), path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
            place, start = f"{path}: line {number}", file.tell() - len(line)
            if len(line) == MAX_LINE_BYTES:
                raise InputError(f"{place} is above the limit of {MAX_LINE_BYTES >> 20} MiB.")
            try:
                text = line.decode("utf-8-sig")
                if not text.strip():
                    continue
                record = json.loads(text)
            except (ValueError, RecursionError) as error:
                cut = not line.endswith(b"\n") and opening.startswith(line[: len(opening)])
                if not cut or line.count(opening) > 1:
                    raise InputError(
                        f"{place} is not JSON in UTF-8 ({error}). A log has one record a line."
                    ) from error
                yield number, start, None
            else:
                yield number, start, _snapshot(record, place)


def _snapshot(record: Any, place: str) -> Snapshot:
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise InputError(f"{place} was not written by mhc_export.nn.Monitor. Check the path.")
    if (version := _typed(record.get("version"), int, f"{place}: version")) != VERSION:
        raise InputError(f"{place} has version {version}, not {VERSION}. Upgrade mhc-export.")
    step = _typed(record.get("step"), int, f"{place}: step")
    metrics = _typed(record.get("metrics", {}), Mapping[str, float | None], f"{place}: metrics")
    sites = _typed(record.get("sites"), tuple[dict, ...], f"{place}: sites")
    if not sites:
        raise InputError(f"{place} has no sites. Remove that line.")
    return Snapshot(f"step {step}", step, tuple(_site(site, place) for site in sites), metrics)


def _site(stored: dict[str, Any], place: str) -> SiteSignals:
    values = {
        field.name: _typed(stored.get(field.name), field.type, f"{place}: a site's {field.name}")
        for field in fields(SiteSignals)
        if field.name in stored or field.default is field.default_factory is MISSING
    }
    return SiteSignals(**values)


def _typed(value: Any, kind: Any, what: str) -> Any:
    """Convert a JSON value to the annotation `kind`, or raise InputError about `what`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _typed(value, arguments[0], what)
    if origin is tuple and isinstance(value, list):
        return tuple(_typed(item, arguments[0], what) for item in value)
    if origin is Mapping and isinstance(value, dict):
        key, item = arguments
        if key is str or all(name.isdecimal() and len(name) < 10 for name in value):
            return {key(name): _typed(entry, item, what) for name, entry in value.items()}
    if kind in (int, float) and type(value) in (int, float):
        if abs(value) < 1e300 and (kind is float or value == math.floor(value)):
            return kind(value)
    elif type(value) is kind:
        return value
    shown = "missing" if value is None else f"{json.dumps(value)[:40]}, which is not valid"
    raise InputError(f"{what} is {shown}. Correct or remove that line.")
