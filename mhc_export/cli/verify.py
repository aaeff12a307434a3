"""The options of `mhc-export verify`, and its table."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mhc_export.cli.options import ModelArgument, with_model_options
from mhc_export.cli.output import JsonFlag, print_json, print_table, reserved_stdout
from mhc_export.errors import MismatchError
from mhc_export.options import LoadOptions
from mhc_export.runtimes import Backend

if TYPE_CHECKING:
    from mhc_export.commands.verify import VerifyReport
    from mhc_export.parity.site_checks import SiteCheck

_TITLES = {
    Backend.PORTABLE: "ONNX Runtime, portable",
    Backend.CPU: "ONNX Runtime, CPU kernels",
    Backend.CUDA: "ONNX Runtime, CUDA kernels",
    Backend.TENSORRT: "TensorRT",
}


@with_model_options
def command(
    model: ModelArgument,
    onnx: Annotated[Path, typer.Argument(help="The file that was exported from MODEL.")],
    options: LoadOptions,
    backend: Annotated[
        list[Backend] | None,
        typer.Option(help="Where to run it; repeatable. Default: its target, or portable and cpu."),
    ] = None,
    library: Annotated[
        Path | None,
        typer.Option(
            "--library",
            "--kernels",
            help="A kernel library, or the folder that `kernels` wrote. "
            "Default: the one beside a file with a target, or else a cached build.",
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="The error to allow, for a file that was quantised or converted afterwards. "
            "Default: what rounding explains.",
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Check each mHC site against fp64, then the weights and the whole model against PyTorch."""
    from mhc_export import verify

    with reserved_stdout():
        report = verify(model, onnx, None, options, backend or (), library, tolerance)
    (print_json if json else _print)(report)
    if report.failure:
        raise MismatchError(f"{onnx}: {report.failure}")


def _print(report: "VerifyReport") -> None:
    ran = [check for check in report.backends if not check.skipped]
    if report.pytorch and ran:
        print("Each site alone against fp64: the worst error, and the share of its bound.")
        print(f"Inputs: hard cases, and activations from the {report.example_origin} example.")
        columns = [report.pytorch, *(check.sites for check in ran)]
        print_table(
            ["node", "module", "op", "PyTorch", *(_TITLES[check.backend] for check in ran)],
            [
                [row[0].node, row[0].module, row[0].op, *map(_cell, row)]
                for row in zip(*columns, strict=True)
            ],
        )
    else:
        print("The file has no mHC nodes, so there are no sites to check.")
    print(*report.weights.lines(), sep="\n")
    for check in report.backends:
        lines = check.whole.lines() if check.whole else [f"skipped: {check.skipped}"]
        print(f"{_TITLES[check.backend]}:", *lines, sep="\n  ")
    print(*report.notes, _verdict(report), sep="\n")


def _verdict(report: "VerifyReport") -> str:
    """Return the report's last line. A pass names whatever was not checked."""
    if not report.passed:
        return "FAILED."
    limit = "" if report.tolerance is None else f" at a tolerance of {report.tolerance:g}"
    skipped = [f" Not checked: {_TITLES[c.backend]}." for c in report.backends if c.skipped]
    if report.weights.absent:
        skipped.append(f" Not compared: {len(report.weights.absent)} of the model's weights.")
    return f"Passed{limit}.{''.join(skipped)}"


def _cell(check: "SiteCheck") -> str:
    return f"{'ok' if check.passed else 'FAILED'} {check.error:.1e} ({check.share:.0%})"
