import pytest
import torch

from mhc_export import ops, reference
from mhc_export.parity.bounds import judge
from mhc_export.parity.cases import DISTINCT_RECIPE, hard_cases, make_inputs
from mhc_export.spec import OPS, DType, Size, Slot, Spec


@pytest.mark.parametrize("dtype", DType)
def test_every_op_meets_the_fp64_bounds(dtype):
    for op in OPS.values():
        spec = Spec(op, Size(3, 40, dtype), DISTINCT_RECIPE)
        for case in hard_cases(spec):
            inputs = make_inputs(spec, (2, 3), case)
            verdicts = judge(spec, inputs, ops.call(op, spec.recipe, inputs))
            assert all(v.passed for v in verdicts), (op.name, case, verdicts)


@pytest.mark.parametrize(
    "name",
    ["MhcPre", "MhcPost", "MhcHead", "MhcPostPre", "MhcPostHead", "MhcPostPreExpDelayedEqualNorm"],
)
def test_opcheck(name):
    spec = Spec(OPS[name], Size(2, 8, DType.FP32), DISTINCT_RECIPE)
    tensors = tuple(t.requires_grad_() for t in make_inputs(spec, (3,)).values())
    results = torch.library.opcheck(ops.overload(spec.op), tensors, spec.attributes)
    assert set(results.values()) == {"SUCCESS"}


def test_post_applies_the_transpose_of_comb():
    cycle = torch.eye(3).roll(1, dims=1)  # C[i, i + 1] = 1 sends stream i to stream i + 1
    streams = torch.tensor([[1.0], [2.0], [3.0]])
    mixed = reference.mix(torch.tensor([10.0]), streams, torch.tensor([[0.0], [0.0], [1.0]]), cycle)
    assert mixed.flatten().tolist() == [3.0, 1.0, 12.0]


def test_a_wrong_shape_is_named():
    spec = Spec(OPS["MhcPre"], Size(2, 8, DType.FP32))
    inputs = make_inputs(spec, (3,)) | {Slot.BASE: torch.zeros(1)}
    with pytest.raises(ValueError, match=r"MhcPre: base must be torch.float32\[8\]"):
        ops.call(spec.op, spec.recipe, inputs)
