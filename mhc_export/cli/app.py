"""The `mhc-export` program: finds the command, and turns failures into exit statuses."""

import logging
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from mhc_export.errors import InputError, MhcError
from mhc_export.progress import log

COMMANDS = (
    "export",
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

_HELP = """Export mHC models to ONNX, with fused kernels for ONNX Runtime and TensorRT.

`mhc-export MODEL --out model.onnx` is short for `mhc-export export ...`.
Add --debug to any command to see tracebacks.

Exit status: 0 done, 1 numbers differ, 2 bad input, 3 a compiler, runtime or GPU is missing.
"""


def _app(commands: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(help=_HELP)(lambda: None)
    for name in commands:
        app.command(name)(import_module(f"mhc_export.cli.{name}").command)
    return app


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    debug = "--debug" in arguments
    arguments = [argument for argument in arguments if argument != "--debug"]
    overview = not arguments or arguments[0] in ("-h", "--help")
    if not overview and arguments[0] not in COMMANDS:
        arguments.insert(0, "export")
    handler = logging.StreamHandler(sys.stderr)
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if debug else logging.INFO)
    try:
        _app(COMMANDS if overview else arguments[:1])(arguments, prog_name="mhc-export")
    except SystemExit as exit_:
        if exit_.code == _INTERRUPTED:
            log.error("Interrupted. Earlier outputs are unchanged.")
        return int(exit_.code or 0)
    except MhcError as error:
        log.error("error: %s", error, exc_info=debug)
        return error.exit_status
    except Exception as error:
        # Status 1 would claim that numbers differ.
        hint = "" if debug else "\nRun again with --debug for the traceback."
        log.error("error: %s: %s%s", type(error).__name__, error, hint, exc_info=debug)
        return InputError.exit_status
    finally:
        log.removeHandler(handler)
    return 0


def main() -> None:
    sys.exit(run(sys.argv[1:]))
