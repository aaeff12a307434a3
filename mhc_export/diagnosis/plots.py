"""Draws a report's figures as SVG."""

import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from mhc_export.diagnosis.report import (
    COLLAPSED_ABOVE,
    FP16_MAX,
    HEALTHY,
    DiagnoseReport,
    History,
    SiteSignals,
)

_BLUE, _ORANGE, _GREEN, _RED = "#2a6fb0", "#d9822b", "#3a9461", "#b3261e"
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=[_BLUE, _ORANGE, _GREEN, "#7d5ba6", "#666666"]),
    "legend.frameon": False,
    "lines.markersize": 3,
    "svg.fonttype": "none",
    "svg.hashsalt": "mhc",
    "text.parse_math": False,  # file names are text
    "text.usetex": False,
}
_LIKENESS = LinearSegmentedColormap.from_list(
    "likeness",
    [
        (0, "#16395c"),
        (HEALTHY[0], _BLUE),
        (HEALTHY[1], "#e8eef2"),
        (COLLAPSED_ABOVE, _ORANGE),
        (COLLAPSED_ABOVE, _RED),
        (1, _RED),
    ],
    N=400,
).with_extremes(bad="#999999")


class Plot(NamedTuple):
    """A drawn figure, with the text that goes with it."""

    title: str
    caption: str
    svg: bytes


def by_site(report: DiagnoseReport) -> list[Plot]:
    """Plot the report's signals from the first site to the last."""
    with matplotlib.rc_context(_STYLE):
        return [*_streams(report), *_mixing(report.sites), *_deployment(report.sites)]


def over_training(history: History) -> Plot:
    """Draw a heat map of the mean cosine, by step and site."""
    snapshots = history.snapshots
    cosines = np.full((max(len(s.sites) for s in snapshots), len(snapshots)), np.nan)
    for column, snapshot in enumerate(snapshots):
        cosines[: len(snapshot.sites), column] = _values(snapshot.sites, "cosine")
    stepped = all(snapshot.step is not None for snapshot in snapshots)

    def label(position: float, _: object) -> str:
        index = round(position)
        if not 0 <= index < len(snapshots):
            return ""
        return str(snapshots[index].step if stepped else index + 1)

    with matplotlib.rc_context(_STYLE):
        axes = _axes("site")
        axes.set_xlabel("step" if stepped else "checkpoint, in the order of the table")
        axes.xaxis.set_major_formatter(FuncFormatter(label))
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        image = axes.imshow(
            cosines, _LIKENESS, vmin=0, vmax=1, origin="lower", aspect="auto", interpolation="none"
        )
        ticks = [0, *HEALTHY, COLLAPSED_ABOVE]
        axes.figure.colorbar(image, label="mean cosine", ticks=ticks, extend="min")
        return _plot(axes, history.source, f"Red is above {COLLAPSED_ABOVE}.")


def _streams(report: DiagnoseReport) -> Iterator[Plot]:
    sites, axes = report.sites, _axes("likeness")
    pairs = [[c for c in site.pair_cosines if c is not None] or [np.nan] for site in sites]
    lows, highs = list(map(min, pairs)), list(map(max, pairs))
    axes.axhspan(*HEALTHY, color=_GREEN, alpha=0.12, linewidth=0)
    axes.axhline(COLLAPSED_ABOVE, color=_RED, linestyle=":")
    if report.first_collapsed_site is not None:
        axes.axvspan(report.first_collapsed_site - 0.5, len(sites) - 0.5, color=_RED, alpha=0.08)
    axes.fill_between(range(len(sites)), lows, highs, alpha=0.2, label="range of the pairs")
    _lines(axes, sites, {"cosine": "cosine", "pearson": "Pearson"})
    axes.set_ylim(np.nanmin([0, *lows]) - 0.03, 1.03)
    caption = f"Green is healthy. Staying above {COLLAPSED_ABOVE} to the end is collapse."
    yield _plot(axes, "Likeness of streams", caption)

    if alone := [ablation for ablation in report.ablations if ablation.site is not None]:
        axes = _axes("output change")
        axes.set_xlim(-0.5, len(sites) - 0.5)
        for title in dict.fromkeys(ablation.title for ablation in alone):
            points = [(a.site, a.relative_change) for a in alone if a.title == title]
            axes.plot(*np.array(points, float).T, "o-", label=title)
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        yield _plot(axes, "Ablation at one site", "Near 0: one stream would do at that site.")
    if whole := [a for a in report.ablations if a.site is None and a.action != "rounds"]:
        axes = _axes("")
        changes = np.array([ablation.relative_change for ablation in whole], float)
        axes.barh(range(len(whole)), changes, tick_label=[ablation.title for ablation in whole])
        axes.invert_yaxis()
        axes.set(xlabel="output change", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(6))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        yield _plot(axes, "Ablation at every site", "What the streams are worth in all.")


