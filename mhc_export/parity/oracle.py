"""Judges a whole model's outputs against its eager PyTorch code.

An element's error is |got − expected| / (|expected| + the output's typical size). Outputs beyond
the dtype's tolerance fail, unless PyTorch itself shows that rounding accounts for them: by how
far it moves in another precision, or by which rows change when near ties go the other way.
"""

import math
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from mhc_export.failures import quiet
from mhc_export.parity.reruns import TieBreak, Widened, at_least_fp32, typical_size
from mhc_export.progress import log
from mhc_export.trace.programs import runnable
from mhc_export.trace.tracing import Traced

FP32_TOLERANCE = 1e-4
_NARROW_STEPS = 2  # the tolerance of a 16-bit model, in rounding steps of its dtype
_NOISE_MARGIN = 4  # times the median row's error of PyTorch itself
_MOST_STRETCH = 16  # the most that this noise can raise a tolerance by
_MOVED = 0.25  # the share of the tolerance that a tie must move a row by to leave it out


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class OutputCheck:
    name: str
    error: float  # the tolerance that would just pass
    tolerance: float
    tied: float = 0.0  # the share of elements left out, because a near tie decides them
    problem: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        if self.problem:
            return f"{self.name} {self.problem}"
        relation = "is within" if self.passed else "would need a tolerance of"
        text = f"{self.name} {relation} {self.error:.2g} (allowed: {self.tolerance:.2g})"
        return text + (f"; {self.tied:.0%} of it hangs on near ties" if self.tied else "")


Verdict = tuple[Outcome, tuple[OutputCheck, ...]]


