"""The options of `mhc-export quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from mhc_export.cli.output import JsonFlag, print_report


def command(
    source: Annotated[Path, typer.Argument(help="An exported file, or the folder of a decoder.")],
    out: Annotated[
        str, typer.Option(metavar="FILE.onnx", help="Where to write the copy, or a FOLDER/ for it.")
    ],
    json: JsonFlag = False,
) -> None:
    """Write a copy of an exported file with 4-bit weights. Its mHC nodes stay as they are."""
    from mhc_export import quantize

    report = quantize(source, out)
    print_report(report, json)
