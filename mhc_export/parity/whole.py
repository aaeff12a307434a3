"""Compares an ONNX file on a backend with the PyTorch model, at many input sizes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import onnx_ir as ir
import torch
from torch import Tensor

from mhc_export.capture.result import Captured
from mhc_export.errors import InputError
from mhc_export.onnx import storage
from mhc_export.parity.comparison import Comparison, Pair, Run
from mhc_export.parity.culprit import Culprit, find_culprit
from mhc_export.parity.distance import Agreement
from mhc_export.parity.oracle import NAN_IN_PYTORCH, Outcome
from mhc_export.parity.size_plan import EXPORT, Effort, plan_sizes
from mhc_export.parity.vocabulary import KEPT, vocabulary_of
from mhc_export.progress import announce, step
from mhc_export.sizes.contract import Contract, Sizes
from mhc_export.trace.tracing import Traced
from mhc_export.trace.valid_sizes.costs import CostModel
from mhc_export.trace.valid_sizes.search import Search

_WHOLE_OUTPUTS = 1 << 23  # elements; a run with more computes the logits of the first words only
_AGREEMENT_TOKENS = 1024
_PASSES, _RATE_PER_THREAD = (
    2,
    4e10,
)  # for the estimate: the file and PyTorch; multiply-adds a second
_SHOWN_RUNS = 4


@dataclass(frozen=True)
class WholeCheck:
    """The comparison of a whole file with PyTorch."""

    passed: bool  # outputs were compared, and none differed
    skipped: str | None = None  # why, with nothing found to differ, it has not passed
    widened: bool = False  # the 16-bit standard ops ran in fp32
    stand_in: str | None = None  # why onnx's reference evaluator ran the file
    runs: tuple[Run, ...] = ()
    longest: Mapping[str, int] = field(default_factory=dict)  # by axis, of the runs that passed
    unreached: Mapping[str, int] = field(default_factory=dict)  # the next edge past the budget
    culprit: Culprit | None = None
    agreement: Agreement | None = None  # in `verify`, if an output holds logits

    def lines(self) -> list[str]:
        """A summary, with the runs that did not pass."""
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
    traced, model = pair.traced, model or storage.load(pair.path)
    search, words = Search(traced, valid), vocabulary_of(model)
    graph = CostModel(traced, {words: KEPT} if words else {})
    probes = plan_sizes(traced, search, graph, effort)
    every = [*probes.basic, *probes.further]
    wide = [sizes for sizes in every[1:] if words and graph.cost(sizes).outputs > _WHOLE_OUTPUTS]
    runs, agreement = list[Run](), Agreement()

    title, planned = f"Checking against PyTorch ({pair.backend})", sum(map(probes.work, every))
    announce(f"{title} at {len(every)} sizes", _PASSES * planned / _rate())

    with step(title, planned) as advance:

        def compared(comparison: Comparison, wanted: Iterable[Sizes]) -> Iterator[Run]:
            nonlocal agreement
            for sizes in wanted:
                run, got = comparison.at(sizes)
                deployed = not (run.cut or comparison.beside)  # the logits that a user gets
                if effort is not EXPORT and deployed and agreement.tokens < _AGREEMENT_TOKENS:
                    agreement = _with_logits(agreement, traced, got, comparison.oracle.latest)
                del got
                advance(probes.work(sizes))
                yield run

        with pair.opened(model) as whole:
            widened, stand_in = whole.file.widened, whole.file.stand_in
            runs += compared(whole, (sizes for sizes in every if sizes not in wide))
        del whole
        if wide:
            with suppress(InputError), pair.opened(words=words) as cut:
                # A short trial shows whether the file and the model can be cut to the first words.
                if cut.at(min(every, key=graph.cost))[0].outcome is Outcome.PASSED:
                    runs, wide = [*runs, *compared(cut, wide)], []
        if wide:  # go as far as whole logits allow
            probes = plan_sizes(traced, search, CostModel(traced, {}), effort)
            rest = [s for s in (*probes.basic, *probes.further) if s in wide or s not in every]
            with pair.opened() as whole:
                runs += compared(whole, rest)

    passed = [run.sizes for run in runs if run.outcome is Outcome.PASSED]
    failed = next((run for run in runs if run.outcome is Outcome.FAILED), None)
    skipped = None if failed else _why_undecided(runs, valid)
    culprit = (
        find_culprit(pair, captured, failed, words if failed.cut else None) if failed else None
    )
    return WholeCheck(
        passed=not (failed or skipped),
        skipped=skipped,
        widened=widened,
        stand_in=stand_in,
        runs=tuple(runs),
        longest={axis: max(sizes[axis] for sizes in passed) for axis in valid.ranges if passed},
        unreached=probes.unreached,
        culprit=culprit,
        agreement=agreement if agreement.tokens else None,
    )


def _rate() -> float:
    """The multiply-adds in a second that a check on this machine may expect."""
    return _RATE_PER_THREAD * torch.get_num_threads()


def _why_undecided(runs: Sequence[Run], valid: Contract) -> str | None:
    """A size at which PyTorch gives no numbers has no right result. Any other must be decided."""
    undecided = (o for run in runs for o in run.outputs if o.outcome is Outcome.UNDECIDED)
    if any(output.problem != NAN_IN_PYTORCH for output in undecided):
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


def _with_logits(
    known: Agreement, traced: Traced, got: Sequence[Tensor], expected: Sequence[Tensor]
) -> Agreement:
    """Logits are an output of that name, or one that is as wide as an embedding is long."""
    lookups = traced.program.graph.find_nodes(
        op="call_function", target=torch.ops.aten.embedding.default
    )
    widths = [node.all_input_nodes[0].meta["val"].shape[0] for node in lookups[:1]]
    for name, output, reference in zip(traced.output_names, got, expected, strict=False):
        is_scores = output.is_floating_point() and output.ndim > 1 and output.numel()
        if is_scores and (name == "logits" or output.shape[-1] in widths):
            return known.including(output, reference) if reference.shape == output.shape else known
    return known


def _text(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{axis}={size}" for axis, size in sizes.items())
