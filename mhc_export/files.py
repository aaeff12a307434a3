"""Where our files live, and how outputs are written without loss.

Three rules hold for every command:

- An output never replaces an input. A command runs under `keeping_inputs` and names its outputs
  with `output_file`; whatever reads a user's file calls `note_input`. The later call refuses.
- An output is written under a hidden name and then renamed (`atomic_file`, `staging_dir`).
- Hidden files do not outlive their process (`scratch_dir`, `scratch_file`). SIGTERM and SIGHUP
  remove them at once, and after any other death the next run that uses the folder does.
"""

import errno
import fcntl
import os
import secrets
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from mhc_export.errors import InputError, MhcError, UnavailableError

_PACKAGE = Path(__file__).parent
# A wheel carries these folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent
TEMPLATES = _ROOT / "templates"
PLUGINS = _ROOT / "plugins"

# In a model's folder, files with these endings are earlier outputs. All others are the model's.
_OUTPUT_SUFFIXES = (".onnx", ".html", ".htm")
SHORTAGES = (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SCRATCH_PREFIX = ".mhc-export-"


class _Command(NamedTuple):
    inputs: set[Path]
    outputs: set[Path]
    created: set[Path]  # outputs that did not exist before, so that nothing is lost with them


_command: ContextVar[_Command | None] = ContextVar("command", default=None)
_held_locks: dict[Path, int] = {}  # with the id of the process that holds each


def failure_type(error: OSError) -> type[MhcError]:
    """Return the error to raise for a failed write. A lack of room is no fault of the input."""
    return UnavailableError if error.errno in SHORTAGES else InputError


def cache_dir() -> Path:
    """Return the folder for built libraries and fetched headers. MHC_EXPORT_CACHE overrides it."""
    import platformdirs

    return Path(os.environ.get("MHC_EXPORT_CACHE") or platformdirs.user_cache_dir("mhc-export"))


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return a path that the user typed, with `~` read as a shell would read it."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  (pathlib raises on an unknown ~name)


@contextmanager
def keeping_inputs() -> Iterator[None]:
    """Mark the span of one command, in which no output may replace an input.

    It works as a decorator too. A command that another one calls shares the inputs and outputs of
    its caller.
    """
    token = _command.set(_command.get() or _Command(set(), set(), set()))
    try:
        yield
    finally:
        _command.reset(token)


def note_input(*paths: str | os.PathLike[str] | None) -> None:
    """Record files that the command reads, or folders whose files belong to the model.

    Raises InputError if one of them is an output of the command.
    """
    if command := _command.get():
        for source in {Path(path) for path in paths if path} - command.inputs:
            for target in command.outputs - command.created:
                _refuse_clash(target, source)
            command.inputs.add(source)


def output_file(path: str | os.PathLike[str], source: object = None, suffix: str = "") -> Path:
    """Return the file that the user means by `path`, and check it before any long work is done.

    `source` is the model that the output is made from, in any form. If `path` is a folder or
    ends in a slash, the file goes into it, named after `source` and with `suffix`.
    Raises InputError if the file cannot be written, or is an input of the command.
    """
    target, name = user_path(path), "model"
    if isinstance(source, str | os.PathLike):
        origin = user_path(source)
        name = origin.stem if os.path.isfile(origin) else origin.resolve().name  # noqa: PTH113
        note_input(origin)
    if suffix and (os.fspath(path).endswith(os.sep) or os.path.isdir(target)):  # noqa: PTH112
        target /= name + suffix
    with staging_dir(target) as folder:
        (folder / target.name).touch()
        if target.exists() and not target.is_file():
            raise InputError(f"{target}: is not a regular file. Give the name of a file to write.")
    if command := _command.get():
        command.outputs.add(target)
    return target


def _refuse_clash(target: Path, source: Path) -> None:
    with suppress(OSError):  # what does not exist cannot be lost
        if target.samefile(source) and target.is_file():
            raise InputError(
                f"{target}: is an input of this command, and would be lost. "
                "Give another name for the output."
            )
        inside = source.is_dir() and target.parent.resolve().is_relative_to(source.resolve())
        if inside and target.is_file() and target.suffix.lower() not in _OUTPUT_SUFFIXES:
            raise InputError(
                f"{target}: belongs to the model in {source}, and would be lost. "
                "Give another name for the output."
            )


@contextmanager
def staging_dir(target: Path) -> Iterator[Path]:
    """Give a scratch folder beside `target`, from which results are renamed into place."""
    if command := _command.get():
        if not os.path.lexists(target):
            command.created.add(target)
        for source in () if target in command.created else command.inputs:
            _refuse_clash(target, source)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_dir(target.parent) as folder:
            yield folder
    except OSError as error:
        raise failure_type(error)(
            f"{target}: cannot be written: {error.strerror or error}. "
            "Choose a writable place with enough free space."
        ) from error


@contextmanager
def atomic_file(target: Path) -> Iterator[Path]:
    """Give a path to write, which replaces `target` only if the block succeeds."""
    with staging_dir(target) as folder:
        yield folder / target.name
        (folder / target.name).replace(target)


@contextmanager
def scratch_dir(parent: Path | None = None) -> Iterator[Path]:
    """Give an empty, hidden folder that lasts for the block, by default in the temporary folder."""
    with scratch_file(parent or Path(tempfile.gettempdir()), ".d") as folder:
        folder.mkdir(mode=0o700)
        yield folder


@contextmanager
def scratch_file(parent: Path, suffix: str) -> Iterator[Path]:
    """Give an unused, hidden name in `parent`. Whatever is put there is removed after the block.

    A lock file of the same stem is held meanwhile. The system frees it when the process dies,
    which is how a later run tells leftovers from the files of a run that is still going.
    """
    _remove_leftovers(parent)
    with ExitStack() as stack:
        stack.enter_context(_cleaning_up_on_signals())
        while True:
            lock = parent.absolute() / f"{_SCRATCH_PREFIX}{secrets.token_hex(8)}.lock"
            _held_locks[lock] = os.getpid()
            stack.callback(_held_locks.pop, lock)
            file = stack.enter_context(lock.open("xb"))
            stack.callback(_remove, lock)
            with suppress(OSError):  # a file system without locks is never swept
                fcntl.flock(file, fcntl.LOCK_EX)
            if lock.exists():  # or else another run swept it away before it was locked
                break
        yield parent / lock.with_suffix(suffix).name


def _remove_leftovers(parent: Path) -> None:
    for lock in parent.glob(f"{_SCRATCH_PREFIX}{'[0-9a-f]' * 16}.lock"):
        with suppress(OSError), lock.open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(lock)


def _remove(lock: Path) -> None:
    """Remove the files that go with a lock, and last of all the lock."""
    for path in [*(set(lock.parent.glob(f"{lock.stem}.*")) - {lock}), lock]:
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()


@contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Remove scratch files before a signal ends the process. A program's own handlers stay."""

    def clean_up_and_die(number: int, _: object) -> None:
        for lock, holder in list(_held_locks.items()):
            if holder == os.getpid():  # a forked worker inherits the table and the handler
                _remove(lock)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, clean_up_and_die))
        yield
