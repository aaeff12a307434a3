"""Draws each peer's time over ours, against the number of tokens."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from mhc_export.benchmark.bench_report import BenchReport
from mhc_export.errors import InputError
from mhc_export.files import atomic_file, output_file


def plot_file(asked: str, model: Path | None) -> Path:
    """Return the path for `--plot`, and refuse a bad one before anything is timed."""
    path = output_file(asked, model, ".png")
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"{path}: is not the name of an image. End it in .png, .svg or .pdf.")
    return path


def draw(report: BenchReport, path: Path) -> None:
    """Draw a panel for each workload, a colour for each peer, and a line for each size."""
    workloads = list(dict.fromkeys(cell.workload for cell in report.cells))
    peers = list(dict.fromkeys(peer for cell in report.cells for peer in cell.speedups))
    figure = Figure(figsize=(1.5 + 4 * len(workloads), 3.6), layout="constrained")
    panels = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    lines = {}
    for workload, panel in zip(workloads, panels, strict=True):
        cells = [cell for cell in report.cells if cell.workload == workload]
        for index, peer in enumerate(peers):
            for size in dict.fromkeys(cell.size for cell in cells):
                timed = (cell for cell in cells if cell.size == size and peer in cell.speedups)
                if points := sorted((cell.tokens, cell.speedups[peer]) for cell in timed):
                    tokens, ratios = zip(*points, strict=True)
                    (lines[peer],) = panel.loglog(tokens, ratios, f"C{index}.-", alpha=0.7)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xticks(sorted({cell.tokens for cell in cells}))
        panel.set_yscale("log", base=2)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axis.set_minor_locator(NullLocator())
        panel.set_title(workload, parse_math=False)
        panel.set_xlabel("tokens")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("time, as a multiple of ours")
    figure.legend(lines.values(), lines.keys(), loc="outside right upper", frameon=False)
    with atomic_file(path) as draft:
        figure.savefig(draft, dpi=110)
