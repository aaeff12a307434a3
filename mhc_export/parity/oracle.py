"""Judges a file's outputs against the model's own eager code. PyTorch alone sets the tolerance.

The reference is that code in fp32, on the weights as the file rounds them. After a miss PyTorch
runs again in another precision, and how far its own result then moves says what rounding can do.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

import torch
from torch import Tensor

from mhc_export.failures import describe, quiet
from mhc_export.parity.distance import Distance, distance
from mhc_export.parity.reruns import UnrepeatedKeys, Widened
from mhc_export.parity.ties import Choice, Following
from mhc_export.parity.vocabulary import CutModel
from mhc_export.progress import log
from mhc_export.trace.programs import runnable
from mhc_export.trace.tracing import Traced

FP32_TOLERANCE = 1e-4
_NARROW_STEPS = 2  # the least tolerance where one side rounds, in steps of the 16-bit dtype
_NOISE_MARGIN = 4  # a file's error may be this many times that of PyTorch against itself
_MOST_STRETCH = 16  # noise widens the least tolerance at most this many times
_MOST_MEAN = 0.1  # no greater mean error passes
_LARGE_MODEL = 1 << 24  # weights
_NARROW = frozenset({torch.bfloat16, torch.float16})
_OWN = None  # as a precision: the dtypes that the model is written or converted to

Precision = torch.dtype | None


class Outcome(StrEnum):
    """How a comparison ended. Only `PASSED` means compared and equal."""

    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class OutputCheck:
    """The comparison of one output in one run."""

    name: str
    outcome: Outcome
    error: float  # the tolerance that would just pass
    tolerance: float
    problem: str | None = None
    nan_in_pytorch: bool = False  # the output is undecided, as it has no right value

    def __str__(self) -> str:
        if self.problem:
            return f"{self.name} {self.problem}"
        relation = "is within" if self.outcome is Outcome.PASSED else "would need a tolerance of"
        return f"{self.name} {relation} {self.error:.2g} (allowed: {self.tolerance:.2g})"


class NoReference(Exception):
    """The model's own code fails on these inputs."""


def outcome_of(checks: Sequence[OutputCheck]) -> Outcome:
    """Return the worst outcome among `checks`."""
    found = {check.outcome for check in checks}
    return next((o for o in (Outcome.FAILED, Outcome.UNDECIDED) if o in found), Outcome.PASSED)


def narrow_dtypes(traced: Traced) -> frozenset[torch.dtype]:
    """Return the 16-bit dtypes that the traced graph computes in."""
    values = (node.meta.get("val") for node in traced.program.graph.nodes)
    return _NARROW & {value.dtype for value in values if isinstance(value, Tensor)}


