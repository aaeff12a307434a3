"""The options of `mhc-export package`."""

from pathlib import Path
from typing import Annotated

import typer

from mhc_export.cli.options import ShapeOption, TensorRtIncludeOption
from mhc_export.cli.output import JsonFlag, print_report, reserved_stdout
from mhc_export.runtimes import Backend


def command(
    model: Annotated[Path, typer.Argument(help="An exported ONNX file.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The model repository's folder.")],
    backend: Annotated[
        Backend, typer.Option(help="tensorrt, or else how ONNX Runtime runs the mHC ops.")
    ] = Backend.CPU,
    name: Annotated[
        str | None, typer.Option(help="The model's name on the server.  [default: the file's]")
    ] = None,
    max_batch_size: Annotated[
        int | None,
        typer.Option(help="0 turns batching off.  [default: 8, if rows are independent]"),
    ] = None,
    queue_delay_us: Annotated[
        int, typer.Option(help="How long a request may wait for others to join its batch.")
    ] = 100,
    instances: Annotated[
        int, typer.Option(help="Copies of the model on each GPU, or on the CPU.")
    ] = 1,
    gpu: Annotated[
        list[int] | None,
        typer.Option(help="A GPU's index on the server; repeatable. Default: all, or one a stage."),
    ] = None,
    shape: ShapeOption = None,
    arch: Annotated[
        list[str] | None,
        typer.Option(help="The server's GPU, such as sm_90; repeatable.  [default: this GPU's]"),
    ] = None,
    engine: Annotated[
        Path | None,
        typer.Option(help="An engine built from MODEL, with the same --shape. Default: build one."),
    ] = None,
    tensorrt_include: TensorRtIncludeOption = None,
    served_from: Annotated[
        str | None,
        typer.Option(
            help="The repository's path on the server, such as /models.  [default: --out]"
        ),
    ] = None,
    stages: Annotated[
        int, typer.Option(help="Cut the model into this many models, each on its own GPU.")
    ] = 1,
    conversations: Annotated[
        int, typer.Option(help="Let the server keep the KV cache, for this many conversations.")
    ] = 0,
    idle_seconds: Annotated[
        int | None,
        typer.Option(help="How long a silent conversation keeps its place.  [default: 300]"),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a model repository for Triton Inference Server."""
    from mhc_export import package

    with reserved_stdout():
        report = package(
            model,
            out,
            backend=backend,
            name=name,
            max_batch_size=max_batch_size,
            queue_delay_us=queue_delay_us,
            instances=instances,
            gpus=gpu or (),
            shapes=shape or (),
            archs=arch or (),
            engine=engine,
            tensorrt_include=tensorrt_include,
            served_from=served_from,
            stages=stages,
            conversations=conversations,
            idle_seconds=idle_seconds,
        )
    print_report(report, as_json)
