"""Experts and FP8 layers in ONNX Runtime's own ops, whose layouts its CPU provider can confirm."""

import math

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch

from mhc_export.checkpoint.deferred import row_of
from mhc_export.experts import swiglu
from mhc_export.onnx import precision
from mhc_export.onnx.builder import Builder
from mhc_export.onnx.linear_ops import Storage
from mhc_export.targets import cuda_form
from testkit.matrices import model_of, stack_of, weight

EXPERTS, HIDDEN, WIDTH, LIMIT = 3, 64, 32, 7.0
HALF, INDEX = ir.DataType.FLOAT16, ir.DataType.INT64


def gated(b, projected, limit=LIMIT, alpha=1.0):
    gate, up = b.node("Split", [projected], 2, axis=-1, num_outputs=2)
    if limit:
        high, low = (b.constant("value_float", bound) for bound in (limit, -limit))
        gate, up = b.Min(gate, high), b.Clip(up, low, high)
    return b.Mul(b.Mul(gate, b.Sigmoid(b.Mul(gate, b.constant("value_float", alpha)))), up)


@pytest.mark.parametrize(
    ("limit", "alpha", "found"),
    [(10.0, 1.0, 10), (0.5, 1.0, 0.5), (0, 1.0, math.inf), (7.0, 1.702, None)],
)
def test_only_a_plain_swiglu_is_recognised(limit, alpha, found):
    b = Builder("n")
    projected = b.Neg(ir.val("x", ir.DataType.FLOAT))
    result = gated(b, projected, limit, alpha)
    model_of(b.nodes)
    assert swiglu.limit_between(projected, result, 8) == found


def mixture(kind, block, dtype=HALF):
    """The fitted model, and the numbers of its two stacks."""
    torch.manual_seed(0)
    up, first = stack_of(kind, EXPERTS, WIDTH, HIDDEN, block, halves=2)
    down, second = stack_of(kind, EXPERTS, HIDDEN, WIDTH, block)
    b, chosen = Builder("n"), ir.val("chosen", INDEX)
    places = b.Range(b.constant("value_int", 0), b.Size(chosen), b.constant("value_int", 1))
    owners = b.Gather(chosen, b.ScatterElements(chosen, places, places))

    def project(rows, stack, name):
        inputs = [rows, weight(stack, name), None, owners]
        return b.node("ExpertLinear", inputs, 1, "mhc_hf", transpose=1)[0]

    project(gated(b, project(ir.val("x", dtype), up, "up")), down, "down").dtype = dtype
    cuda_form.fit(model := model_of(b.nodes))
    return model, first, second


def by_output_again(node):
    """The CPU reads FP4 [outputs, inputs / 2], from which the runtime's packer must give ours."""
    pack = onnxruntime.capi.onnxruntime_pybind11_state.pack_fp4_weights_for_cuda_moe_gemm
    for value in (node.inputs[2], node.inputs[5]):
        ours = value.const_value.numpy()
        numbers = np.stack((ours & 15, ours >> 4), -1).reshape(*ours.shape[:2], -1).swapaxes(1, 2)
        rows = np.ascontiguousarray(numbers[..., 0::2] | numbers[..., 1::2] << 4)
        packed = [pack(each, *numbers.shape[1:]) for each in rows]
        assert np.array_equal(np.ravel(packed), ours.ravel())
        value.const_value, value.shape = ir.tensor(rows), ir.Shape(rows.shape)
    node.attributes.add(ir.AttrInt64("weights_prepacked", 1))


@pytest.mark.parametrize("kind", [Storage.FP32, Storage.MXFP4])
def test_the_runtime_reads_our_layout_of_experts(kind):
    model, first, second = mixture(kind, (1, 32))
    if kind is Storage.MXFP4:
        by_output_again(model.graph[-1])
    precision.widen(model, keep_mhc=False)
    x, chosen = torch.randn(9, HIDDEN), torch.randint(EXPERTS, (9,))
    source = ir.to_proto(model).SerializeToString()
    opened = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    (result,) = opened.run(None, {"x": x.numpy(), "chosen": chosen.numpy()})
    gate, up = (first[chosen] @ x[..., None]).chunk(2, 1)
    hidden = torch.nn.functional.silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)
    expected = (second[chosen] @ hidden)[..., 0]
    np.testing.assert_allclose(result, expected, atol=1e-5 * float(expected.abs().max()))


def as_defined(codes, scales, block):
    """The numbers of an FP8 weight, by the formula in its op's schema."""
    codes, scales = (value.const_value.numpy().astype("f") for value in (codes, scales))
    return codes * scales.repeat(block[0], -2).repeat(block[1], -1)


def test_fp8_experts_keep_their_blocks():
    model, first, second = mixture(Storage.MXFP8, (16, 16))
    node = model.graph[-1]
    settings = [node.attributes[name].value for name in ("block_size", "swiglu_fusion")]
    assert (node.op_type, settings) == ("QMoE", [16, 2])
    assert np.array_equal(as_defined(*node.inputs[2:4], (16, 16)), first)
    assert np.array_equal(as_defined(*node.inputs[5:7], (16, 16)), second)


def test_each_group_of_an_fp8_layer_gets_its_rows():
    stack, numbers = stack_of(Storage.FP8, 1, 24, 32, (8, 16))
    b = Builder("n")
    bands = b.Reshape(weight(row_of(stack, 0).half()), b.ints(2, 12, 32))
    bands.shape = ir.Shape([2, 12, 32])
    b.MatMul(ir.val("x", HALF, [2, "rows", 32]), b.Transpose(bands, perm=[0, 2, 1]))
    cuda_form.fit(model := model_of(b.nodes))
    nodes = [node for node in model.graph if node.domain]
    found = [as_defined(*n.inputs[1:], (1, n.attributes["block_size"].value)) for n in nodes]
    assert np.array_equal(found, numbers.view(2, 12, 32))


def test_experts_that_the_runtime_lacks_stay_standard_and_are_named(caplog):
    model, *_ = mixture(Storage.MXFP8, (1, 32))
    assert model.graph[-1].op_type == "ExpertLinear"
    assert "no op for up, as packed experts must be" in caplog.text
