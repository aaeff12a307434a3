"""Both ONNX forms of the experts, and packed matrices, against plain arithmetic."""

import onnx_ir as ir
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mhc_export import engine
from mhc_export.checkpoint.deferred import Deferred
from mhc_export.checkpoint.packed import NumberFormat
from mhc_export.experts import expert_nodes
from mhc_export.onnx.builder import Builder
from mhc_export.onnx.waiting import drop_waits
from mhc_export.weights import packed_nodes
from testkit.matrices import assert_product, drawn, model_of, weight
from tests import tensorrt_needs

SEEDS = st.integers(0, 1000)
CODES = st.sampled_from([NumberFormat.E4M3, NumberFormat.E2M1])
# Rows and columns that these blocks do not divide leave smaller blocks at the edges.
BLOCKS = st.tuples(st.integers(1, 4), st.sampled_from([2, 4, 8]))


def run(node, feeds):
    """The result of one node, after both passes, and the model that gave it."""
    node.outputs[0].dtype = ir.DataType.FLOAT
    model = model_of([node])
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


def test_opening_a_file_widens_no_large_matrix(tmp_path):
    matrix, numbers = drawn(NumberFormat.E4M3, 300, 256, (128, 128), True)
    b, x = Builder("n"), torch.randn(2, 256)
    stored = weight(Deferred([matrix], matrix.shape, torch.float32, False))
    product = b.MatMul(ir.val("x", ir.DataType.FLOAT, [2, 256]), b.Transpose(stored, perm=[1, 0]))
    product.dtype = ir.DataType.FLOAT
    packed_nodes.keep_packed(model := model_of(b.nodes))

    def bytes_held():
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.onnx"), 4
        source = ir.to_proto(model).SerializeToString()
        session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        result = torch.from_numpy(session.run(None, {"x": x.numpy()})[0])
        assert_product(result, x, numbers.expand(2, -1, -1))
        return (tmp_path / "m.onnx").stat().st_size

    assert bytes_held() < 1.2 * matrix.codes.nbytes
    drop_waits(model)
    assert bytes_held() > numbers.nbytes


def test_tensorrt_builds_packed_experts(tmp_path):
    """Plain experts are built within a whole model, in the tests of `engine`."""
    tensorrt_needs.rtx()
    parts, numbers = zip(
        *(drawn(NumberFormat.E2M1, 16, 32, (1, 8), True) for _ in range(8)), strict=True
    )
    numbers = torch.cat(numbers).view(4, 32, 32)
    stack = Deferred(parts, numbers.shape, torch.float32, True)
    model = check_mixture(stack, numbers, 9, 1, 1)
    for value, shape in zip(model.graph.inputs, (["rows", 32], [4], ["rows"]), strict=True):
        value.shape = ir.Shape(shape)
    ir.save(model, tmp_path / "experts.onnx")
    settings = {"portable": True, "archs": [tensorrt_needs.ARCH], "shapes": ["rows=1:8:64"]}
    assert engine(tmp_path / "experts.onnx", tmp_path / "out.engine", **settings).path.exists()
