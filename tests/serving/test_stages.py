"""Stages, run one after another in ONNX Runtime, against the file that they were cut from."""

import shutil
from functools import cache
from itertools import combinations, pairwise

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mhc_export
from mhc_export.errors import InputError
from mhc_export.onnx import nodes, storage
from mhc_export.onnx.axes import InputAxes
from mhc_export.onnx.builder import Builder
from mhc_export.serving import stages
from mhc_export.tensorrt import bindings, engine_file
from mhc_export.toolchain import gpu
from tests import tensorrt_needs as needs
from tests.serving.models import with_cache
from tests.tensorrt_models import exported, with_data_file

SITES = 7  # of `with_cache`


def session(model):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"]
    )


@cache
def sessions(count):
    whole = storage.load(with_cache())
    return [session(model) for model in (stages.cut(whole, count) if count else [whole])]


def in_a_row(sessions, feeds):
    tensors = dict(feeds)
    for stage in sessions:
        results = stage.run(None, {entry.name: tensors[entry.name] for entry in stage.get_inputs()})
        tensors.update(zip((entry.name for entry in stage.get_outputs()), results, strict=True))
    return tensors


@cache
def input_axes():
    return InputAxes(storage.load(with_cache()))


def drawn(batch, seq, past):
    sizes, random = {"batch": batch, "seq": seq, "past": past}, np.random.default_rng(seq + past)
    shapes = input_axes().shapes_at(sizes | {"total": seq + past})
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()} | {
        "input_ids": random.integers(97, size=(batch, seq)),
        "attention_mask": np.ones((batch, seq + past), np.int64),
    }


@given(st.sampled_from([2, 4, SITES]), st.integers(1, 3), st.integers(1, 12), st.integers(0, 12))
def test_stages_give_the_bits_of_the_whole_file(count, batch, seq, past):
    feeds = drawn(batch, seq, past)
    got = in_a_row(sessions(count), feeds)
    for name, expected in in_a_row(sessions(0), feeds).items():
        np.testing.assert_array_equal(got[name], expected)


def test_each_weight_and_each_part_of_the_cache_is_in_one_stage():
    whole = storage.load(with_cache())
    parts = stages.cut(whole, SITES)
    assert [len(list(nodes.mhc_nodes(part))) for part in parts] == [1] * SITES

    def owned(model):
        large = [n for n, v in model.graph.initializers.items() if v.const_value.nbytes > 1024]
        return large + [v.name for v in model.graph.inputs if v.name.startswith("past")]

    assert sorted(name for part in parts for name in owned(part)) == sorted(owned(whole))
    passed = {str(value.shape) for part in parts[1:] for value in part.graph.inputs}
    passed -= {str(value.shape) for value in whole.graph.inputs}
    streams, chosen_keys = "[batch,seq,4,32]", "[batch,1,seq,total]"
    assert passed == {"[batch,seq,32]", streams, "[batch,seq,4,1]", chosen_keys}
    with pytest.raises(InputError, match=f"at most {SITES}, not 8"):
        stages.cut(whole, SITES + 1)


@pytest.mark.parametrize("shape", [(2, 1, 5, 8), (1, 1, 6, 8), (1, 1, 4, 8)])
def test_a_later_stage_refuses_a_cache_that_the_whole_file_refuses(shape):
    feeds = drawn(1, 2, 5) | {"past_key_values.2.key": np.zeros(shape, np.float32)}
    for count in (0, 4):
        with pytest.raises(Exception, match="Reshape"):
            in_a_row(sessions(count), feeds)


def test_no_stage_starts_where_a_tensor_has_no_known_shape():
    whole = storage.load(exported())
    sites = list(nodes.mhc_nodes(whole))
    sites[1].outputs[0].shape = None
    with pytest.raises(InputError, match=f"at most {len(sites) - 1},"):
        stages.cut(whole, len(sites))
    parts = stages.cut(whole, len(sites) - 1)
    assert [node.name for node in nodes.mhc_nodes(parts[1])] == [sites[1].name, sites[2].name]


def test_an_output_that_a_later_stage_reads_is_still_given():
    whole = storage.load(exported())
    whole.graph.outputs.append(next(nodes.mhc_nodes(whole)).outputs[0])
    feeds = {"input_ids": np.arange(6).reshape(2, 3)}
    got = in_a_row(map(session, stages.cut(whole, 3)), feeds)
    for name, expected in in_a_row([session(whole)], feeds).items():
        np.testing.assert_array_equal(got[name], expected)


