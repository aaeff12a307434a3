from functools import partial

import pytest
import torch

from mhc_export import nn, ops, reference
from mhc_export.parity.bounds import judge
from mhc_export.parity.cases import DISTINCT_RECIPE, hard_cases, make_inputs
from mhc_export.runtimes.torch_kernels import kernels_in_use
from mhc_export.spec import OPS, DType, Size, Slot, Spec
from testkit.problems import FAMILIES, same_bits

BOUNDARY = Spec(OPS["MhcPostPreNorm"], Size(2, 8, DType.FP32), DISTINCT_RECIPE)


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


@pytest.fixture(params=["reference", "kernels"])
def either(request):
    """Runs a test on the reference, and again with the native adapter warm and in use."""
    if request.param == "reference":
        yield
    else:
        with kernels_in_use():
            ops.call(BOUNDARY.op, BOUNDARY.recipe, make_inputs(BOUNDARY, (1,)))
            yield


@pytest.mark.parametrize(
    ("slot", "spoil", "message"),
    [
        (Slot.RESIDUAL, torch.Tensor.long, "residual must be fp32, bf16, fp16 or fp64"),
        (Slot.RESIDUAL, torch.Tensor.cfloat, "residual must be fp32, bf16, fp16 or fp64"),
        (Slot.RESIDUAL, lambda t: t[0, 0], r"residual has too few axes: \[8\]"),
        (Slot.X, lambda t: t[0, 0], "x has too few axes"),
        (Slot.X, lambda t: t[:2], r"x must be torch.float32\[3, 8\]"),
        (Slot.COMB, lambda t: t[None], r"comb must be torch.float32\[3, 2, 2\]"),
        (Slot.BASE, lambda t: t[:1], r"base must be torch.float32\[8\]"),
        (Slot.FN, torch.Tensor.half, "fn must be torch.float32"),
        (Slot.FN, lambda t: t.to("meta"), "its inputs are on cpu, meta"),
    ],
)
def test_a_wrong_tensor_is_named(either, slot, spoil, message):
    inputs = make_inputs(BOUNDARY, (3,))
    with pytest.raises(ValueError, match=f"MhcPostPreNorm: {message}"):
        ops.call(BOUNDARY.op, BOUNDARY.recipe, inputs | {slot: spoil(inputs[slot])})


@pytest.mark.parametrize("training", [False, True])
def test_autocast_changes_nothing(either, training):
    inputs = {s: t.requires_grad_(training) for s, t in make_inputs(BOUNDARY, (3,)).items()}
    plain = ops.call(BOUNDARY.op, BOUNDARY.recipe, inputs)
    with torch.autocast("cpu"):
        assert same_bits(ops.call(BOUNDARY.op, BOUNDARY.recipe, inputs), plain)


def test_derivatives_in_both_modes_are_those_of_the_reference(either):
    inputs = make_inputs(BOUNDARY, (3,))

    def derivatives(run):
        def hidden(residual):
            given = inputs | {Slot.RESIDUAL: residual}
            return run(BOUNDARY.op, BOUNDARY.recipe, given)[Slot.LAYER_INPUT]

        residual = inputs[Slot.RESIDUAL].clone().requires_grad_()
        _, tangent = torch.func.jvp(hidden, (residual.detach(),), (torch.ones_like(residual),))
        return tangent, torch.autograd.grad(hidden(residual).sum(), residual)

    torch.testing.assert_close(derivatives(ops.call), derivatives(reference.run))


@pytest.mark.parametrize("name", [name for name in FAMILIES if OPS[name].has_post])
def test_first_and_second_derivatives_through_post(name):
    spec = Spec(OPS[name], Size(3, 2, DType.FP32), DISTINCT_RECIPE)
    tensors = [tensor.double().requires_grad_() for tensor in make_inputs(spec, (2,)).values()]
    function = partial(ops.overload(spec.op), **spec.attributes)
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.parametrize("dtype", [DType.FP32, DType.BF16])
def test_gradients_are_the_same_through_torch_func(dtype):
    spec = Spec(OPS["MhcPost"], Size(2, 8, dtype))
    tensors = [tensor.requires_grad_() for tensor in make_inputs(spec, (3,)).values()]

    def loss(*tensors):
        return torch.ops.mhc.post(*tensors).square().sum()

    expected = torch.func.grad(loss, (0, 1, 2, 3))(*tensors)
    torch.testing.assert_close(torch.autograd.grad(loss(*tensors), tensors), expected)


def test_export_keeps_the_op_of_a_model_with_trainable_weights(either):
    class Head(nn.HyperHead):
        def forward(self, residual):
            return torch.ops.mhc.head(residual, self.fn, self.scale, self.base)

    program = torch.export.export(Head(2, 8), (torch.ones(3, 2, 8),))
    for graph in (program.graph, program.run_decompositions().graph):
        assert graph.find_nodes(op="call_function", target=torch.ops.mhc.head.default)
