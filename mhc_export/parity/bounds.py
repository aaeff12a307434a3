"""Judges one op's outputs against the fp64 reference, stage by stage, by the worst element."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from mhc_export import reference
from mhc_export.spec import Gate, Slot, Spec
from mhc_export.tensors import TORCH_DTYPES

GATE_TOLERANCE = 1e-4
_EPS32 = torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Verdict:
    """One output: its largest error, and the largest share of its bound that any element uses."""

    output: str
    error: float
    share: float

    @property
    def passed(self) -> bool:
        """Whether every element is within its bound."""
        return self.share <= 1


def judge(
    spec: Spec, inputs: Mapping[Slot, Tensor], outputs: Mapping[Slot, Tensor]
) -> list[Verdict]:
    """A verdict for each output. NaN fails."""
    op, stored = spec.op, TORCH_DTYPES[spec.size.dtype]
    given = {slot: tensor.double() for slot, tensor in inputs.items()}
    expected: dict[Slot, tuple[Tensor | None, Tensor | float]] = {}
    arithmetic = (spec.size.m + 2) * _EPS32

    streams = reference.input_streams(op, given)
    doubt = None  # how far the kernel's own R' may be from `streams`
    if op.has_post:
        operands = (given[Slot.X], streams, given[Slot.POST], given.get(Slot.COMB))
        exact = reference.mix(*operands)
        slack = arithmetic * reference.mix(*(t if t is None else t.abs() for t in operands))  # type: ignore[arg-type]
        expected[Slot.RESIDUAL_OUT] = exact, slack + _rounding_step(exact, stored)
        if Slot.RESIDUAL_OUT in outputs and outputs[Slot.RESIDUAL_OUT].shape == exact.shape:
            streams = outputs[Slot.RESIDUAL_OUT].double()
        else:
            # Rounding is monotonic, so the kernel's R' lies between the rounded ends of
            # exact ± slack. For 16-bit streams those are equal in all but a few elements.
            streams = exact.to(stored).double()
            doubt = (exact + slack).to(stored).double() - (exact - slack).to(stored).double()

    weights, gate_error = given.get(Slot.PRE), streams.new_zeros(())
    if op.groups:
        own = reference.gates(op, spec.recipe, streams, given)
        tolerances = [gate_tolerance(spec, gate) for gate in own]
        if doubt is not None:
            tolerances[0] = tolerances[0] + _head_gate_shift(spec, streams, doubt, given)
        slots = (Slot.PRE_OUT, Slot.POST_OUT, Slot.COMB_OUT)
        expected |= zip(slots, zip(own, tolerances, strict=True), strict=True)
        if op.gate is Gate.OWN:
            weights, gate_error = own.pre, gate_error + tolerances[0]

    if op.has_pre or op.has_head:
        magnitudes = None if weights is None else weights.abs()
        hidden = reference.collapse(streams, weights)
        bound = _rounding_step(hidden, stored) + reference.collapse(streams.abs(), gate_error)
        bound += arithmetic * reference.collapse(streams.abs(), magnitudes)
        if doubt is not None:
            bound += reference.collapse(doubt, magnitudes) + reference.collapse(doubt, gate_error)
        if op.norm:
            hidden, bound = _through_norm(hidden, bound, spec.recipe.norm_eps)
            hidden, bound = hidden * given[Slot.NORM_WEIGHT], bound * given[Slot.NORM_WEIGHT].abs()
            bound += _rounding_step(hidden, stored)
        expected[op.outputs[-1]] = hidden, bound
    return [_verdict(slot, outputs[slot], *expected[slot]) for slot in op.outputs]


def _rounding_step(value: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of `dtype` at `value`, subnormals included."""
    info = torch.finfo(dtype)
    return info.eps * value.abs().clamp_min(info.smallest_normal).log2().floor().exp2()


def _through_norm(value: Tensor, bound: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """v·r(v), where r = (mean v² + eps)^-½, and its bound if v is off by at most `bound`.

    By the triangle inequality the RMS moves by at most rms(bound), which puts r between `low`
    and `high`. Then |Δ(v·r)| ≤ bound·high + |v|·max(high − r, r − low). Summing n squares in
    fp32 adds a relative error of about √n·eps32; the root and the two products add 4·eps32.
    """
    rms, shift = (t.square().mean(-1, keepdim=True).sqrt() for t in (value, bound))
    r, low, high = (
        torch.rsqrt(t.square() + eps) for t in (rms, rms + shift, (rms - shift).clamp_min(0))
    )
    arithmetic = (math.sqrt(value.shape[-1]) + 4) * _EPS32 * r
    drift = torch.maximum(high - r, r - low) + arithmetic
    return value * r, bound * high + value.abs() * drift


def gate_tolerance(spec: Spec, gate: Tensor | None) -> Tensor | float:
    """The bound of a gate or of C.

    A program's gates may have any size, so above 1 it is relative to the token's largest.
    """
    if not spec.op.program or gate is None:
        return GATE_TOLERANCE
    return GATE_TOLERANCE * gate.abs().amax((-2, -1), keepdim=True).clamp_min(1)


def _head_gate_shift(
    spec: Spec, streams: Tensor, doubt: Tensor, parameters: Mapping[Slot, Tensor]
) -> Tensor:
    """How far the head's gate moves, to first order, if the streams are off by at most `doubt`."""

    def gate(values: Tensor) -> Tensor:
        return reference.gates(spec.op, spec.recipe, values, parameters).pre

    pre, gradient = torch.func.vjp(gate, streams)[:2]
    picks = torch.eye(spec.size.m, dtype=pre.dtype, device=pre.device).unsqueeze(-1)
    shifts = [(gradient(pick.expand_as(pre))[0].abs() * doubt).sum((-2, -1)) for pick in picks]
    return torch.stack(shifts, -1).unsqueeze(-1)


def _verdict(slot: Slot, got: Tensor, exact: Tensor | None, bound: Tensor | float) -> Verdict:
    if exact is None or got.shape != exact.shape:
        return Verdict(slot.value, math.inf, math.inf)
    if not exact.numel():
        return Verdict(slot.value, 0.0, 0.0)
    error = (got.double() - exact).abs()
    worst = (
        t.nan_to_num(nan=math.inf, posinf=math.inf).max().item() for t in (error, error / bound)
    )
    return Verdict(slot.value, *worst)
