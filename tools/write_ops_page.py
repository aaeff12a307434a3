"""Rewrites the generated tables of docs/ops.md from `mhc_export.spec`.

python -m tools.write_ops_page
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mhc_export.spec import ATTRIBUTE_TYPES, OPS, Recipe

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
MARK = "<!-- tools/write_ops_page.py writes everything below this line. -->\n"


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """The lines of a section that is one Markdown table."""
    yield f"\n## {title}\n"
    yield f"| {' | '.join(columns)} |"
    yield "|---" * len(columns) + "|"
    yield from (f"| {' | '.join(map(str, row))} |" for row in rows)


def updated(page: str) -> str:
    """The page with its tables written anew."""
    defaults = [
        (f"`{name}`", kind.__name__, f"{getattr(Recipe(), name):g}")
        for name, kind in ATTRIBUTE_TYPES.items()
    ]
    schemas = [
        (
            f"`{op.name}`",
            *(", ".join(slot.value for slot in slots) for slots in (op.inputs, op.outputs)),
            ", ".join(op.attributes),
        )
        for op in OPS.values()
        if not op.equal and not op.norm
    ]
    lines = [
        *table("Attributes", ["Name", "Type", "Default of the torch ops"], defaults),
        *table("Schemas", ["Op", "Inputs", "Outputs", "Attributes"], schemas),
    ]
    return page.partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
