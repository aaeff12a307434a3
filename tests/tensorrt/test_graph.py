"""The graph that TensorRT is given computes what the exported one does."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from mhc_export.codegen.libraries import specs_in
from mhc_export.errors import InputError
from mhc_export.onnx import nodes, storage
from mhc_export.runtimes import Backend, open_runner
from mhc_export.tensorrt import graph
from mhc_export.tensorrt.scatters import rewrite_scatters
from tests.tensorrt_models import example, exported, with_data_file, written

REDUCTIONS = st.sampled_from(["add", "mul", "max", "min"])
SHAPES = st.lists(st.integers(1, 4), min_size=1, max_size=3)
DTYPES = st.sampled_from([np.float32, np.int64, np.int32])


def outputs(path, backend=Backend.PORTABLE):
    return open_runner(path, backend, threads=1).run({"input_ids": example()[0].numpy()})["output"]


def test_the_portable_graph_has_only_standard_ops_and_the_same_result(tmp_path):
    model = graph.load(exported(), portable=True)
    assert not model.functions and {node.domain for node in model.graph.all_nodes()} == {""}
    storage.save(model, tmp_path / "inlined.onnx")
    np.testing.assert_array_equal(outputs(tmp_path / "inlined.onnx"), outputs(exported()))


def test_the_copy_keeps_each_node_and_has_no_body_to_fall_back_on(tmp_path):
    copy = graph.write_copy(exported(), tmp_path)
    assert copy == tmp_path / "plain.trt.onnx"
    written, read_back = storage.load(copy), nodes.mhc_nodes(graph.load(copy))
    assert not written.functions and set(written.opset_imports) == {"", "trt.plugins"}
    assert sum(node.domain == "trt.plugins" for node in written.graph) == 3
    assert list(map(nodes.spec_of, read_back)) == specs_in(exported())
    with pytest.raises(InputError, match="Mhc"):
        outputs(copy)
    with pytest.raises(InputError, match="has no function bodies"):
        graph.load(copy, portable=True)


def test_the_copy_shares_a_data_file(tmp_path, monkeypatch):
    model = with_data_file(tmp_path / "models" / "big.onnx")
    copy = graph.write_copy(model, tmp_path / "project")
    monkeypatch.chdir("/")
    assert storage.data_files(copy) == storage.data_files(model) != []
    assert len(list(model.parent.iterdir())) == 3
    with storage.variant(graph.load(copy), copy) as runnable:
        found = outputs(runnable, Backend.CPU)
    np.testing.assert_array_equal(found, outputs(exported(), Backend.CPU))


def test_the_copy_replaces_only_an_earlier_copy(tmp_path):
    copy = graph.write_copy(exported(), tmp_path)
    assert graph.write_copy(exported(), tmp_path) == copy
    for content in (exported().read_bytes(), b"notes"):
        copy.write_bytes(content)
        with pytest.raises(InputError, match="did not write it"):
            graph.write_copy(exported(), tmp_path)
        assert copy.read_bytes() == content


def check_rewrite(op, feeds, **attributes):
    """Values are small whole numbers, so the order of a reduction does not matter."""
    inputs = [ir.val(name, ir.tensor(a).dtype, a.shape) for name, a in feeds.items()]
    result = ir.val("result", inputs[0].dtype, inputs[0].shape)
    node = ir.node(op, inputs, attributes, outputs=[result])
    body = ir.Graph(inputs, [result], nodes=[node], opset_imports={"": 20}, name="scatter")
    model = ir.Model(body, ir_version=10)
    (wanted,) = ReferenceEvaluator(ir.to_proto(model)).run(None, feeds)
    rewrite_scatters(model)
    assert not any("reduction" in node.attributes for node in model.graph)
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    session = ort.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    np.testing.assert_array_equal(session.run(["result"], feeds)[0], wanted, strict=True)


@given(st.data(), SHAPES, REDUCTIONS, DTYPES, st.sampled_from([np.int32, np.int64]))
def test_scatter_elements(data, shape, reduction, dtype, index_type):
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    covered = [data.draw(st.integers(1, size)) for size in shape]
    covered[axis] = data.draw(st.integers(1, 6))
    feeds = {
        "data": random.integers(-3, 4, shape).astype(dtype),
        "indices": random.integers(-shape[axis], shape[axis], covered).astype(index_type),
        "updates": random.integers(-3, 4, covered).astype(dtype),
    }
    check_rewrite("ScatterElements", feeds, axis=axis, reduction=reduction)


@given(st.data(), SHAPES, SHAPES, REDUCTIONS, DTYPES)
def test_scatter_nd(data, shape, leading, reduction, dtype):
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    lengths = np.array(shape[: data.draw(st.integers(1, len(shape)))])
    feeds = {
        "data": random.integers(-3, 4, shape).astype(dtype),
        "indices": random.integers(-lengths, lengths, [*leading, len(lengths)]),
        "updates": random.integers(-3, 4, leading + shape[len(lengths) :]).astype(dtype),
    }
    check_rewrite("ScatterND", feeds, reduction=reduction)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.bool_])
@pytest.mark.parametrize("axis", [0, -1])
def test_more_updates_than_places(axis, dtype):
    """Updates that share a place are equal, so their order does not matter."""
    indices = np.array([[0, -1, 0, 2, -3]] * 2)
    feeds = {"data": np.zeros((2, 3), dtype), "indices": indices}
    feeds["updates"] = (indices % 3 + 1).astype(dtype)
    check_rewrite("ScatterElements", {k: a if axis else a.T for k, a in feeds.items()}, axis=axis)


def test_an_infinite_update_stays_in_its_place():
    feeds = {
        "data": np.zeros(3, np.float32),
        "indices": np.array([0, 2]),
        "updates": np.array([np.inf, 1], np.float32),
    }
    check_rewrite("ScatterElements", feeds, reduction="add")


def test_a_scatter_that_cannot_be_rewritten_is_named(tmp_path):
    text = """(bool[4] data, int64[2] at, bool[2] new) => (bool[4] out) {
        [marks] out = ScatterElements <reduction = "max"> (data, at, new) }"""
    with pytest.raises(InputError, match=r"flags\.onnx: Node 'marks' reduces booleans"):
        graph.load(written(tmp_path / "flags.onnx", text))
