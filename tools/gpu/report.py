"""A run's results as text, and the speed targets judged from them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mhc_export.codegen.cuda_candidates import AUTO
from mhc_export.tuning.workers import TaskResult

# Contenders beside our schedules. ONE_ROUND is the winner with one Sinkhorn round, which shows the
# most that moving Sinkhorn out of the op could gain.
COPY, PEER, COMPILED, ONE_ROUND = "copy", "sglang", "torch.compile", "1 round"
_MOST_LINES = 25  # of each kind of outcome; the JSON report has them all


@dataclass
class Row:
    """The times of one op at one number of tokens, in microseconds by contender."""

    op: str
    tokens: int
    is_target: bool
    winner: str  # what `--tune` would choose, given constant weights
    back_to_back: dict[str, float] = field(default_factory=dict)
    behind_gemm: dict[str, float] = field(default_factory=dict)


# Each is a least value, for the rows that it applies to, of a contender's time over the winner's.
_TARGETS: Sequence[tuple[str, float, str, str, Callable[[int], bool]]] = (
    ("share of copy bandwidth, T ≥ 8192", 0.9, COPY, "back_to_back", lambda t: t >= 8192),
    ("share of copy bandwidth, T = 2048", 0.8, COPY, "back_to_back", lambda t: t == 2048),
    ("speed-up over SGLang", 1.25, PEER, "back_to_back", lambda t: True),
    ("speed-up over SGLang, T ≤ 4", 2.0, PEER, "back_to_back", lambda t: t <= 4),
    ("speed-up over SGLang behind a GEMM", 1.25, PEER, "behind_gemm", lambda t: True),
    ("speed-up over SGLang behind a GEMM, T ≤ 4", 2.0, PEER, "behind_gemm", lambda t: t <= 4),
)


def targets(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Each target with its worst row. `met` is None unless it is missed or all rows were timed."""
    judged = []
    for name, least, contender, mode, applies in _TARGETS:
        wanted = [
            (row, getattr(row, mode)) for row in rows if row.is_target and applies(row.tokens)
        ]
        ratios = [
            (times[contender] / times[row.winner], f"{row.op}, T={row.tokens}")
            for row, times in wanted
            if contender in times and row.winner in times
        ]
        worst, where = min(ratios, default=(None, None))
        untimed = len(wanted) - len(ratios)
        met = None if worst is None or (untimed and worst >= least) else worst >= least
        found = {"worst": worst, "at": where, "untimed": untimed, "met": met}
        judged.append({"target": name, "least": least, **found})
    return judged


def text(
    rows: Sequence[Row], outcomes: Mapping[str, TaskResult], judged: Sequence[Mapping[str, Any]]
) -> str:
    """The table, and last what matters most: the failures and the targets."""
    lines = _table([row for row in rows if row.back_to_back])
    skips = Counter(o.detail for o in outcomes.values() if o.status == "skipped")
    lines += ["", *(f"skipped {n}: {why[:200]}" for why, n in skips.most_common(_MOST_LINES))]
    failed = [f"failed  {name}: {o.detail[:200]}" for name, o in outcomes.items() if o.failed]
    passed = sum(outcome.status == "passed" for outcome in outcomes.values())
    lines += [*failed[:_MOST_LINES], f"{passed} checks passed, and {len(failed)} failed", ""]
    for target in judged:
        word = {True: "met", False: "missed", None: "open"}[target["met"]]
        worst = f": {target['worst']:.2f} at {target['at']}" if target["at"] else ""
        untimed = f"; {target['untimed']} untimed" if target["untimed"] else ""
        lines.append(f"{word:8}{target['target']}, at least {target['least']}{worst}{untimed}")
    return "\n".join(lines)


def _table(rows: Sequence[Row]) -> list[str]:
    lines = ["µs back to back | behind a GEMM"]
    others = (COPY, PEER, COMPILED, ONE_ROUND)
    others = tuple(name for name in others if any(name in row.back_to_back for row in rows))
    # Those that the targets are about come last, where a log's tail keeps them.
    for op in dict.fromkeys(row.op for row in sorted(rows, key=lambda row: row.is_target)):
        heads = ("T", AUTO, "tuned", *others, "|", AUTO, "tuned", PEER)
        lines += [op, " ".join(f"{head[-7:]:>7}" for head in heads)]
        for row in (row for row in rows if row.op == op):
            cells = [row.back_to_back.get(name) for name in (AUTO, row.winner, *others)]
            after = [row.behind_gemm.get(name) for name in (AUTO, row.winner, PEER)]
            shown = [str(row.tokens), *map(_shown, cells), "|", *map(_shown, after)]
            lines.append(" ".join(f"{cell:>7}" for cell in shown) + f"  {row.winner}")
    return lines


def _shown(microseconds: float | None) -> str:
    return "-" if microseconds is None else f"{microseconds:.1f}"
