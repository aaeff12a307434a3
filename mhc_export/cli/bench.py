"""The options of `mhc-export bench`, and its table."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mhc_export.benchmark import OURS, Peer, Through
from mhc_export.cli.output import JsonFlag, print_json, print_table, reserved_stdout
from mhc_export.errors import InputError
from mhc_export.runtimes import Backend
from mhc_export.spec import DType

if TYPE_CHECKING:
    from mhc_export.benchmark.bench_report import BenchReport, Cell


def command(
    model: Annotated[
        Path | None,
        typer.Argument(help="An exported ONNX file, to time whole, with and without the kernels."),
    ] = None,
    m: Annotated[
        list[int] | None, typer.Option("-M", help="The number of streams.  [default: 4]")
    ] = None,
    h: Annotated[
        list[int] | None, typer.Option("-H", help="The width of a stream.  [default: 4096]")
    ] = None,
    dtype: Annotated[
        list[DType] | None, typer.Option(help="The streams' dtype.  [default: fp32]")
    ] = None,
    op: Annotated[
        list[str] | None,
        typer.Option(help="boundary, chain, deep, or an op such as MhcPost.  [default: boundary]"),
    ] = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option("--tokens", "-T", help="The number of tokens.  [default: 1, 16, 256]"),
    ] = None,
    peer: Annotated[
        list[Peer] | None,
        typer.Option(help="What to time beside ours.  [default: stock, eager, copy]"),
    ] = None,
    compile_too: Annotated[
        bool, typer.Option("--compile", help="Add torch.compile, which is slow to start.")
    ] = False,
    through: Annotated[
        Through, typer.Option(help="How our kernels are called; ratios divide by that time.")
    ] = Through.RUNTIME,
    axis: Annotated[
        list[str] | None, typer.Option(help="Fix an axis of the file, as in batch=4.")
    ] = None,
    stock: Annotated[
        Path | None, typer.Option(help="A stock export of the same model, to time beside the file.")
    ] = None,
    backend: Annotated[Backend, typer.Option(metavar="cpu|cuda|tensorrt")] = Backend.CPU,
    library: Annotated[
        Path | None, typer.Option(help="A kernel library.  [default: a cached build]")
    ] = None,
    threads: Annotated[int | None, typer.Option(help="[default: every usable core]")] = None,
    seconds: Annotated[float, typer.Option(help="Time for each contender in each row.")] = 0.2,
    plot: Annotated[str | None, typer.Option(help="Draw the result to this image file.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the kernels beside stock ONNX Runtime and PyTorch, in turns.

    -M, -H, --dtype, --op, -T, --peer and --axis can be repeated.
    """
    from mhc_export.benchmark.bench import bench

    if plot:
        from mhc_export.benchmark.plot import draw, plot_file

        image = plot_file(plot, model)
    with reserved_stdout():
        report = bench(
            model,
            m=m or (),
            h=h or (),
            dtype=dtype or (),
            op=op or (),
            tokens=tokens or (),
            peers=peer or (),
            torch_compile=compile_too,
            through=through,
            axes=dict(map(_axis, axis or ())),
            stock=stock,
            backend=backend,
            library=library,
            threads=threads,
            seconds=seconds,
        )
    (print_json if as_json else _print)(report)
    if plot:
        draw(report, image)


def _axis(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not (name and size.isdecimal()):
        raise InputError(f"--axis {text!r} is not of the form batch=4.")
    return name, int(size)


def _print(report: "BenchReport") -> None:
    names = list(dict.fromkeys(name for cell in report.cells for name in cell.microseconds))
    print(
        f"Backend {report.backend}, through {report.through}; "
        f"{report.threads} threads of {report.processor}."
    )
    print("Median microseconds, and as a multiple of ours.")
    print_table(
        ["workload", "size", "T", *names],
        ([c.workload, c.size, c.tokens, *(_entry(c, n) for n in names)] for c in report.cells),
    )
    for s in report.summaries:
        print(
            f"{s.workload}: {s.peer} takes {s.geometric_mean:.2f}× our time "
            f"(geometric mean; {s.least:.2f}× to {s.most:.2f}×)"
        )
    for peer, reason in report.skipped.items():
        print(f"{peer} was skipped: {reason}")


def _entry(cell: "Cell", name: str) -> str:
    if name not in cell.microseconds:
        return "skipped"
    median = cell.microseconds[name].median
    time = f"{median:,.{int(median < 100)}f}"
    return time if name == OURS else f"{time} ({cell.speedups[name]:.2f}×)"
