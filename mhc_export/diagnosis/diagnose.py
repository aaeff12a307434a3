"""The command `diagnose`, which reads checkpoints and training logs and returns a report."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mhc_export.diagnosis import verdict
from mhc_export.diagnosis.report import DiagnoseReport, History, Measured, Snapshot
from mhc_export.diagnosis.settings import Ablations, Metric, Settings
from mhc_export.diagnosis.training_log import is_log, read_log
from mhc_export.errors import InputError
from mhc_export.files import keeping_inputs, user_path
from mhc_export.options import LoadOptions

if TYPE_CHECKING:
    from mhc_export.model_loader import Model

_DEFAULTS = LoadOptions()


@keeping_inputs()
def diagnose(
    models: "Model | Sequence[Model]",
    inputs: Any = None,
    options: LoadOptions = _DEFAULTS,
    *,
    batches: Iterable[Any] | None = None,
    html: Path | str | None = None,
    ablations: Ablations | str = Settings.ablations,
    metric: Metric | str | None = None,
    logits: bool | None = None,
    batch_size: int = Settings.batch_size,
    ablation_batches: int = Settings.ablation_batches,
) -> DiagnoseReport:
    """Find out whether a model's streams have collapsed into one, and what fp16 would cost.

    Args:
        models: one or more models as `export` takes them, or logs of `mhc_export.nn.Monitor`.
            The verdict is about the last model or, if there is none, the last log.
        inputs: one call of the model, which is split into batches. None finds an example.
        options: how to load the models.
        batches: any number of calls, such as a DataLoader's, in place of `inputs`.
        html: a file or folder for a report with plots.
        ablations: "none", "model", "sites" or "full", from the fewest to the most.
        metric: judges ablations too. A function of (outputs, inputs), or "FILE.py:NAME".
        logits: whether the output is logits. None decides by its name and width.
        batch_size: the rows of `inputs` to run at a time.
        ablation_batches: how many of the batches each ablation runs on.

    Returns:
        The signals of each site, with a verdict and advice. Collapse is not an error.

    Raises:
        InputError: a model or log cannot be read or run, a model has no streams, or `html`
            cannot be written.
        UnavailableError: a package that the model or the plots need is missing.
    """
    sources: list[Any] = list(models) if isinstance(models, list | tuple) else [models]
    if not sources:
        raise InputError("Give at least one model or training log.")
    if batches is not None and (inputs is not None or options.sample_inputs):
        raise InputError("Give inputs or batches, not both.")
    if options.only_mhc:
        raise InputError(
            "--only-mhc leaves out the sublayers, which make the streams what they are, so a "
            "verdict would mean nothing. Diagnose the whole model."
        )
    if html is not None:
        from mhc_export.diagnosis import page

        html = page.report_file(html, sources[-1])
    if isinstance(metric, str):
        metric = _named_metric(metric)
    settings = Settings(ablations, metric, logits, batch_size, ablation_batches)  # type: ignore[arg-type]

    logs = [read_log(user_path(source)) for source in sources if is_log(source)]
    histories = [history for history, _ in logs]
    if checkpoints := [source for source in sources if not is_log(source)]:
        if isinstance(batches, Iterator) and len(checkpoints) > 1:
            batches = list(batches)
        snapshots, measured = _measure(checkpoints, inputs, batches, options, settings)
        last, source = snapshots[-1], snapshots[-1].label
        if len(snapshots) > 1:
            histories.append(History("checkpoints", snapshots))
    elif metric:
        raise InputError("A metric needs a model to run. Give a checkpoint beside the log.")
    else:
        last = histories[-1].snapshots[-1]
        source, measured = f"{histories[-1].source}, {last.label}", Measured(last.sites, "log")

    first = last.first_collapsed_site
    report = DiagnoseReport(
        collapsed=last.collapsed,
        first_collapsed_site=first,
        first_collapsed_name=None if first is None else last.sites[first].name,
        verdict=verdict.verdict(last),
        advice=tuple(verdict.advice(last, measured.inputs, measured.ablations, histories)),
        notes=(*measured.notes, *(note for _, notes in logs for note in notes)),
        source=source,
        inputs=measured.inputs,
        fp16_headroom=verdict.fp16_headroom(last.sites),
        sites=last.sites,
        ablations=measured.ablations,
        metric=measured.metric,
        histories=tuple(histories),
    )
    if html is not None:
        page.write(report, Path(html))
    return report


def _measure(
    checkpoints: list[Any],
    inputs: Any,
    batches: Iterable[Any] | None,
    options: LoadOptions,
    settings: Settings,
) -> tuple[tuple[Snapshot, ...], Measured]:
    """Measure the checkpoints in the order of training, one at a time, and ablate the last."""
    from mhc_export.diagnosis.measure import measure
    from mhc_export.diagnosis.subject import Subject
    from mhc_export.failures import about

    names = [
        os.fspath(model) if isinstance(model, str | os.PathLike) else type(model).__name__
        for model in checkpoints
    ]
    steps = training_steps(names)
    order = sorted(range(len(names)), key=lambda index: steps[index] if steps else index)
    snapshots, origins = [], []
    for index in order:
        brief = replace(settings, ablations=Ablations.NONE, metric=None)
        with about(names[index]):
            subject = Subject(checkpoints[index], inputs, batches, options)
            measured = measure(subject, settings if index == order[-1] else brief)
        del subject
        label = names[index] if names.count(names[index]) == 1 else f"{names[index]} {index}"
        snapshots.append(Snapshot(label, steps[index] if steps else None, measured.sites))
        origins.append(measured.inputs)
    if len(set(origins)) > 1:
        measured.notes.append(f"The checkpoints ran on different inputs: {', '.join(origins)}.")
    return tuple(snapshots), measured


def training_steps(names: Sequence[str]) -> list[int] | None:
    """Return the step of each checkpoint if their names differ in one number alone, else None.

    The steps give their order, since a shell lists 1000 before 200.
    """
    pieces = [re.split(r"([0-9]{1,18})", name) for name in names]
    if len({len(parts) for parts in pieces}) > 1:
        return None
    columns = list(enumerate(zip(*pieces, strict=True)))
    varying = [(index, column) for index, column in columns if len(set(column)) > 1]
    if len(varying) != 1 or varying[0][0] % 2 == 0:
        return None
    return list(map(int, varying[0][1]))


def _named_metric(text: str) -> Metric:
    from mhc_export.checkpoint.user_code import import_code, lookup

    file, _, name = text.rpartition(":")
    if not file:
        raise InputError(f"--metric {text} names no function. Write my_metric.py:accuracy.")
    metric = lookup(import_code([Path(file)]).named[0], name)
    if not callable(metric):
        raise InputError(f"{file}: has no function {name!r} to use as the metric.")
    return metric
