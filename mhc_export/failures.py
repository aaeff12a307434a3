"""Describes exceptions from users' code and from torch, briefly enough for a message."""

import contextlib
import io
import logging
import os
import sysconfig
import traceback
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import sympy
import torch

from mhc_export.errors import InputError
from mhc_export.progress import log
from mhc_export.torch_internals.symbolic import GuardOnDataDependentSymNode

_MAX_LENGTH = 300
_NOT_MODEL_CODE = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(sympy.__file__).parent}{os.sep}",  # torch works out sizes with it
    f"{Path(__file__).parent}{os.sep}",
    "<frozen ",
    "<eval_with_key>",  # the code that torch.fx writes for a graph
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@contextlib.contextmanager
def about(source: Path | str) -> Iterator[None]:
    """Start the message of any bad input with the file that it came from."""
    try:
        yield
    except InputError as error:
        subject = str(error).partition(": ")[0]
        if not (subject.startswith(str(source)) or os.path.lexists(subject)):
            error.args = (f"{source}: {error}",)
        raise


def is_model_code(filename: str) -> bool:
    """Return whether code with this file name is the model's, and not Python's, torch's or ours.

    Code with no file, as in a notebook or under `python -c`, is the model's too.
    """
    standard = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return not standard and not filename.startswith(_NOT_MODEL_CODE)


def model_line(frames: Iterable[traceback.FrameSummary]) -> str | None:
    """Return the innermost of these frames that is the model's, as `file:line: source`."""
    own = [frame for frame in frames if is_model_code(frame.filename)]
    # Generated code, such as a dataclass's `__init__`, has no source to show.
    shown = [frame for frame in own if frame.line] or own
    return f"{shown[-1].filename}:{shown[-1].lineno}: {shown[-1].line}" if shown else None


def listed(names: list[str], most: int = 4) -> str:
    """Return the first few names for a message, with a count of the rest."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(name if name.isprintable() else repr(name) for name in names[:most]) + rest


def first_line(error: BaseException) -> str:
    """Return the start of an exception's message, fit to stand inside a sentence of ours."""
    text = str(error).strip().partition("\n")[0][:_MAX_LENGTH]
    return "".join(c if c.isprintable() else "?" for c in text).rstrip(".") or type(error).__name__


def describe(error: BaseException) -> str:
    """Return an exception's cause, and the line of the model's code at which it arose."""
    if isinstance(error, GuardOnDataDependentSymNode):
        cause = (
            "Python code depends on a tensor's values, which a graph cannot record. "
            "Use torch.where or torch.cond there."
        )
    else:
        cause = f"{type(error).__name__}: {first_line(error)}."
    line = model_line(traceback.extract_tb(error.__traceback__))
    return f"{cause}\n  at {line}" if line else cause


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hide warnings, logs and stderr but for --debug, as torch prints whole graphs on failure."""
    if log.isEnabledFor(logging.DEBUG):
        yield
        return
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
