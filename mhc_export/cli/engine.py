"""The options of `mhc-export engine`."""

from pathlib import Path
from typing import Annotated

import typer

from mhc_export.cli.options import ArchOption, ShapeOption, TensorRtIncludeOption
from mhc_export.cli.output import JsonFlag, print_report, reserved_stdout


def command(
    model: Annotated[Path, typer.Argument(help="An exported ONNX file.")],
    out: Annotated[
        str, typer.Option("--out", "-o", metavar="FILE.engine", help="Where to write the engine.")
    ],
    shape: ShapeOption = None,
    arch: ArchOption = None,
    portable: Annotated[
        bool, typer.Option("--portable", help="Build from standard ops alone, with no plugin.")
    ] = False,
    library: Annotated[
        Path | None,
        typer.Option(
            "--library",
            "--kernels",
            help="A plugin library, or the folder that `kernels` wrote. Default: a cached build.",
        ),
    ] = None,
    tensorrt_include: TensorRtIncludeOption = None,
    tf32: Annotated[
        bool, typer.Option("--tf32", help="Let fp32 matrix products round their inputs to TF32.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Build a TensorRT engine, with a plugin layer for each mHC op."""
    from mhc_export import engine

    with reserved_stdout():
        report = engine(
            model,
            out,
            shapes=shape or (),
            archs=arch or (),
            portable=portable,
            library=library,
            tensorrt_include=tensorrt_include,
            tf32=tf32,
        )
    print_report(report, as_json)
