"""Writes the HTML report: one file, with no script and nothing to fetch."""

import base64
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

import jinja2

from mhc_export.diagnosis import tables
from mhc_export.diagnosis.report import HEALTHY, DiagnoseReport
from mhc_export.errors import InputError, UnavailableError
from mhc_export.files import atomic_file, output_file


def report_file(asked: Path | str, model: object) -> Path:
    """Return the file for the report on `model`, and check it before the measuring starts."""
    path = output_file(asked, model, ".html")
    # In `--html a.pt b.pt`, a.pt is not an input, but was surely meant as one.
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: the report must be a file whose name ends in .html.")
    if not find_spec("matplotlib"):
        raise UnavailableError(f"{path}: the plots need matplotlib. Run: pip install matplotlib")
    return path


def write(report: DiagnoseReport, path: Path) -> None:
    """Draw the plots and write the page."""
    from mhc_export.diagnosis import plots

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = resources.files(__package__).joinpath("page.html.j2").read_text("utf-8")
    text = environment.from_string(template).render(
        report=report,
        alike=(report.sites[-1].cosine or 0) > HEALTHY[1],
        heat_maps=list(map(plots.over_training, report.histories)),
        plots=plots.by_site(report),
        tables=list(tables.of(report)),
    )
    with atomic_file(path) as file:
        file.write_text(text, "utf-8", errors="replace")
