"""The options of `mhc-export export`."""

from typing import Annotated

import typer

from mhc_export.cli.options import (
    ArchOption,
    ModelArgument,
    with_model_options,
)
from mhc_export.cli.output import JsonFlag, print_report, reserved_stdout
from mhc_export.options import LoadOptions, Target


@with_model_options
def command(
    model: ModelArgument,
    options: LoadOptions,
    out: Annotated[
        str,
        typer.Option(
            metavar="FILE.onnx",
            help="Where to write the model. With --kv-cache, a FOLDER/ also gets the tokenizer.",
        ),
    ],
    target: Annotated[
        Target | None,
        typer.Option(help="Fit the file to this runtime, and build its library beside it."),
    ] = None,
    arch: ArchOption = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if anything that resembles mHC is not captured.")
    ] = False,
    inline: Annotated[
        bool,
        typer.Option("--inline", help="Write standard ops only, for runtimes with no functions."),
    ] = False,
    no_check: Annotated[
        bool,
        typer.Option("--no-check", help="Write the file without comparing it. It records that."),
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Export a model to ONNX with fused mHC ops, and check it against PyTorch."""
    from mhc_export import export

    with reserved_stdout():
        report = export(
            model,
            None,
            out,
            options,
            strict,
            check=not no_check,
            inline=inline,
            target=target,
            archs=arch or (),
        )
    print_report(report, json)
