"""The rows as text, and the speed targets judged from them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from testkit.cuda.project import SCHEDULES
from testkit.problems import BOUNDARY
from tools.gpu.devices import AUTO
from tools.gpu.peers import PEERS
from tools.gpu.rows import Row
from tools.gpu.timing import COMPILED, COPY, EAGER

# Microseconds by (op, H, T), then by contender.
Cells = Mapping[tuple[str, int, int], Mapping[str, float]]

# Each is a least value for: the fastest of some contenders' times, over that of `auto`.
_TARGETS: Sequence[tuple[str, float, Iterable[str], Callable[[str, int], bool]]] = (
    ("share of copy bandwidth, T ≥ 2048", 0.8, [COPY], lambda op, tokens: tokens >= 2048),
    ("speed-up over torch.compile", 2.0, [COMPILED], lambda op, tokens: op == BOUNDARY),
    ("speed-up over the fastest peer", 1.0, PEERS, lambda op, tokens: op == BOUNDARY),
    ("speed of `auto` against the best schedule", 0.9, SCHEDULES, lambda op, tokens: True),
)


def cells_of(rows: Iterable[Row]) -> Cells:
    cells: dict[tuple[str, int, int], dict[str, float]] = defaultdict(dict)
    for data in (row.data for row in rows if row.status == "timed"):
        cells[data["op"], data["h"], data["tokens"]][data["contender"]] = data["microseconds"]
    return cells


def targets(cells: Cells) -> list[dict[str, Any]]:
    """Each target with its worst cell. `met` is None if nothing was measured."""
    judged = []
    for name, least, contenders, applies in _TARGETS:
        ratios = [
            (min(others) / times[AUTO], f"{op}, H={h}, T={tokens}")
            for (op, h, tokens), times in cells.items()
            if applies(op, tokens) and AUTO in times
            if (others := [times[other] for other in contenders if other in times])
        ]
        worst, where = min(ratios, default=(None, None))
        met = None if worst is None else worst >= least
        judged.append({"target": name, "least": least, "worst": worst, "at": where, "met": met})
    return judged


def text(rows: Sequence[Row], judged: Iterable[Mapping[str, Any]]) -> str:
    cells = cells_of(rows)
    columns = [AUTO, *SCHEDULES, COPY, EAGER, COMPILED, *PEERS]
    columns = [name for name in columns if any(name in times for times in cells.values())]
    lines = [f"{'µs':14} {'H':>5} {'T':>6}" + "".join(f" {name:>9}" for name in columns)]
    for (op, h, tokens), times in cells.items():
        shown = (f"{times[c]:.1f}" if c in times else "-" for c in columns)
        aligned = (cell.rjust(max(9, len(c))) for cell, c in zip(shown, columns, strict=True))
        lines.append(f"{op:14} {h:5} {tokens:6} " + " ".join(aligned))
    lines.append("")
    for target in judged:
        word = {True: "met", False: "missed", None: "untimed"}[target["met"]]
        worst = f": {target['worst']:.2f} at {target['at']}" if target["at"] else ""
        lines.append(f"{word:8}{target['target']}, at least {target['least']}{worst}")
    lines.append("")
    checks = sorted((row for row in rows if row.status != "timed"), key=lambda row: row.name)
    lines += [f"{row.status:8}{row.name}: {row.detail}" for row in checks]
    return "\n".join(lines)
