"""Draws seeded inputs for one op, chosen so that known kinds of fault show."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from mhc_export import reference
from mhc_export.gates.evaluate import with_its_zeros
from mhc_export.parity.bounds import gate_tolerance
from mhc_export.spec import DType, Recipe, Slot, Spec
from mhc_export.tensors import TORCH_DTYPES

_MOST_SHRINKS = 8

# Every attribute differs from the others, and enough to show if one is used for another.
DISTINCT_RECIPE = Recipe(
    rms_eps=1e-6,
    pre_eps=3e-3,
    post_mult=1.5,
    post_eps=7e-3,
    softmax_eps=2e-2,
    sinkhorn_eps=1e-3,
    sinkhorn_iters=3,
    norm_eps=2e-5,
)


@dataclass(frozen=True)
class Case:
    """The statistics of one kind of random input."""

    name: str
    magnitude: float = 1.0  # of the streams
    logit_deviation: float = 3.0  # at initialisation scale, a wrong Sinkhorn hides below 1e-6
    decades: float = 0.0  # tokens' magnitudes spread over this many powers of ten
    offset: float = 0.0  # the streams' mean, in deviations


TYPICAL = Case("typical")
OFFSET = Case("offset streams", offset=300.0)


def hard_cases(spec: Spec) -> list[Case]:
    """Return the cases for an op. In one the streams are so small that `rms_eps` matters."""
    floor = 1e-3 if spec.size.dtype is DType.FP16 else 1e-11
    return [
        TYPICAL,
        Case("sharp logits", logit_deviation=10.0),
        Case("small streams", magnitude=max(math.sqrt(abs(spec.recipe.rms_eps)), floor)),
        Case("uneven tokens", decades=4.0),
        *([OFFSET] if spec.op.program and spec.op.program.centred else []),
    ]


def make_inputs(
    spec: Spec, tokens: tuple[int, ...], case: Case = TYPICAL, seed: int = 0, device: str = "cpu"
) -> dict[Slot, Tensor]:
    """Draw every input of an op.

    The streams are distinct, C is asymmetric, the norm's weight is not 1, and `fn` needs all of
    fp32.
    """
    generator = torch.Generator(device).manual_seed(seed)

    def uniform(shape: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, generator=generator, device=device)

    magnitude = case.magnitude * 10 ** (case.decades * (uniform(tokens) - 0.5))
    program, inputs = spec.op.program, {}
    for slot in spec.op.inputs:
        shape = spec.shape(slot, tokens)
        value = torch.randn(shape, generator=generator, device=device)
        match slot:
            case Slot.X | Slot.RESIDUAL:
                # A POST keeps an offset that all streams share, if C's columns sum to 1.
                value += case.offset if slot is Slot.RESIDUAL else 0.0
                value *= magnitude.view(tokens + (1,) * (len(shape) - len(tokens)))
            case Slot.PRE:
                value = value.sigmoid()
            case Slot.POST:
                value = 2 * value.sigmoid()
            case Slot.COMB:
                value = (2 * value).softmax(-2 if case.offset else -1)
            case Slot.FN:
                value *= case.logit_deviation / math.sqrt(shape[-1])
                value = _centred(value, program.groups) if program and program.centred else value
                value = with_its_zeros(program, value) if program else value
            case Slot.BASE if program:  # a stored number may be a divisor, or under a root
                value = 0.25 + uniform(shape)
            case Slot.SCALE | Slot.NORM_WEIGHT:
                value = 0.7 + 0.6 * uniform(shape)
        inputs[slot] = value.to(TORCH_DTYPES[spec.dtype(slot)])
    return inputs


def site_inputs(
    spec: Spec, tokens: int, case: Case, real: Mapping[Slot, Tensor]
) -> dict[Slot, Tensor]:
    """Draw inputs for a model's site, whose own inputs are `real`.

    A model's formula may mean nothing for other stored numbers than its own, or overflow on sharp
    logits, as exp does with no norm. So a generated op keeps the model's `base`, and its `fn`
    shrinks until fp32 can give the gates at all. The kernel under test has no say in that.
    """
    inputs = make_inputs(spec, (tokens,), case)
    if program := spec.op.program:
        inputs[Slot.BASE] = real[Slot.BASE]
        for _ in range(_MOST_SHRINKS):
            if _is_well_posed(spec, inputs):
                break
            inputs[Slot.FN][program.groups * program.centred :] /= 4
    return inputs


def _is_well_posed(spec: Spec, inputs: Mapping[Slot, Tensor]) -> bool:
    """Return whether fp32 gates use under half their bound, with `fn` as exact as on a GPU."""
    op, exact = spec.op, {slot: tensor.double() for slot, tensor in inputs.items()}
    streams = reference.input_streams(op, exact)
    if op.has_post:
        streams = reference.mix(exact[Slot.X], streams, exact[Slot.POST], exact.get(Slot.COMB))
    streams, high = streams.float(), inputs[Slot.FN].bfloat16().float()
    coarse = {**inputs, Slot.FN: high + (inputs[Slot.FN] - high).bfloat16().float()}
    pairs = zip(
        reference.gates(op, spec.recipe, streams.double(), exact),
        reference.gates(op, spec.recipe, streams, coarse),
        strict=True,
    )
    return all(
        a is None or b is None or bool(((a - b).abs() <= gate_tolerance(spec, a) / 2).all())
        for a, b in pairs
    )


def _centred(fn: Tensor, groups: int) -> Tensor:
    """Rewrite `fn` for a centred program: first each group's sum, then rows that sum to 0."""
    rows = fn.unflatten(-1, (groups, -1))
    rows = rows - rows.mean(-1, keepdim=True)
    rows[:groups] = torch.eye(groups, device=fn.device).unsqueeze(-1)
    return rows.flatten(-2)
