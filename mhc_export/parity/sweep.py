"""Runs a file and its model at each planned size, within the memory that logits allow."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import onnx_ir as ir
import torch
from torch import Tensor

from mhc_export.checkpoint.bands import linear
from mhc_export.errors import InputError
from mhc_export.parity.comparison import Comparison, Pair, Run
from mhc_export.parity.distance import Agreement
from mhc_export.parity.oracle import Outcome
from mhc_export.parity.size_plan import Effort, plan_sizes
from mhc_export.parity.vocabulary import KEPT, vocabulary_of
from mhc_export.progress import announce, step
from mhc_export.sizes.contract import Contract, Sizes
from mhc_export.trace.tracing import Traced
from mhc_export.trace.valid_sizes.costs import CostModel
from mhc_export.trace.valid_sizes.search import Search

_WHOLE_OUTPUTS = 1 << 23  # elements; a run with more computes the logits of the first words only
_AGREEMENT_TOKENS = 1024
_TRIAL = (256, 1024, 2048)  # the rows, outputs and inputs of the product that is timed
_TIMED_WORK = 10**11  # multiply-adds; fewer than these never take long enough to mention
_SLOWDOWN = 3.5  # of a run of the file and one of PyTorch together, against a bare product


class SizeSweep:
    """Compares a file with its model at many sizes, and keeps the results."""

    def __init__(self, pair: Pair, valid: Contract, effort: Effort, model: ir.Model) -> None:
        """Plan the sizes. `model` is the file of `pair`, already read, and `run` uses it up."""
        self._pair, self._effort, self._model = pair, effort, model
        self._title = f"Checking against PyTorch ({pair.backend})"
        self._search = Search(pair.traced, valid)
        self.words = vocabulary_of(model)  # None if the file has no wide logits
        self._costs = CostModel(pair.traced, {self.words: KEPT} if self.words else {})
        self.plan = plan_sizes(pair.traced, self._search, self._costs, effort)
        self.runs: list[Run] = []
        self.agreement = Agreement()
        self.widened = False  # the 16-bit standard ops ran in fp32
        self.stand_in: str | None = None  # why onnx's reference evaluator ran the file

    def run(self) -> None:
        """Run the sizes that have few logits whole, and the others on the first words only."""
        every = self.plan.sizes
        wide = [s for s in every[1:] if self.words and self._costs.cost(s).outputs > _WHOLE_OUTPUTS]
        with step(self._title, sum(map(self.plan.work, every))) as advance:
            self._run_whole([sizes for sizes in every if sizes not in wide], advance, self._model)
            if wide and not self._run_cut(wide, advance):  # go as far as whole logits allow
                traced = self._pair.traced
                self.plan = plan_sizes(traced, self._search, CostModel(traced, {}), self._effort)
                self._run_whole(
                    [s for s in self.plan.sizes if s in wide or s not in every], advance
                )

    def _run_whole(
        self, wanted: list[Sizes], advance: Callable[[float], None], model: ir.Model | None = None
    ) -> None:
        with self._pair.opened(model) as whole:
            self.widened, self.stand_in = whole.file.widened, whole.file.stand_in
            self.runs += [self._compare(whole, sizes, advance) for sizes in wanted]

    def _run_cut(self, wanted: list[Sizes], advance: Callable[[float], None]) -> bool:
        """Run `wanted` on the first words. Return False if file or model cannot be cut to those."""
        with suppress(InputError), self._pair.opened(words=self.words) as cut:
            trial, _ = cut.at(min(self.plan.sizes, key=self._costs.cost))
            if trial.outcome is Outcome.PASSED:
                self.runs += [self._compare(cut, sizes, advance) for sizes in wanted]
                return True
        return False

    def _compare(
        self, comparison: Comparison, sizes: Sizes, advance: Callable[[float], None]
    ) -> Run:
        start = time.monotonic()
        run, got = comparison.at(sizes)
        if sizes == self.plan.sizes[0]:
            self._announce(time.monotonic() - start)
        deployed = not (run.cut or comparison.beside)  # these are the logits that a user gets
        if self._effort.scores_logits and deployed and self.agreement.tokens < _AGREEMENT_TOKENS:
            expected = comparison.oracle.latest
            self.agreement = _with_logits(self.agreement, self._pair.traced, got, expected)
        advance(self.plan.work(sizes))
        return run

    def _announce(self, first_seconds: float) -> None:
        """Say how long the check will take, given the time of its first run.

        That run is short, so it shows what every run pays for the nodes and the weights.
        """
        first, *later = map(self.plan.work, self.plan.sizes)
        more = sum(work - first for work in later)
        seconds = first_seconds * (1 + len(later))
        if more > _TIMED_WORK:
            seconds += _SLOWDOWN * more / _product_rate()
        announce(f"{self._title} at {len(self.plan.sizes)} sizes", seconds)


def _product_rate() -> float:
    """Measure the multiply-adds that PyTorch does in a second on this machine."""
    rows, outputs, inputs = _TRIAL
    x, matrix = (torch.ones(n, inputs, dtype=torch.float32, device="cpu") for n in (rows, outputs))
    linear(x, matrix)  # the first call prepares a kernel
    start = time.perf_counter()
    linear(x, matrix)
    return rows * outputs * inputs / (time.perf_counter() - start)


def _with_logits(
    known: Agreement, traced: Traced, got: Sequence[Tensor], expected: Sequence[Tensor]
) -> Agreement:
    """Add one run's logits to `known`, if it has any.

    Logits are an output of that name, or one that is as wide as an embedding is long.
    """
    lookups = traced.program.graph.find_nodes(
        op="call_function", target=torch.ops.aten.embedding.default
    )
    widths = [node.all_input_nodes[0].meta["val"].shape[0] for node in lookups[:1]]
    for name, output, reference in zip(traced.output_names, got, expected, strict=False):
        is_scores = output.is_floating_point() and output.ndim > 1 and output.numel()
        if is_scores and (name == "logits" or output.shape[-1] in widths):
            return known.including(output, reference) if reference.shape == output.shape else known
    return known
