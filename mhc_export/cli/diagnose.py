"""The options of `mhc-export diagnose`, and its tables."""

from typing import Annotated

import typer

from mhc_export.cli.options import with_model_options
from mhc_export.cli.output import JsonFlag, print_json, print_table, reserved_stdout
from mhc_export.diagnosis.settings import Ablations, Settings
from mhc_export.options import LoadOptions


@with_model_options
def command(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL [MORE CHECKPOINTS ...]",
            help="Models as `export` takes them, or logs of mhc_export.nn.Monitor.",
        ),
    ],
    options: LoadOptions,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a report with plots.")
    ] = None,
    ablations: Annotated[
        Ablations,
        typer.Option(
            help="model: at all sites together. sites: also average the streams at each site "
            "alone. full: also keep each stream at each site alone."
        ),
    ] = Settings.ablations,
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:NAME", help="Judge ablations by NAME(outputs, inputs) -> float too."
        ),
    ] = None,
    logits: Annotated[
        bool | None,
        typer.Option(
            "--logits/--no-logits",
            help="Whether the output is logits. Default: by its name and width.",
        ),
    ] = None,
    batch_size: Annotated[
        int, typer.Option(min=1, help="Rows of the sample inputs to run at a time.")
    ] = Settings.batch_size,
    ablation_batches: Annotated[
        int, typer.Option(min=1, help="How many of the batches each ablation runs on.")
    ] = Settings.ablation_batches,
    json: JsonFlag = False,
) -> None:
    """Find stream collapse, and what fp16 or fewer Sinkhorn rounds would cost."""
    from mhc_export import diagnose
    from mhc_export.diagnosis import tables

    with reserved_stdout():
        report = diagnose(
            models,
            None,
            options,
            html=html,
            ablations=ablations,
            metric=metric,
            logits=logits,
            batch_size=batch_size,
            ablation_batches=ablation_batches,
        )
    if json:
        return print_json(report)
    for table in tables.of(report):
        print(table.title)
        print_table(table.columns, table.rows)
    print(*report.notes, report.verdict, *(f"- {line}" for line in report.advice), sep="\n")
