"""The options of `mhc-export kernels`, and its report."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mhc_export.cli.options import ArchOption, TensorRtIncludeOption
from mhc_export.cli.output import JsonFlag, print_json, print_table
from mhc_export.options import Target
from mhc_export.spec import DType

if TYPE_CHECKING:
    from mhc_export.tuning.tuner import TuningReport


def command(
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder for the project.")],
    model: Annotated[
        Path | None, typer.Argument(help="An exported ONNX file. Or give -M and -H.")
    ] = None,
    target: Annotated[Target, typer.Option(help="cpu and cuda are for ONNX Runtime.")] = Target.CPU,
    m: Annotated[int | None, typer.Option("-M", help="The number of streams.")] = None,
    h: Annotated[int | None, typer.Option("-H", help="The width of a stream.")] = None,
    dtype: Annotated[
        DType | None, typer.Option(help="The streams' dtype, with -M and -H.  [default: fp32]")
    ] = None,
    arch: ArchOption = None,
    build: Annotated[bool, typer.Option(help="Build the library as well.")] = True,
    tensorrt_include: TensorRtIncludeOption = None,
    tune: Annotated[
        bool,
        typer.Option(
            "--tune", help="Check and time more schedules on this GPU, and build the fastest in."
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Generate kernels as a stand-alone CMake project, and build them."""
    from mhc_export.commands.kernels import kernels

    report = kernels(
        model,
        out=out,
        target=target,
        m=m,
        h=h,
        dtype=dtype,
        archs=arch or (),
        build=build,
        tensorrt_include=tensorrt_include,
        tune=tune,
    )
    if as_json:
        print_json(report)
        return
    if report.tuning:
        _print_tuning(report.tuning)
    sizes = ", ".join(map(str, report.sizes))
    if report.library:
        print(f"{report.library}: {report.target} kernels for {sizes}")
    else:
        print(f"{report.project}: sources of {report.target} kernels for {sizes}; not built")
    if report.graph:
        print(f"{report.graph}: the graph for trtexec and other TensorRT tools")


def _print_tuning(report: "TuningReport") -> None:
    rows = (
        (c.op, c.size, c.most_tokens or "any", c.schedule, f"{c.speedup:.2f}×")
        for c in report.choices
    )
    columns = ("Op", "Size", "Tokens up to", "Schedule", "Over untuned")
    print_table(columns, rows, title=f"Tuned on {report.gpu}")
    for failure in report.failures:
        print(f"Failed, and not used: {failure}")
    if report.untuned:
        print(f"Not tuned, since other ops are more frequent: {', '.join(report.untuned)}")
    print(f"{report.measurements}: every check and time; delete it to tune again")
