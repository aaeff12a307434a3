"""The options of `mhc-export inspect`, and its table."""

from typing import TYPE_CHECKING, Annotated

import typer

from mhc_export.cli.options import ModelArgument, with_model_options
from mhc_export.cli.output import JsonFlag, print_json, print_table, reserved_stdout
from mhc_export.errors import InputError
from mhc_export.options import LoadOptions

if TYPE_CHECKING:
    from mhc_export.commands.inspect import InspectReport


@with_model_options
def command(
    model: ModelArgument,
    options: LoadOptions,
    strict: Annotated[bool, typer.Option("--strict", help="Make a near miss an error.")] = False,
    json: JsonFlag = False,
) -> None:
    """List the mHC sites that are captured, and why a look-alike is not."""
    from mhc_export import inspect

    with reserved_stdout():
        report = inspect(model, None, options)
    (print_json if json else _print)(report)
    if strict and report.near_misses:
        raise InputError(f"{model}: --strict: it has {len(report.near_misses)} near misses.")


def _print(report: "InspectReport") -> None:
    from mhc_export.capture.result import near_miss_lines

    recipes: dict[str, int] = {}
    rows = []
    for site in report.sites:
        text = " ".join(f"{name}={value:g}" for name, value in site.recipe.items())
        text = "; ".join(filter(None, [site.program, text]))
        recipe = recipes.setdefault(text, len(recipes) + 1) if text else ""
        size = f"M={site.m} H={site.h} {site.dtype}"
        rows.append([site.node, site.module, site.op, size, " + ".join(site.stages), recipe])
    if rows:
        print_table(["node", "module", "op", "size", "fused", "recipe"], rows)
    else:
        print("No mHC was found.")
    for line in (
        *(f"Recipe {n}: {text}" for text, n in recipes.items()),
        *near_miss_lines(report.near_misses),
    ):
        print(line)
