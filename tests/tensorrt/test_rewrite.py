"""The experts and packed weights that TensorRT is given, run in ONNX Runtime and built."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from mhc_export.checkpoint.deferred import Deferred
from mhc_export.checkpoint.packed import NumberFormat, Packed
from mhc_export.experts import expert_nodes, fixed_blocks
from mhc_export.onnx import storage, volumes
from mhc_export.onnx.builder import IR_VERSION, OPSET
from mhc_export.tensorrt import graph, words
from mhc_export.tensorrt.network import Network
from mhc_export.tensorrt.profile import parse
from mhc_export.tensorrt.rewrite import rewrite_for_tensorrt
from mhc_export.weights import packed_nodes, weight_layout
from tests import tensorrt_needs as needs

STORED = Path(__file__).parents[1] / "stored"
FORMS = ["unsorted", "split", "packed"]  # a tiny DeepSeek V4 with 8 experts, as files have held it


def weight(code, *shape):
    """A matrix, or a stack of them, that is plain if `code` is None."""
    *stack, rows, columns = shape
    tensor = torch.randn(shape)
    if code:
        parts = []
        for numbers in tensor.view(-1, rows, columns):
            codes = numbers.to(torch.float8_e4m3fn).view(torch.uint8)
            codes = codes[:, ::2].contiguous() if code is NumberFormat.E2M1 else codes
            scales = torch.randint(124, 130, (rows, -(-columns // 32)), dtype=torch.uint8)
            parts.append(Packed(code, codes, scales, (1, 32)))
        tensor = Deferred(parts, shape, torch.float32, bool(stack))
    return ir.val("w", ir.DataType.FLOAT, shape, const_value=weight_layout.Weight(tensor, "w"))


def exported(op_type, stored, depth, **attributes):
    """One product with `stored` in a file's standard form, and that weight's numbers."""
    inputs = [ir.val("rows", ir.DataType.FLOAT, ["n", depth])]
    if len(stored.shape) == 3:
        inputs += [ir.val("counts", ir.DataType.INT64, [stored.shape[0]])]
        inputs += [ir.val("owners", ir.DataType.INT64, ["n"])]
    node = ir.node(op_type, [inputs[0], stored, *inputs[1:]], attributes)
    node.domain = "mhc_hf" if op_type == "ExpertLinear" else ""
    node.outputs[0].name, node.outputs[0].dtype = "out", ir.DataType.FLOAT
    node.outputs[0].shape = ir.Shape(["n", stored.shape[-2 if attributes.get("transpose") else -1]])
    main = ir.Graph(
        inputs, node.outputs, nodes=[node], initializers=[stored], opset_imports={"": OPSET}
    )
    main.name, numbers = "main", stored.const_value.raw.contiguous().numpy()
    model = ir.Model(main, ir_version=IR_VERSION)
    expert_nodes.expand(model)
    packed_nodes.keep_packed(model)
    weight_layout.expose_matrices(model)
    return model, numbers


def run(model, feeds):
    source = model if isinstance(model, Path) else ir.to_proto(model).SerializeToString()
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"]).run(None, feeds)


def assert_rewritten(model):
    nodes = list(model.graph.all_nodes())
    for split in [node for node in nodes if node.op_type == "Split"]:
        assert all(ir.convenience.get_const_tensor(sizes) is not None for sizes in split.inputs[1:])
    blocks = [n.attributes["body"].value.inputs[1] for n in nodes if n.op_type == "Scan"]
    assert all(block.dtype is ir.DataType.INT64 for block in blocks)
    left = [t.size for t in storage.initializers(model) if t.dtype is ir.DataType.UINT8]
    assert all(size < words._LEAST_BYTES for size in left)


@given(
    seed=st.integers(0, 1000),
    choices=st.integers(1, 9),
    count=st.integers(1, 400),
    skew=st.sampled_from([0, 1, 8]),
    code=st.sampled_from([None, NumberFormat.E4M3, NumberFormat.E2M1]),
    transpose=st.integers(0, 1),
    block=st.sampled_from([1, 3, 128]),
)
@example(seed=0, choices=64, count=6, skew=1, code=None, transpose=1, block=128)
@example(seed=0, choices=256, count=900, skew=8, code=None, transpose=1, block=128)
@example(seed=0, choices=256, count=900, skew=8, code=NumberFormat.E2M1, transpose=0, block=128)
@example(seed=0, choices=384, count=900, skew=1, code=NumberFormat.E4M3, transpose=1, block=128)
def test_experts_hold_any_routing(seed, choices, count, skew, code, transpose, block):
    """Stacks are cut into bands here, and an expert's bytes do not fill their last word."""
    torch.manual_seed(seed)
    depth = 6 if transpose else 5
    model, numbers = exported(
        "ExpertLinear", weight(code, choices, 5, 6), depth, transpose=transpose
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fixed_blocks, "_BLOCK_ROWS", block)
        patch.setattr(words, "_LEAST_BYTES", 0)
        patch.setattr(volumes, "LIMIT", 25 * choices)
        rewrite_for_tensorrt(model)
        assert_rewritten(model)
    assert all(tensor.size < 25 * choices for tensor in storage.initializers(model))
    owners = (torch.rand(count) ** skew * choices).long().clamp_max(choices - 1).sort().values
    rows = torch.randn(count, depth).numpy()
    feeds = {"counts": owners.bincount(minlength=choices).numpy(), "owners": owners.numpy()}
    expected = np.einsum("pi,poi->po" if transpose else "pi,pio->po", rows, numbers[owners.numpy()])
    np.testing.assert_allclose(run(model, feeds | {"rows": rows})[0], expected, 1e-5, 1e-4)