def _mixing(sites: Sequence[SiteSignals]) -> Iterator[Plot]:
    axes = _axes("share of the maximum")
    if _lines(axes, sites, {"pre_entropy": "pre", "post_entropy": "post"}):
        axes.set_ylim(-0.03, 1.03)
        yield _plot(axes, "Entropy of the gates", "Near 0: one stream rules. Near 1: no selection.")
    axes = _axes("distance")
    targets = ("identity", "uniform", "doubly_stochastic")
    if _lines(axes, sites, {f"from_{name}": name.replace("_", " ") for name in targets}):
        axes.set_ylim(bottom=0)
        yield _plot(axes, "The mixing matrix", "How far it is from each kind of matrix.")


def _deployment(sites: Sequence[SiteSignals]) -> Iterator[Plot]:
    axes = _axes("magnitude")
    if _lines(axes, sites, {"peak": "peak"}):
        axes.axhline(FP16_MAX, color=_RED, linestyle=":", label="fp16's limit")
        _logarithmic(axes)
        yield _plot(axes, "Range of the streams", "The largest magnitude on these inputs.")
    if counts := sorted({rounds for site in sites for rounds in site.sinkhorn_errors}):
        axes = _axes("largest change in C")
        axes.set_xlim(-0.5, len(sites) - 0.5)
        for rounds in counts:
            errors = np.array([site.sinkhorn_errors.get(rounds) for site in sites], float)
            axes.plot(errors.clip(1e-8), "o-", label=str(rounds))
        _logarithmic(axes)
        yield _plot(axes, "Fewer Sinkhorn rounds", "Each count against the model's own.")


def _logarithmic(axes: Axes) -> None:
    axes.set_yscale("log")
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    axes.yaxis.set_major_formatter(plain)
    low, high = axes.get_ylim()
    axes.yaxis.set_minor_formatter(plain if high < 10 * low else "")


def _values(sites: Sequence[SiteSignals], field: str) -> np.ndarray:
    return np.array([getattr(site, field) for site in sites], float)


def _lines(axes: Axes, sites: Sequence[SiteSignals], labels: dict[str, str]) -> bool:
    """Draw a line for each of these fields that has values, and return whether any had."""
    axes.set_xlim(-0.5, len(sites) - 0.5)
    for (field, label), style in zip(labels.items(), ("o-", "o--", "o-."), strict=False):
        if np.isfinite(values := _values(sites, field)).any():
            axes.plot(values, style, label=label)
    return bool(axes.lines)


def _axes(quantity: str) -> Axes:
    axes = Figure(figsize=(5.4, 3), layout="constrained").subplots()
    axes.set(xlabel="site", ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    return axes


def _plot(axes: Axes, title: str, caption: str) -> Plot:
    if labels := axes.get_legend_handles_labels()[1]:
        short = max(map(len, labels)) < 4
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5 if short else 3)
    svg = io.BytesIO()
    axes.figure.figure.savefig(svg, format="svg", metadata={"Date": None})
    return Plot(title, caption, svg.getvalue())
