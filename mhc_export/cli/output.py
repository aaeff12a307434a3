"""How commands print their reports."""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


@contextmanager
def reserved_stdout() -> Iterator[None]:
    """Keep standard output for the report: what users' code or a library prints goes to stderr."""
    with redirect_stdout(sys.stderr):
        yield


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no NaN or infinity
    return value


def print_json(report: Any) -> None:
    """Print a report made of dataclasses, mappings, sequences and plain values."""
    print(json.dumps(_plain(report), indent=2, default=str))


def print_report(report: Any, as_json: bool) -> None:
    """Print a report as JSON, or as the text that its method `lines` gives."""
    if as_json:
        print_json(report)
    else:
        print("\n".join(report.lines()))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Print cells as plain text, at their full width when the output is not a terminal."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(title=title or None, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    width = None if sys.stdout.isatty() else 10_000
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as drawn:
        console.print(table)
    print(*(line.rstrip() for line in drawn.get().splitlines()), sep="\n")
