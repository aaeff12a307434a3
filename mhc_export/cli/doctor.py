"""`mhc-export doctor`."""

from mhc_export.cli.output import JsonFlag, print_json, print_table, reserved_stdout


def command(as_json: JsonFlag = False) -> None:
    """Show what is installed, what works here, and how to get the rest."""
    from mhc_export import doctor

    with reserved_stdout():
        report = doctor()
    if as_json:
        print_json(report)
        return
    print_table(
        ["part", "state", "detail"],
        [[part.name, "ok" if part.found else "missing", part.detail] for part in report.parts],
    )
    print_table(
        ["command", "here"],
        [
            [task.command, "works" if task.works else f"needs {', '.join(task.missing)}"]
            for task in report.tasks
        ],
    )
