"""Compares an ONNX file on a backend with the PyTorch model, at many input sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from mhc_export.capture.result import Captured
from mhc_export.onnx import storage
from mhc_export.parity.comparison import Pair, Run
from mhc_export.parity.culprit import Culprit, find_culprit
from mhc_export.parity.distance import Agreement
from mhc_export.parity.oracle import Outcome
from mhc_export.parity.size_plan import EXPORT, Effort
from mhc_export.parity.sweep import SizeSweep
from mhc_export.sizes.contract import Contract

_SHOWN_RUNS = 4


@dataclass(frozen=True)
class WholeCheck:
    """The comparison of a whole file with PyTorch."""

    passed: bool  # outputs were compared, and none differed
    skipped: str | None = None  # why the check has not passed, though nothing was found to differ
    widened: bool = False  # the 16-bit standard ops ran in fp32
    stand_in: str | None = None  # why onnx's reference evaluator ran the file
    runs: tuple[Run, ...] = ()
    longest: Mapping[str, int] = field(default_factory=dict)  # by axis, of the runs that passed
    unreached: Mapping[str, int] = field(default_factory=dict)  # the next edge past the budget
    culprit: Culprit | None = None
    agreement: Agreement | None = None  # in `verify`, if an output holds logits

    def lines(self) -> list[str]:
        """Return a summary, which lists the runs that did not pass."""
        outcome = "passed" if self.passed else "FAILED"
        title = f"Whole model against PyTorch: {'not compared' if self.skipped else outcome}"
        if self.widened:
            title += " (standard ops widened to fp32, as the CPU provider lacks 16-bit ones)"
        lines = [self.skipped] if self.skipped else []
        if self.stand_in:
            lines.append(f"It ran in onnx's reference evaluator, as it {self.stand_in}")
        others = [run for run in self.runs if run.outcome is not Outcome.PASSED]
        others.sort(key=lambda run: run.outcome is not Outcome.FAILED)
        lines += map(str, others[:_SHOWN_RUNS])
        if rest := others[_SHOWN_RUNS:]:
            errors = [run.worst.error for run in rest if run.worst]
            worst = f", with errors up to {max(errors):.2g}" if errors else ""
            lines.append(f"{len(rest)} more sizes did not pass{worst}")
        if passed := [run.worst for run in self.runs if run.outcome is Outcome.PASSED]:
            closest = max(filter(None, passed), key=lambda output: output.error)
            lines.append(f"{len(passed)} of {len(self.runs)} sizes passed; {closest}")
        if self.longest:
            beyond = f" (beyond the budget: {_text(self.unreached)})" if self.unreached else ""
            lines.append(f"Longest checked: {_text(self.longest)}{beyond}")
        lines += [str(part) for part in (self.agreement, self.culprit) if part]
        return [title, *(f"  {line}" for text in lines for line in text.splitlines())]


def check_whole(
    pair: Pair,
    captured: Captured,
    valid: Contract,
    effort: Effort = EXPORT,
    model: ir.Model | None = None,
) -> WholeCheck:
    """Run the file and the model's own eager code on the same inputs, at sizes that are `valid`.

    `model` is the file if it has been read already, and is used up. Raises InputError if the file
    does not load, and UnavailableError if nothing here can run it.
    """
    sweep = SizeSweep(pair, valid, effort, model or storage.load(pair.path))
    sweep.run()
    passed = [run.sizes for run in sweep.runs if run.outcome is Outcome.PASSED]
    failed = next((run for run in sweep.runs if run.outcome is Outcome.FAILED), None)
    skipped = None if failed else _why_undecided(sweep.runs, valid)
    words = sweep.words if failed and failed.cut else None
    return WholeCheck(
        passed=not (failed or skipped),
        skipped=skipped,
        widened=sweep.widened,
        stand_in=sweep.stand_in,
        runs=tuple(sweep.runs),
        longest={axis: max(sizes[axis] for sizes in passed) for axis in valid.ranges if passed},
        unreached=sweep.plan.unreached,
        culprit=find_culprit(pair, captured, failed, words) if failed else None,
        agreement=sweep.agreement if sweep.agreement.tokens else None,
    )


def _why_undecided(runs: Sequence[Run], valid: Contract) -> str | None:
    """Say why runs of which none failed do not make a pass. Return None if they do.

    A size at which PyTorch gives no numbers has no right result. Any other must be decided.
    """
    undecided = (o for run in runs for o in run.outputs if o.outcome is Outcome.UNDECIDED)
    if not all(output.nan_in_pytorch for output in undecided):
        return "The model is too sensitive to rounding for a comparison."
    if not (passed := [run.sizes for run in runs if run.outcome is Outcome.PASSED]):
        return "No size gave a result to compare."
    dynamic = (axis for axis, (lower, upper) in valid.ranges.items() if lower != upper)
    if alone := {a: passed[0][a] for a in dynamic if len({sizes[a] for sizes in passed}) == 1}:
        return (
            f"A dynamic axis must be compared at two sizes, but only {_text(alone)} could be. "
            "If the model takes no other size, give that number in --input."
        )
    return None


def _text(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{axis}={size}" for axis, size in sizes.items())
