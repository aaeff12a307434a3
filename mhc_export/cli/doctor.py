"""Prints the report of `mhc-export doctor`."""

from collections.abc import Sequence, Set

from mhc_export.cli.output import JsonFlag, print_json, print_table, reserved_stdout


def command(as_json: JsonFlag = False) -> None:
    """Show what is installed, what works here, and how to get the rest."""
    from mhc_export import doctor

    with reserved_stdout():
        report = doctor()
    if as_json:
        print_json(report)
        return
    later = {part.name for part in report.parts if part.on_demand}
    print_table(
        ["part", "state", "detail"],
        [
            [p.name, "ok" if p.found else "not downloaded" if p.on_demand else "missing", p.detail]
            for p in report.parts
        ],
    )
    print_table(
        ["command", "here"], [[task.command, _state(task.missing, later)] for task in report.tasks]
    )


def _state(missing: Sequence[str], downloadable: Set[str]) -> str:
    if not missing:
        return "works"
    return f"{'must download' if set(missing) <= downloadable else 'needs'} {', '.join(missing)}"
