"""Inputs that show the faults which mHC kernels have shipped, for the kernels of every device."""

from dataclasses import dataclass, replace

import torch

from mhc_export.parity.bounds import judge
from mhc_export.parity.cases import DISTINCT_RECIPE, TYPICAL, Case, make_inputs
from mhc_export.spec import OPS, DType, Op, Recipe, Size, Slot, Spec
from testkit.cuda.project import SCHEDULES

BOUNDARY = "MhcPostPreNorm"
RELEASED = tuple(Size(4, h, DType.BF16) for h in (4096, 5120, 6144, 7168))
_SHARP = Case("sharp logits", logit_deviation=10.0)

_TWO_LAUNCHES = ("scalar", "split")
# Each size takes a path of its own, and these are the schedules that its boundary has.
OTHER_SIZES = {
    Size(2, 1056, DType.FP16): SCHEDULES,
    Size(3, 204, DType.FP32): SCHEDULES,
    Size(5, 77, DType.BF16): ("scalar",),
    Size(6, 136, DType.BF16): _TWO_LAUNCHES,
    Size(7, 301, DType.FP32): ("scalar",),
    Size(8, 136, DType.FP16): _TWO_LAUNCHES,
    Size(16, 1, DType.FP16): ("scalar",),
}

# Between them, every kind of op and every variant word.
FAMILIES = (
    BOUNDARY,
    "MhcPost",
    "MhcPostIdentityEqual",
    "MhcPreExpEqual",
    "MhcPreSoftRowsDelayed",
    "MhcPostPreLogDelayedNorm",
    "MhcPostPreSoftColumnsEqual",
    "MhcPostPreIdentityNorm",
    "MhcHeadNorm",
    "MhcHeadMeanNorm",
    "MhcPostHead",
    "MhcPostHeadIdentityDelayedNorm",
)


@dataclass(frozen=True)
class Problem:
    """An op, or the name of one, with the kind of inputs to give it."""

    op: str | Op = BOUNDARY
    recipe: Recipe = DISTINCT_RECIPE
    case: Case = TYPICAL
    cyclic: bool = False  # C is a cyclic shift, which is far from its transpose

    def make(self, size, tokens, seed=0, device="cpu") -> tuple[Spec, dict[Slot, torch.Tensor]]:
        """The spec, and its inputs."""
        spec = Spec(OPS.get(self.op, self.op), size, self.recipe)
        case = self.case
        if size.dtype is DType.FP16:
            case = replace(case, magnitude=max(case.magnitude, 1e-3))
        inputs = make_inputs(spec, (tokens,), case, seed, device)
        if self.cyclic:
            inputs[Slot.COMB] = torch.eye(size.m, device=device).roll(1, 0).repeat(tokens, 1, 1)
        return spec, inputs


# Every problem has a scale near 1, an `fn` that bf16 cannot hold, and a norm weight that is not 1.
FAULTS = {
    "C not transposed": Problem(recipe=Recipe(transpose_comb=1, sinkhorn_iters=2), cyclic=True),
    "one eps for another": Problem(case=Case("small streams", magnitude=1e-3)),
    "Sinkhorn of 1 round": Problem(recipe=Recipe(sinkhorn_iters=1), case=_SHARP),
    "Sinkhorn of 2 rounds": Problem(recipe=Recipe(sinkhorn_iters=2), case=_SHARP),
    "fn or gates in bf16": Problem(recipe=Recipe(), case=_SHARP),
    "races in reductions": Problem(case=Case("uneven tokens", decades=4.0)),
    "rms_eps 1e-20": Problem(recipe=Recipe(rms_eps=1e-20), case=Case("tiny", magnitude=1e-11)),
}


def subnormal_column(op, size):
    """A named op with no eps, and inputs for which a column of C starts with a subnormal sum."""
    recipe = Recipe(softmax_eps=0.0, sinkhorn_eps=0.0, sinkhorn_iters=2)
    spec, inputs = Problem(op, recipe, Case("flat logits", logit_deviation=0.1)).make(size, 3)
    logits = inputs[Slot.BASE][2 * size.m :].view(size.m, size.m)
    logits.zero_()[:, 0] = -89.5
    return spec, inputs


def failures(spec, inputs, outputs):
    """The verdicts of the outputs that are outside their bounds."""
    return [verdict for verdict in judge(spec, inputs, outputs) if not verdict.passed]


def bits(tensor):
    """The tensor's bytes."""
    return tensor.reshape(-1).view(torch.uint8)


def same_bits(first, second):
    """Whether two sets of outputs are identical, NaN included."""
    return all(torch.equal(bits(first[slot]), bits(second[slot])) for slot in first)
