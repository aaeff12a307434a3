from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mhc_export.cli.model_options import ModelArgument, with_model_options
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
        typer.Option(help="Where to run it; repeatable. Default: portable and cpu."),
    ] = None,
    library: Annotated[
        Path | None,
        typer.Option(
            "--library",
            "--kernels",
            help="A kernel library, or the folder that `kernels` wrote. Default: a cached build.",
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Check each mHC site against fp64, then the whole model against PyTorch."""
    from mhc_export import verify

    with reserved_stdout():
        report = verify(model, onnx, None, options, backend or (), library)
    (print_json if json else _print)(report)
    if report.failure:
        raise MismatchError(f"{onnx}: {report.failure}")


def _print(report: "VerifyReport") -> None:
    ran = [check for check in report.backends if not check.skipped]
    if report.pytorch:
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
        print("No mHC was found, so there are no sites to check.")
    for check in report.backends:
        lines = check.whole.lines() if check.whole else [f"skipped: {check.skipped}"]
        print(f"{_TITLES[check.backend]}:", *lines, sep="\n  ")
    print(*report.notes, "Passed." if report.passed else "FAILED.", sep="\n")


def _cell(check: "SiteCheck") -> str:
    return f"{'ok' if check.passed else 'FAILED'} {check.error:.1e} ({check.share:.0%})"