@pytest.mark.parametrize("known", [True, False])
def test_a_weight_that_waits_for_an_earlier_tensor_stays_with_its_reader(known):
    """A packed weight is widened only once the product before it has been computed."""
    whole, b = storage.load(exported()), Builder("wait_")
    sites = list(nodes.mhc_nodes(whole))
    earlier, weight = b.Neg(sites[0].outputs[0]), next(v for v in sites[2].inputs if v.const_value)
    earlier.type, earlier.shape = sites[0].outputs[0].type, sites[0].outputs[0].shape
    earlier.shape = earlier.shape if known else None
    late = b.Reshape(weight, b.Add(b.Shape(weight), b.Mul(b.Size(earlier), b.ints(0))))
    late.type, late.shape = weight.type, weight.shape
    sites[2].replace_input_with(sites[2].inputs.index(weight), late)
    whole.graph.insert_before(sites[2], b.nodes)

    parts = stages.cut(whole, len(sites) - (0 if known else 2))
    (holder,) = [part for part in parts if weight.name in part.graph.initializers]
    assert sites[2].name in [node.name for node in holder.graph]
    feeds = {"input_ids": np.arange(6).reshape(2, 3)}
    got, expected = (in_a_row(map(session, models), feeds) for models in (parts, [whole]))
    np.testing.assert_array_equal(got["output"], expected["output"])


def test_cutting_reads_no_weights(tmp_path):
    whole = storage.load(with_data_file(tmp_path / "source" / "m.onnx"))
    shutil.rmtree(tmp_path / "source")
    assert len(stages.cut(whole, 3)) == 3


@given(st.lists(st.sets(st.integers(0, 9)), min_size=2, max_size=8), st.data())
def test_no_other_cut_has_a_lighter_heaviest_stage(segments, data):
    """Segments may share weights, as tied embeddings and looped layers do."""
    stored = [ir.val(f"w{n}", const_value=ir.tensor(np.zeros(n * n, np.uint8))) for n in range(10)]
    places = sorted(data.draw(st.sets(st.integers(1, len(segments) - 1))))
    count = data.draw(st.integers(1, len(places) + 1))

    def heaviest(starts):
        bounds = pairwise([*starts, len(segments)])
        return max(sum(n * n for n in set().union(*segments[a:b])) for a, b in bounds)

    starts = stages._balanced([{stored[n] for n in part} for part in segments], places, count)
    assert len(starts) == count and starts[0] == 0 and set(starts[1:]) <= set(places)
    assert heaviest(starts) == min(heaviest([0, *c]) for c in combinations(places, count - 1))


def test_each_stage_of_a_kept_cache_builds_into_an_engine(tmp_path, monkeypatch, caplog):
    """TensorRT-RTX builds here in TensorRT's place, from the ops' bodies as it takes no plugins."""
    rtx = needs.rtx()
    monkeypatch.setattr(bindings, "on_gpu", lambda: rtx)
    monkeypatch.setattr(gpu, "gpu_archs", lambda: ())
    monkeypatch.setattr(engine_file, "standard_version", lambda _: "10.16")
    monkeypatch.setattr("mhc_export.commands.package.plan_in", lambda *_, **__: None)
    monkeypatch.setattr(
        "mhc_export.commands.package.build_engine",
        lambda *paths, **options: mhc_export.engine(*paths, portable=True, **options),
    )
    caplog.set_level("INFO", "mhc_export")
    options = {"backend": "tensorrt", "archs": [needs.ARCH], "stages": 2, "conversations": 2}
    with pytest.raises(InputError, match="whose past starts at 0"):
        mhc_export.package(with_cache(), tmp_path, shapes=["past=1:64"], **options)
    shapes = ["seq=1:4:16", "past=0:8:64"]
    report = mhc_export.package(with_cache(), tmp_path, shapes=shapes, **options)
    for stage in report.stages:
        assert [path.name for path in (stage.folder / "1").iterdir()] == ["model.plan"]
    for sizes in ("batch=1 ", "total=1:12:80", "earlier_tokens_and_1=1:9:65"):
        assert caplog.text.count(sizes) == 2
