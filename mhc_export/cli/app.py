"""The `mhc-export` program: finds the command, and turns failures into exit statuses."""

import errno
import inspect
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from mhc_export.errors import INTERNAL_ERROR_STATUS, InputError, MhcError, UnavailableError
from mhc_export.files import SHORTAGES, keeping_inputs
from mhc_export.progress import log

COMMANDS = (
    "export",
    "generate",
    "quantize",
    "inspect",
    "kernels",
    "engine",
    "verify",
    "bench",
    "diagnose",
    "doctor",
    "package",
)
_INTERRUPTED = 128 + signal.SIGINT
_BAD_PATHS = (errno.EACCES, errno.EROFS, errno.ELOOP, errno.ENAMETOOLONG)

_HELP = """Export mHC models to ONNX, with fused kernels for ONNX Runtime and TensorRT.

`mhc-export MODEL --out model.onnx` is short for `mhc-export export ...`.
Add --debug to any command to see tracebacks.

Exit status: 0 done, 1 numbers differ, 2 bad input, 3 a compiler, runtime or GPU is missing
or the numbers could not be compared, 4 a fault in mhc-export.
"""


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"mhc-export {version('mhc-export')}")
        raise typer.Exit


def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declare the options that need no command."""


def _app(commands: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(help=_HELP)(_overview)
    for name in commands:
        command = import_module(f"mhc_export.cli.{name}").command
        # Given no summary, the list of commands would cut each to one line.
        summary = (inspect.getdoc(command) or "").partition("\n\n")[0]
        app.command(name, short_help=summary)(command)
    return app


def _with_home(argument: str) -> str:
    """Expand the `~` of `--out=~/m.onnx`. A shell expands only that of `--out ~/m.onnx`."""
    return re.sub(r"^(--[\w-]+=)(~.*)", lambda m: m[1] + os.path.expanduser(m[2]), argument)  # noqa: PTH111


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    debug = "--debug" in arguments
    arguments = [_with_home(argument) for argument in arguments if argument != "--debug"]
    overview = not arguments or arguments[0] in ("-h", "--help", "--version")
    if not overview and arguments[0] not in COMMANDS:
        arguments.insert(0, "export")
    handler = logging.StreamHandler(sys.stderr)
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if debug else logging.INFO)
    try:
        with keeping_inputs():
            _app(COMMANDS if overview else arguments[:1])(arguments, prog_name="mhc-export")
    except SystemExit as exit_:
        if exit_.code == _INTERRUPTED:
            log.error("Interrupted. Earlier outputs are unchanged.")
        return int(exit_.code or 0)
    except MhcError as error:
        log.error("error: %s", error, exc_info=debug)
        return error.exit_status
    except Exception as error:
        status, message = _unforeseen(error, debug)
        log.error("%s", message, exc_info=debug)
        return status
    finally:
        log.removeHandler(handler)
    return 0


def _unforeseen(error: Exception, debug: bool) -> tuple[int, str]:
    """Return the exit status and the message for an exception that is not an MhcError."""
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, OSError) and error.errno in _BAD_PATHS and error.filename:
        return InputError.exit_status, f"error: {error.filename}: {error.strerror}."
    if isinstance(error, MemoryError) or getattr(error, "errno", None) in SHORTAGES:
        message = f"error: this machine ran short of memory or disk space ({cause})."
        return UnavailableError.exit_status, message
    frame = traceback.extract_tb(error.__traceback__)[-1]
    how = "this traceback" if debug else "the traceback that --debug prints"
    return INTERNAL_ERROR_STATUS, (
        f"internal error: {cause}\n  at {frame.filename}:{frame.lineno}\n"
        f"This is a fault in mhc-export. Please report it, with {how}."
    )


def main() -> None:
    """Run the installed program."""
    sys.exit(run(sys.argv[1:]))
