"""`mhc-export engine`."""

from pathlib import Path
from typing import Annotated

import typer

from mhc_export.cli.output import JsonFlag, print_json, reserved_stdout

ShapeOption = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="AXIS=MIN:OPT:MAX",
        help="The sizes that an axis may take, as in seq=1:256:4096, seq=1:4096 or batch=8; "
        "repeatable. Defaults are printed.",
    ),
]


def command(
    model: Annotated[Path, typer.Argument(help="An exported ONNX file.")],
    out: Annotated[
        str, typer.Option("--out", "-o", metavar="FILE.engine", help="Where to write the engine.")
    ],
    shape: ShapeOption = None,
    arch: Annotated[
        list[str] | None,
        typer.Option(help="A GPU architecture such as sm_89; repeatable.  [default: this GPU's]"),
    ] = None,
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
    tensorrt_include: Annotated[
        Path | None, typer.Option(help="The folder that holds NvInfer.h.")
    ] = None,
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
    if as_json:
        print_json(report)
    else:
        print("\n".join(report.lines()))
