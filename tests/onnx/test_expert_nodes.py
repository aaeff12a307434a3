"""Both ONNX forms of the experts, and packed matrices, against plain arithmetic."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mhc_export import engine
from mhc_export.checkpoint.deferred import Deferred
from mhc_export.checkpoint.packed import Code, Packed
from mhc_export.onnx import expert_nodes, packed_nodes
from mhc_export.onnx.builder import IR_VERSION, OPSET
from mhc_export.onnx.weight_layout import Weight
from tests import tensorrt_needs

SEEDS = st.integers(0, 1000)
CODES = st.sampled_from([Code.E4M3, Code.E2M1])
# Rows and columns that these blocks do not divide leave smaller blocks at the edges.
BLOCKS = st.tuples(st.integers(1, 4), st.sampled_from([2, 4, 8]))


def drawn(code, rows, columns, block, powers):
    """A packed matrix, and its numbers as ml_dtypes reads them."""
    if code is Code.E2M1:
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        halves = np.stack((codes.numpy() & 15, codes.numpy() >> 4), -1).reshape(rows, columns)
        numbers = halves.view(ml_dtypes.float4_e2m1fn)
    else:
        codes = torch.randn(rows, columns).to(torch.float8_e4m3fn).view(torch.uint8)
        numbers = codes.numpy().view(ml_dtypes.float8_e4m3fn)
    grid = (-(-rows // block[0]), -(-columns // block[1]))
    scales = torch.randint(124, 130, grid, dtype=torch.uint8) if powers else torch.rand(grid)
    factors = 2 ** (scales.float() - 127) if powers else scales
    factors = factors.kron(torch.ones(block))[:rows, :columns]
    return Packed(code, codes, scales, block), torch.from_numpy(numbers.astype("f")) * factors


def weight(tensor):
    return ir.val("w", ir.DataType.FLOAT, list(tensor.shape), const_value=Weight(tensor, "w"))


def run(node, feeds):
    """The result of one node, after both passes, and the model that gave it."""
    node.outputs[0].name, node.outputs[0].dtype = "out", ir.DataType.FLOAT
    graph = ir.Graph(
        [value for value in node.inputs if value.name in feeds],
        node.outputs,
        nodes=[node],
        initializers=[value for value in node.inputs if value.name not in feeds],
        opset_imports={"": OPSET},
        name="main",
    )
    model = ir.Model(graph, ir_version=IR_VERSION)
    expert_nodes.expand(model)
    packed_nodes.keep_packed(model)
    session = onnxruntime.InferenceSession(
        ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"]
    )
    (result,) = session.run(None, {name: tensor.numpy() for name, tensor in feeds.items()})
    return torch.from_numpy(result), model


def check_mixture(stack, numbers, count, skew, transpose):
    owners = (torch.rand(count) ** skew * len(stack)).long().clamp_max(len(stack) - 1).sort().values
    matrices = numbers.mT if transpose else numbers
    rows = torch.randn(count, matrices.shape[1])
    feeds = {"rows": rows, "counts": owners.bincount(minlength=len(stack)), "owners": owners}
    first, *others = (ir.val(name, ir.tensor(t.numpy()).dtype) for name, t in feeds.items())
    node = ir.node(
        "ExpertLinear", [first, weight(stack), *others], {"transpose": transpose}, domain="mhc_hf"
    )
    result, model = run(node, feeds)
    expected = torch.einsum("pi,pio->po", rows, matrices[owners])
    torch.testing.assert_close(result, expected, atol=1e-3, rtol=1e-5)
    return model


ROUTINGS = (st.integers(1, 70), st.sampled_from([0, 1, 8]), st.integers(0, 1))


@given(SEEDS, st.integers(1, 9), st.tuples(*ROUTINGS))
def test_plain_experts_hold_any_routing(seed, choices, routing):
    torch.manual_seed(seed)
    stack = torch.randn(choices, 3, 4)
    model = check_mixture(stack, stack, *routing)
    assert list(model.graph.initializers) == [f"w.{expert}" for expert in range(choices)]
    assert not {"Scan", "Gather"} & {node.op_type for node in model.graph}


@given(SEEDS, st.integers(1, 9), st.tuples(*ROUTINGS), CODES, BLOCKS, st.sampled_from([24, 1000]))
def test_packed_experts_hold_any_routing(seed, choices, routing, code, block, most):
    """Each expert has two parts, as a gate and an up projection are."""
    torch.manual_seed(seed)
    parts, numbers = zip(
        *(drawn(code, 5, 6, block, seed % 2) for _ in range(2 * choices)), strict=True
    )
    stack = Deferred(parts, (choices, 10, 6), torch.float32, True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(expert_nodes, "MAX_ELEMENTS", most * choices)
        model = check_mixture(stack, torch.cat(numbers).view(stack.shape), *routing)
    assert all(v.const_value.size <= most * choices for v in model.graph.initializers.values())


@given(SEEDS, CODES, st.integers(1, 9), st.integers(1, 9), BLOCKS, st.booleans())
def test_a_packed_matrix_is_exact_in_torch_and_in_onnx(seed, code, rows, pairs, block, powers):
    torch.manual_seed(seed)
    matrix, numbers = drawn(code, rows, 2 * pairs, block, powers)
    lazy = Deferred([matrix], matrix.shape, torch.float32, False)
    assert torch.equal(lazy.contiguous(), numbers)
    assert torch.equal(lazy.bfloat16().contiguous(), numbers.bfloat16())
    result, model = run(ir.node("Neg", [weight(lazy)]), {})
    assert torch.equal(result, -numbers)
    assert list(model.graph.initializers) == ["w.codes", "w.scales"]


def test_tensorrt_builds_packed_experts(tmp_path):
    """Plain experts are built within a whole model, in the tests of `engine`."""
    tensorrt_needs.rtx()
    parts, numbers = zip(*(drawn(Code.E2M1, 16, 32, (1, 8), True) for _ in range(8)), strict=True)
    numbers = torch.cat(numbers).view(4, 32, 32)
    stack = Deferred(parts, numbers.shape, torch.float32, True)
    model = check_mixture(stack, numbers, 9, 1, 1)
    for value, shape in zip(model.graph.inputs, (["rows", 32], [4], ["rows"]), strict=True):
        value.shape = ir.Shape(shape)
    ir.save(model, tmp_path / "experts.onnx")
    settings = {"portable": True, "archs": [tensorrt_needs.ARCH], "shapes": ["rows=1:8:64"]}
    assert engine(tmp_path / "experts.onnx", tmp_path / "out.engine", **settings).path.exists()