@pytest.mark.parametrize("anchor", [[], [np.nan], [-np.inf], [-1.0]])
def test_every_byte_is_read_back_from_every_place_of_a_word(anchor):
    edges = np.array([0, 1, 127, 128, 255], np.uint8)
    stored = np.stack(np.meshgrid(*[edges] * 4), -1).flatten()
    stored = np.concatenate([stored, np.arange(257 * 5).astype(np.uint8)])
    codes = ir.val("codes", const_value=ir.tensor(stored), dtype=ir.DataType.UINT8)
    cast = ir.node("Cast", [codes], {"to": ir.DataType.INT32})
    cast.outputs[0].dtype, x = ir.DataType.INT32, ir.val("x", ir.DataType.FLOAT, ["n"])
    main = ir.Graph([x], cast.outputs, nodes=[cast], initializers=[codes], name="main")
    main.opset_imports[""] = OPSET
    rewrite_for_tensorrt(model := ir.Model(main, ir_version=IR_VERSION))
    assert_rewritten(model)
    np.testing.assert_array_equal(run(model, {"x": np.array(anchor, "f")})[0], stored)


@pytest.mark.parametrize("form", FORMS)
def test_stored_files_give_the_same_logits_and_are_rewritten_once(form):
    path = STORED / f"experts_{form}_v1.onnx"
    rewrite_for_tensorrt(model := storage.load(path))
    assert_rewritten(model)
    once = ir.to_proto(model)
    rewrite_for_tensorrt(model)
    assert ir.to_proto(model) == once
    for shape in ((1, 1), (3, 250)):
        ids = np.random.default_rng(0).integers(97, size=shape)
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        np.testing.assert_allclose(run(model, feeds)[0], run(path, feeds)[0], rtol=0, atol=1e-5)


def test_attention_takes_its_queries_in_steps():
    """The test above compares its results, with a last step that overlaps."""
    rewrite_for_tensorrt(model := storage.load(STORED / "experts_split_v1.onnx"))
    inside = [
        node.graph is not model.graph
        for node in model.graph.all_nodes()
        if node.op_type == "Softmax"
    ]
    assert inside == [True]


@pytest.mark.parametrize("form", ["unsorted", "packed"])
def test_stored_files_build(form):
    """Plain experts are built in the tests of `engine`."""
    path = STORED / f"experts_{form}_v1.onnx"
    network = Network(needs.rtx(), graph.load(path, portable=True), path, None)
    assert network.build(parse(["batch=1:8", "seq=1:64"]), [89]).nbytes


@pytest.mark.parametrize("form", ["split", "packed"])
def test_the_copy_has_data_of_its_own_only_for_stacks(form, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "INLINE_LIMIT", 40_000)
    model = storage.load(STORED / f"experts_{form}_v1.onnx")
    ir.passes.common.InlinePass()(model)
    storage.save(model, path := tmp_path / "m.onnx")
    copy = graph.write_copy(path, tmp_path)
    assert (storage.data_files(copy) == storage.data_files(path)) == (form == "packed")
    feeds = {"input_ids": np.arange(40)[None], "attention_mask": np.ones((1, 40), int)}
    before = set(tmp_path.iterdir())
    with graph.parsable(graph.load(path), path) as parsed:
        for file in (copy, parsed):
            np.testing.assert_allclose(run(file, feeds)[0], run(path, feeds)[0], rtol=0, atol=1e-5)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    "code, shape",
    [
        (NumberFormat.E4M3, (2048, 2048)),
        (NumberFormat.E2M1, (256, 128, 256)),
        (None, (256, 64, 64)),
    ],
)
def test_an_engine_is_no_larger_than_its_weights(code, shape, tmp_path, caplog):
    """And at 49,152 rows, which is the default profile's, it plans little more than the result."""
    op, settings = ("MatMul", {}) if len(shape) == 2 else ("ExpertLinear", {"transpose": 1})
    model, _ = exported(op, weight(code, *shape), shape[-1], **settings)
    storage.save(model, path := tmp_path / "m.onnx")
    with caplog.at_level("DEBUG", "mhc_export"):
        Network(needs.rtx(), graph.load(path), path, None).build(parse(["n=1:6:49152"]), [89])
    held, planned = (
        int(caplog.text.partition(f"Total {kind} Memory: ")[2].split()[0])
        for kind in ("Weights", "Activation")
    )
    assert held < 1.2 * storage.weight_bytes(model)
    assert planned < (49152 + 128) * shape[-2] * 4 + (128 << 20)  # and the builder's scratch
