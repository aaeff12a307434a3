"""Shows messages and progress on standard error."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger("mhc_export")

_LONG = 60  # seconds: a step this long is announced, and a log hears of it this often


@cache
def _display() -> "Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(file=sys.stderr),  # keeps drawing while a library's output is held back
        transient=True,
        redirect_stdout=False,
    )


def announce(description: str, seconds: float) -> None:
    """Say how long a step will roughly take, if that is long."""
    if seconds >= _LONG:
        log.info("%s: roughly %s.", description, _duration(seconds))


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} h" if seconds >= 7200 else f"{max(seconds / 60, 1):.0f} min"


def _logging(description: str, total: float | None) -> Callable[[float], None]:
    """Return a reporter of progress for a file or a pipe, which logs a line a minute at most."""
    start = told = monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, told
        done, now = done + amount, monotonic()
        if total and 0 < done < total and now - told >= _LONG:
            left, told = _duration((now - start) * (total / done - 1)), now
            log.info("%s: %.0f%% done, roughly %s left.", description, 100 * done / total, left)

    return advance


@contextmanager
def step(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Show how far a long step is. Call the yielded function with each amount done."""
    if not sys.stderr.isatty():
        yield _logging(description, total)
        return
    display = _display()
    task = display.add_task(description, total=total)
    display.start()
    try:
        yield lambda amount: display.advance(task, amount)
    finally:
        display.remove_task(task)
        if not display.tasks:
            display.stop()