class Oracle:
    """`narrow` holds the 16-bit dtypes that the model rounds to. It is then run in fp32.

    `rounds` says that one side of the comparison carries that rounding, and the other does not.
    """

    def __init__(
        self, traced: Traced, narrow: Collection[torch.dtype], rounds: bool = False
    ) -> None:
        self.traced, self.narrow, self.rounds = traced, narrow, rounds

    @property
    def tolerance(self) -> float:
        if not self.rounds:
            return FP32_TOLERANCE
        return _NARROW_STEPS * max(torch.finfo(dtype).eps for dtype in self.narrow)

    def expected(
        self, inputs: Sequence[Tensor], *modes: AbstractContextManager[Any]
    ) -> list[Tensor]:
        if self.narrow:
            if wide := self._widened(inputs, self.narrow, torch.float32, *modes):
                return wide
            outputs = self._run(inputs, *modes)
            self.rounds = True
            return outputs
        return self._run(inputs, *modes)

    def judge(
        self, inputs: Sequence[Tensor], expected: list[Tensor], got: Sequence[Tensor]
    ) -> Verdict:
        verdict = self._judge(inputs, expected, got)
        if verdict[0] is not Outcome.FAILED or not self.narrow or self.rounds:
            return verdict
        # Code that asks for its dtype, as in finfo(x.dtype).eps, has other constants in fp32.
        # Its graph keeps the 16-bit ones.
        coarse = Oracle(self.traced, self.narrow, rounds=True)
        if coarse._judge(inputs, expected, got)[0] is Outcome.FAILED:
            return verdict
        graph = Oracle(
            replace(self.traced, forward=runnable(self.traced.program).forward), self.narrow
        )
        return graph._judge(inputs, graph.expected(inputs), got)

    def _judge(
        self, inputs: Sequence[Tensor], expected: list[Tensor], got: Sequence[Tensor]
    ) -> Verdict:
        """Each further step costs a run of the model, so it is taken only after a miss."""

        def checks(*columns: Sequence[Any]) -> tuple[OutputCheck, ...]:
            rows = zip(self.traced.output_names, got, expected, *columns, strict=True)
            return tuple(_check(*row) for row in rows)

        outputs = checks([self.tolerance] * len(got))
        if _missed(outputs):
            tolerances = self._tolerances(inputs, expected)
            expected = self.expected(inputs, TieBreak())
            outputs = checks(tolerances)
            if _missed(outputs):
                reversed_ = self.expected(inputs, TieBreak(max(tolerances) / 2))
                outputs = checks(tolerances, list(map(_moved, reversed_, expected, tolerances)))
        if _missed(outputs):
            chance = self.rounds and all(map(_may_be_rounding, outputs, got, expected))
            return Outcome.UNDECIDED if chance else Outcome.FAILED, outputs
        undecided = any(output.tied > 0.5 for output in outputs)
        return Outcome.UNDECIDED if undecided else Outcome.PASSED, outputs

    def _tolerances(self, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
        """Deep models amplify rounding. The median row ignores those whose routing changed."""
        if self.rounds:
            rounding = replace(self.traced, forward=self.traced.converted or self.traced.forward)
            other = Oracle(rounding, ()).expected(inputs)
        else:
            narrower = [*self.narrow, torch.float32]
            other = self._widened(inputs, narrower, torch.float64) or list(expected)
        noises = (_by_row(_errors(a, b)).median() for a, b in zip(other, expected, strict=True))
        stretches = (
            _NOISE_MARGIN * noise.nan_to_num(posinf=0) / self.tolerance for noise in noises
        )
        return [self.tolerance * stretch.clamp(1, _MOST_STRETCH).item() for stretch in stretches]

    def _widened(
        self,
        inputs: Sequence[Tensor],
        narrow: Collection[torch.dtype],
        wide: torch.dtype,
        *modes: AbstractContextManager[Any],
    ) -> list[Tensor] | None:
        try:
            return self._run(inputs, *modes, Widened(narrow, wide))
        except Exception as error:  # the user's code may insist on its dtype
            log.debug("The model does not run in %s: %s", wide, error)
            return None

    def _run(self, inputs: Sequence[Tensor], *modes: AbstractContextManager[Any]) -> list[Tensor]:
        with ExitStack() as stack, quiet():
            for mode in modes:
                stack.enter_context(mode)
            outputs = self.traced.run(*inputs)
        return [torch.view_as_real(t) if t.is_complex() else t for t in outputs]


def _missed(outputs: Sequence[OutputCheck]) -> bool:
    return not all(output.passed for output in outputs)


def _may_be_rounding(output: OutputCheck, got: Tensor, expected: Tensor) -> bool:
    """16-bit rounding can change a route that no near tie showed, and with it a few rows."""
    if output.passed or output.problem or not math.isfinite(output.error):
        return output.passed
    if not output.tied:
        return output.error <= _NOISE_MARGIN * output.tolerance
    return output.tied > 0.5 or _by_row(_errors(got, expected)).median().item() <= output.tolerance


def _errors(got: Tensor, expected: Tensor) -> Tensor:
    """NaN counts as infinite, and so does any difference between integers."""
    if got.shape != expected.shape:
        return torch.full(expected.shape, math.inf)
    if not expected.is_floating_point():
        return torch.where(got == expected, 0.0, math.inf)
    typical, got, expected = typical_size(expected), at_least_fp32(got), at_least_fp32(expected)
    errors = (got - expected).abs_().div_(expected.abs().add_(typical))
    return errors.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(got == expected, 0)


def _by_row(errors: Tensor) -> Tensor:
    return errors.amax(-1, keepdim=True) if errors.ndim > 1 and errors.numel() else errors


def _moved(other: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    errors = _errors(other, expected)
    return (_by_row(errors) if expected.is_floating_point() else errors) > _MOVED * tolerance


def _check(
    name: str, got: Tensor, expected: Tensor, tolerance: float, tied: Tensor | None = None
) -> OutputCheck:
    if got.shape != expected.shape:
        problem = f"has the shape {list(got.shape)}, not {list(expected.shape)}"
        return OutputCheck(name, math.inf, tolerance, problem=problem)
    if expected.isnan().any() or got.isnan().any():
        problem = "holds NaN" + " in PyTorch" * bool(expected.isnan().any())
        return OutputCheck(name, math.inf, tolerance, problem=problem)
    errors, share = _errors(got, expected), 0.0
    if not errors.numel():
        return OutputCheck(name, 0.0, tolerance)
    if tied is not None and errors.max() > tolerance:
        errors, share = errors.masked_fill(tied, 0), tied.float().mean().item()
    if not expected.is_floating_point() and errors.any():
        problem = f"differs in {errors.count_nonzero()} of {errors.numel()} elements"
        return OutputCheck(name, math.inf, 0.0, share, problem)
    return OutputCheck(name, errors.max().item(), tolerance, share)
