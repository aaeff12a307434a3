"""Lays out a report's tables, for the terminal and for the page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mhc_export.diagnosis.report import Ablation, DiagnoseReport, History
from mhc_export.diagnosis.verdict import sinkhorn_errors

_MAX_RECORDS = 12


class Table(NamedTuple):
    """A table of text, which the terminal and the HTML page both show."""

    title: str
    columns: list[str]
    rows: list[list[str]]


def of(report: DiagnoseReport) -> Iterator[Table]:
    """Yield the tables that present a report."""
    yield from map(_history, report.histories)
    yield _streams(report)
    if len((mixing := _mixing(report)).columns) > 1:
        yield mixing
    if report.ablations:
        yield _ablations(report)


def _table(title: str, columns: Mapping[str, tuple[str, Sequence[object]]]) -> Table:
    """Make a table from columns, each a format and its values. One with no value is left out."""
    cells = {
        name: ["-" if value is None else format(value, spec) for value in values]
        for name, (spec, values) in columns.items()
        if any(value is not None for value in values)
    }
    return Table(title, list(cells), [list(row) for row in zip(*cells.values(), strict=True)])


def _history(history: History) -> Table:
    shown = history.snapshots
    title = f"Over training: {history.source}"
    if len(shown) > _MAX_RECORDS and history.source != "checkpoints":
        title += f" ({_MAX_RECORDS} of {len(shown)} records)"
        shown = tuple(
            shown[i * (len(shown) - 1) // (_MAX_RECORDS - 1)] for i in range(_MAX_RECORDS)
        )
    starts = [f"from site {s.first_collapsed_site}" if s.collapsed else "no" for s in shown]
    metrics = dict.fromkeys(name for snapshot in shown for name in snapshot.metrics)
    columns: dict[str, tuple[str, Sequence[object]]] = {
        "at": ("", [snapshot.label for snapshot in shown]),
        "last cosine": (".3f", [snapshot.sites[-1].cosine for snapshot in shown]),
        "collapsed": ("", starts),
    }
    for name in metrics:
        columns.setdefault(name, (".4g", [snapshot.metrics.get(name) for snapshot in shown]))
    return _table(title, columns)


def _streams(report: DiagnoseReport) -> Table:
    sites = report.sites
    averaged = {a.site: a.relative_change for a in report.ablations if a.action == "average"}
    return _table(
        f"Streams: {report.source}",
        {
            "#": ("", range(len(sites))),
            "site": ("", [site.name for site in sites]),
            "cosine": ("", [_cosine(site.cosine) if site.differ else "copies" for site in sites]),
            "Pearson": (".3f", [site.pearson for site in sites]),
            "effective": (".2f", [site.effective_streams for site in sites]),
            "peak": (".3g", [site.peak for site in sites]),
            "if averaged": (".1%", [averaged.get(index) for index in range(len(sites))]),
        },
    )


def _cosine(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _mixing(report: DiagnoseReport) -> Table:
    sites = report.sites
    rounds = max(sinkhorn_errors(sites), default=0)
    return _table(
        "Gates (entropy, as a share of its maximum) and the mixing matrix (distances)",
        {
            "#": ("", range(len(sites))),
            "pre": (".2f", [site.pre_entropy for site in sites]),
            "post": (".2f", [site.post_entropy for site in sites]),
            "identity": (".3f", [site.from_identity for site in sites]),
            "uniform": (".3f", [site.from_uniform for site in sites]),
            "doubly stochastic": (".2g", [site.from_doubly_stochastic for site in sites]),
            f"rounds: {rounds}": (".2g", [site.sinkhorn_errors.get(rounds) for site in sites]),
        },
    )


def _ablations(report: DiagnoseReport) -> Table:
    whole = [ablation for ablation in report.ablations if ablation.site is None]
    titles = [ablation.title for ablation in whole]
    if report.metric is not None:
        titles.insert(0, "nothing")
        whole.insert(0, Ablation("", None, None, None, None, None, report.metric))
    return _table(
        "Ablations at every site",
        {
            "change": ("", titles),
            "output change": (".2%", [ablation.relative_change for ablation in whole]),
            "KL": (".3g", [ablation.kl for ablation in whole]),
            "top-1 agreement": (".1%", [ablation.top1_agreement for ablation in whole]),
            "metric": (".4g", [ablation.metric for ablation in whole]),
        },
    )