@dataclass(frozen=True)
class Oracle:
    """Computes the reference results in PyTorch, and judges a file's outputs by them."""

    traced: Traced
    rounds: bool = False  # the file runs in 16 bits, or parts of it do
    tolerance: float | None = None  # the user's, in place of one from PyTorch
    words: int | None = None  # the vocabulary, if the file was cut to its first words
    latest: list[Tensor] = field(default_factory=list, init=False)  # the last reference compared

    def judge(
        self, inputs: Sequence[Tensor], got: Sequence[Tensor], choices: Sequence[Choice] = ()
    ) -> list[OutputCheck]:
        """Check each output in `got`. Raises NoReference if PyTorch has no result to compare."""

        def against(oracle: Oracle, reference: Precision, other: Precision) -> list[OutputCheck]:
            return oracle._compare(inputs, got, choices, reference, other)

        other = _OWN if self.rounds else torch.float64
        if not self._narrow:
            return against(self, torch.float32, other)
        try:
            checks = against(self, torch.float32, other)
            if self.rounds or outcome_of(checks) is not Outcome.FAILED or not self._asks_for_dtype:
                return checks
        except NoReference:
            checks = []
        # Code that asks for its dtype, as in finfo(x.dtype).eps, has other constants in fp32, or
        # does not run in it. The file must then be near that code, and equal to its traced graph.
        near = against(self, _OWN, torch.float32)
        if self.rounds or outcome_of(near) is not Outcome.PASSED:
            return checks or near
        try:
            return against(self.graph, torch.float32, torch.float64)
        except NoReference:
            return checks or near

    def expected(
        self,
        inputs: Sequence[Tensor],
        precision: Precision = torch.float32,
        following: Following | None = None,
    ) -> list[Tensor]:
        """Run the model in `precision`. Raises NoReference if its code fails."""
        try:
            with self.computing(precision, following) as widen:
                outputs = self.traced.run(*map(widen, inputs))
        except Exception as error:  # the user's code
            log.debug("The model fails in %s.", precision or "its own dtype", exc_info=True)
            raise NoReference(describe(error)) from error
        return [torch.view_as_real(t) if t.is_complex() else t for t in outputs]

    @contextmanager
    def computing(
        self, precision: Precision, following: Following | None = None
    ) -> Iterator[Callable[[Tensor], Tensor]]:
        """Make torch compute in `precision`, and yield the function that casts inputs for it."""
        with ExitStack() as stack, quiet():
            if following and following.choices:
                stack.enter_context(following)
            if self._is_large:
                stack.enter_context(UnrepeatedKeys())
            if self.words:
                stack.enter_context(CutModel(self.words))
            if precision is torch.float64 or (precision and self._narrow):
                narrower = {*_NARROW, torch.float32} - {precision}
                yield stack.enter_context(Widened(narrower, precision, self._rounded)).widen
                return
            if self._rounded and not self._written_in:  # PyTorch's way to run fp32 code in 16 bits
                stack.enter_context(torch.autocast("cpu", next(iter(self._rounded.values()))))
            yield lambda tensor: tensor

    def _compare(
        self,
        inputs: Sequence[Tensor],
        got: Sequence[Tensor],
        choices: Sequence[Choice],
        reference: Precision,
        other: Precision,
    ) -> list[OutputCheck]:
        """Compare `got` with a run in `reference`. After a miss, measure the noise in `other`."""
        least = FP32_TOLERANCE
        if _OWN in (reference, other):
            least = _NARROW_STEPS * max(torch.finfo(dtype).eps for dtype in self._narrow)
        most = Distance(_MOST_STRETCH * least, min(_MOST_STRETCH * least, _MOST_MEAN))
        if self.tolerance is not None:
            least, most = self.tolerance, Distance(self.tolerance, self.tolerance)

        def checks(allowances: Sequence[Distance]) -> list[OutputCheck]:
            self.latest[:] = expected
            rows = zip(self.traced.output_names, got, expected, allowances, strict=True)
            return [_check(*row, most) for row in rows]

        self.latest.clear()
        following = Following(choices, least)
        expected = self.expected(inputs, reference, following)
        first = checks([Distance(least, least)] * len(got))
        if outcome_of(first) is not Outcome.FAILED or self.tolerance is not None:
            return first
        try:
            again = self.expected(inputs, other, Following(following.taken, math.inf))
        except NoReference:
            return first
        allowances = [
            Distance(*(max(least, _NOISE_MARGIN * error) for error in noise))
            for noise in map(distance, again, expected)
        ]
        del again
        if choices and (width := min(max(allowances).worst, most.mean)) > least:
            expected = self.expected(inputs, reference, Following(choices, width))
        return checks(allowances)

    @cached_property
    def _asks_for_dtype(self) -> bool:
        """Whether the model's code has constants that depend on its dtype.

        Its code and its graph then differ in fp32 even at the example's sizes. If they agree there,
        no constant can excuse a difference at another size.
        """
        # With three rows, a sampler that pads has padded on both sides.
        inputs = self.traced.sample({axis: max(n, 3) for axis, n in self.traced.sizes.items()})
        try:
            found = map(distance, self.graph.expected(inputs), self.expected(inputs))
        except NoReference:
            return True
        # Well below the tolerance, since another size may move the same difference above it.
        return max(found).worst > FP32_TOLERANCE / 10

    @cached_property
    def _is_large(self) -> bool:
        return sum(weight.numel() for weight in self.traced.module.parameters()) > _LARGE_MODEL

    @cached_property
    def _narrow(self) -> frozenset[torch.dtype]:
        return self._written_in | narrow_dtypes(self.traced)

    @cached_property
    def _written_in(self) -> frozenset[torch.dtype]:
        """The 16-bit dtypes of the model's own weights, which `--dtype` changes in the graph."""
        return _NARROW & {weight.dtype for weight in self.traced.module.parameters()}

    @cached_property
    def _rounded(self) -> dict[int, torch.dtype]:
        """The dtype that `--dtype` gave each weight in the graph, by the weight's `id`."""
        module, program = self.traced.module, self.traced.program
        stored = {**program.constants, **program.state_dict}
        named = (
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        )
        pairs = ((weight, stored[name].dtype) for name, weight in named if name in stored)
        return {id(w): dtype for w, dtype in pairs if dtype in _NARROW and dtype != w.dtype}

    @cached_property
    def graph(self) -> "Oracle":
        """The same oracle, with the traced graph in place of the model's code."""
        module = runnable(self.traced.program)
        return replace(self, traced=replace(self.traced, module=module, forward=module.forward))


def _check(
    name: str, got: Tensor, expected: Tensor, allowance: Distance, most: Distance
) -> OutputCheck:
    """Judge one output.

    `allowance` is the error that rounding may explain. An error that is within it and past `most`
    is undecided.
    """
    (error, mean), tolerance = distance(got, expected), min(allowance.worst, most.worst)
    within = error <= tolerance and mean <= min(allowance.mean, most.mean)
    outcome, problem = Outcome.FAILED, None
    if got.shape != expected.shape:
        problem = f"has the shape {list(got.shape)}, not {list(expected.shape)}"
    elif within and expected.isnan().any():
        problem = "holds NaN in PyTorch"
        return OutputCheck(name, Outcome.UNDECIDED, error, tolerance, problem, nan_in_pytorch=True)
    elif within:
        outcome = Outcome.PASSED
    elif got.isnan().any():
        problem = "holds NaN"
    elif error <= allowance.worst and mean <= allowance.mean:
        outcome = Outcome.UNDECIDED
        problem = f"is off by {error:.2g}, but rounding moves PyTorch's own result about as far"
    elif error <= tolerance:
        problem = f"is off by {mean:.2g} on average, where rounding explains {allowance.mean:.2g}"
    elif not expected.is_floating_point():
        problem = f"differs in {(got != expected).count_nonzero()} of {got.numel()} elements"
    return OutputCheck(name, outcome, error, tolerance, problem)
