"""`mhc-export package`. Each config.pbtxt is read with tritonclient's own schema."""

import importlib.util
import json
import runpy
import shlex
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

import mhc_export
from mhc_export.cli.app import run
from mhc_export.codegen.libraries import plan_for
from mhc_export.codegen.parts.tensorrt import static_library
from mhc_export.errors import InputError, UnavailableError
from mhc_export.onnx import batch_record, storage
from mhc_export.onnx.metadata import Key
from mhc_export.options import Target
from mhc_export.runtimes import Backend, open_runner
from mhc_export.serving.pbtxt import ServerSettings, config_text
from mhc_export.tensorrt import bindings, engine_file
from mhc_export.toolchain import gpu, tensorrt_headers
from tests import tensorrt_needs as needs
from tests.serving.models import COUNTING
from tests.tensorrt_models import example, exported, mixing, with_data_file, written


def engine_of(major, minor, mark=b"ftrt"):
    return mark + bytes(20) + bytes([major, minor]) + b"layers"


@cache
def schema():
    """Importing it by name would need gRPC."""
    found = importlib.util.find_spec("tritonclient") or pytest.skip("tritonclient is not installed")
    return runpy.run_path(str(Path(found.origin).parent / "grpc" / "model_config_pb2.py"))


def parsed(text):
    return text_format.Parse(text, schema()["ModelConfig"]())


def config_of(folder):
    return parsed((folder / "config.pbtxt").read_text())


def tensors(messages):
    return [(t.name, schema()["DataType"].Name(t.data_type), list(t.dims)) for t in messages]


def negation(tmp_path, shape, limits=None):
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ y = Neg (x) }}"
    model = storage.load(path := written(tmp_path / "m.onnx", text, limits))
    batch_record.write(model)
    storage.save(model, path)
    return path


def test_the_repository_holds_all_that_onnx_runtime_needs(tmp_path, capsys):
    model, out = with_data_file(tmp_path / "source" / "plain.onnx"), tmp_path / "my models"
    assert run(["package", str(model), "--out", str(out), "--instances", "2", "--json"]) == 0
    command = shlex.split(json.loads(capsys.readouterr().out)["command"])
    assert command == ["tritonserver", f"--model-repository={out}"]
    model.parent.rename(tmp_path / "gone")
    config = config_of(out / "plain")
    assert (config.name, config.backend, config.max_batch_size) == ("plain", "onnxruntime", 8)
    assert config.dynamic_batching.max_queue_delay_microseconds == 100
    assert tensors(config.input) == [("input_ids", "TYPE_INT64", [-1])]
    assert tensors(config.output) == [("output", "TYPE_FP32", [-1, 50])]
    (group,) = config.instance_group
    assert (group.count, group.kind) == (2, group.KIND_CPU)

    # As the server would: two requests, joined.
    (library,) = config.model_operations.op_library_filename
    served = open_runner(out / "plain/1/model.onnx", Backend.CPU, Path(library))
    stock, ids = open_runner(exported(), Backend.PORTABLE), example()[0].numpy()
    alone = [stock.run({"input_ids": row[None]})["output"][0] for row in ids]
    np.testing.assert_allclose(served.run({"input_ids": ids})["output"], alone, atol=1e-4)
    assert [path.name for path in out.iterdir()] == ["plain"]


def test_tensorrt_gets_the_engine_and_the_library_that_registers_itself(tmp_path):
    version = tensorrt_headers.version_in(needs.plugin_tools())
    (tmp_path / "given.engine").write_bytes(engine_of(*version))
    report = mhc_export.package(
        exported(),
        tmp_path / "repository",
        backend="tensorrt",
        engine=tmp_path / "given.engine",
        shapes=["batch=1:4:32", "seq=16"],
        archs=[needs.ARCH],
        gpus=[0, 2],
        served_from="/models",
    )
    config = config_of(report.folder)
    assert (config.backend, config.max_batch_size) == ("tensorrt", 32)
    assert tensors(config.input) == [("input_ids", "TYPE_INT64", [16])]
    (group,) = config.instance_group
    assert (group.kind, list(group.gpus)) == (group.KIND_GPU, [0, 2])
    assert not config.HasField("model_operations")
    assert (report.folder / "1/model.plan").read_bytes() == engine_of(*version)
    assert report.server == f"with TensorRT {version}" and "not tried" in report.notes[0]
    static = static_library(plan_for(exported(), Target.TENSORRT, [needs.ARCH]))
    assert report.library.read_bytes() == static.read_bytes()
    assert report.command.endswith("--backend-config=tensorrt,plugins=/models/plain/libmhc_trt.so")


def test_the_engine_is_built_for_the_largest_batch(tmp_path, monkeypatch, caplog):
    """TensorRT-RTX builds here in TensorRT's place."""
    rtx = needs.rtx()
    monkeypatch.setattr("mhc_export.commands.engine.for_building", lambda *_: rtx)
    monkeypatch.setattr(gpu, "gpu_archs", lambda: ())
    monkeypatch.setattr(bindings, "on_gpu", lambda: rtx)
    monkeypatch.setattr(engine_file, "standard_version", lambda _: "10.16")
    caplog.set_level("INFO", "mhc_export")
    model = negation(tmp_path, "batch, seq")
    report = mhc_export.package(
        model, tmp_path / "out", backend="tensorrt", max_batch_size=64, archs=[needs.ARCH]
    )
    assert "batch=1:1:64" in caplog.text and report.max_batch_size == 64
    assert [path.name for path in (report.folder / "1").iterdir()] == ["model.plan"]


def test_with_no_gpu_no_engine_is_built_and_nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(bindings, "gpu_archs", lambda: ())
    with pytest.raises(UnavailableError, match=r"TensorRT.*--backend cuda") as refusal:
        mhc_export.package(exported(), tmp_path, backend="tensorrt")
    assert "RTX" not in str(refusal.value)  # the server cannot load its engines
    assert not list(tmp_path.iterdir())


def test_cuda_runs_without_tf32_as_it_was_verified(tmp_path):
    config = config_of(mhc_export.package(negation(tmp_path, "4"), tmp_path, backend="cuda").folder)
    (provider,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (provider.name, dict(provider.parameters)) == ("cuda", {"use_tf32": "0"})


def test_a_model_that_the_cpu_cannot_load_is_not_packaged(tmp_path):
    text = "(bfloat16[2, 2] x) => (bfloat16[2, 2] y) { y = MatMul (x, x) }"
    with pytest.raises(UnavailableError, match=r"no kernel for MatMul .* --dtype fp32"):
        mhc_export.package(written(tmp_path / "m.onnx", text), tmp_path)
    assert not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    "shape, limits, asked, size, dims",
    [
        ("batch, 4", None, None, 8, [4]),
        ("batch, 4", {"batch": (1, 3)}, None, 3, [4]),
        ("batch, 4", {"batch": (2, None)}, None, 0, [-1, 4]),
        ("batch, 4", None, 0, 0, [-1, 4]),
        ("batch, batch", None, None, 0, [-1, -1]),
        ("seq, 4", None, None, 0, [-1, 4]),
        ("tokens, 4", None, 16, 16, [4]),
        ("2, 4", None, None, 0, [2, 4]),
        ("batch", None, None, 8, [1]),
    ],
)
def test_batching(shape, limits, asked, size, dims, tmp_path):
    model = negation(tmp_path, shape, limits)
    config = config_of(mhc_export.package(model, tmp_path, max_batch_size=asked).folder)
    assert (config.max_batch_size, list(config.input[0].dims)) == (size, dims)
    assert config.HasField("dynamic_batching") == bool(size)
    assert config.output[0].HasField("reshape") == (shape == "batch")


@pytest.mark.parametrize(
    "shape, options, cause",
    [
        ("2, 4", {"max_batch_size": 2}, "cannot be batched"),
        ("batch", {"max_batch_size": 9}, "batch = 1 to 8"),
        ("batch", {"max_batch_size": -1}, "--max-batch-size -1"),
        ("batch", {"instances": 0}, "--instances 0"),
        ("batch", {"queue_delay_us": -1}, "--queue-delay-us"),
        ("batch", {"stages": 0}, "--stages 0"),
        ("batch", {"stages": 2}, "at most 1, not 2"),
        ("batch", {"backend": "tensorrt", "engine": "e", "stages": 2}, "Leave out --engine"),
        ("batch", {"conversations": 2}, "Export it with --kv-cache"),
        ("batch", {"conversations": 2, "max_batch_size": 2}, "cannot join conversations"),
        ("batch", {"conversations": 2, "idle_seconds": 0}, "--idle-seconds 0"),
        ("batch", {"idle_seconds": 5}, "needs --conversations"),
        ("batch", {"gpus": [0]}, "need --backend cuda"),
        ("batch", {"shapes": ["batch=2"]}, "need --backend tensorrt"),
        ("batch", {"name": "../up"}, "cannot name a model"),
        ("batch", {"served_from": "models"}, "not an absolute path"),
        ("batch", {"backend": "tensorrt", "served_from": "/a;b"}, "splits"),
        ("batch", {"backend": "tensorrt", "engine": "none.engine"}, "cannot be read"),
        ("batch, 0", {}, "axis of size 0"),
        ("batch", {"backend": "tensorrt", "shapes": ["batch=1:2"], "max_batch_size": 4}, "1 to 2"),
    ],
)
def test_refusals(shape, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        mhc_export.package(negation(tmp_path, shape, {"batch": (1, 8)}), tmp_path / "o", **options)
    assert not (tmp_path / "o").exists()


def test_a_file_that_only_a_trial_vouches_for_is_not_batched(tmp_path):
    old = storage.load(exported())
    record = json.loads(old.metadata_props[Key.ROWS])
    del record["proven"]
    old.metadata_props[Key.ROWS.value] = json.dumps(record)
    storage.save(old, tmp_path / "old.onnx")
    for model in (tmp_path / "old.onnx", mixing(tmp_path / "m.onnx", axis=1)):
        report = mhc_export.package(model, tmp_path, backend="portable")
        assert not config_of(report.folder).HasField("dynamic_batching")
        assert report.max_batch_size == 0 and "not proven" in report.lines()[0]
    forced = mhc_export.package(model, tmp_path / "forced", max_batch_size=4)
    assert forced.max_batch_size == 4 and "WARNING" in forced.notes[0]


def test_a_record_holds_only_for_the_graph_that_it_was_proven_for(tmp_path):
    model = negation(tmp_path, "batch, seq, 4")
    rewritten = onnx.load(mixing(tmp_path / "other.onnx", axis=0))
    rewritten.metadata_props.extend(onnx.load(model).metadata_props)
    onnx.save(rewritten, model)
    assert mhc_export.package(model, tmp_path / "rewritten").max_batch_size == 0


def test_a_dynamically_quantised_export_is_not_batched(tmp_path):
    """It keeps export's record, and takes one scale for all rows."""
    from onnxruntime.quantization import quantize_dynamic

    assert batch_record.is_proven(storage.load(exported()))
    quantize_dynamic(exported(), tmp_path / "int8.onnx")
    report = mhc_export.package(tmp_path / "int8.onnx", tmp_path, backend="portable")
    assert report.max_batch_size == 0 and "not proven" in report.notes[0]


def test_an_exported_sequence_first_model_is_not_batched(tmp_path):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0).eval()
    path = mhc_export.export(layer, (torch.randn(5, 3, 8),), tmp_path / "m.onnx").path
    report = mhc_export.package(path, tmp_path)
    assert report.max_batch_size == 0 and "not proven" in report.notes[0]


def test_engines_that_the_server_cannot_load_are_refused(tmp_path):
    model, engine = negation(tmp_path, "batch, 4"), tmp_path / "m.engine"
    needs.rtx()
    mhc_export.engine(model, engine, portable=True, archs=[needs.ARCH])
    for content, cause in [
        (engine.read_bytes(), "built by TensorRT-RTX"),
        (engine_of(8, 6), "an older TensorRT"),
        (model.read_bytes(), "is not a TensorRT engine"),
        (b"ftrt", "is not a TensorRT engine"),
    ]:
        engine.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            mhc_export.package(model, tmp_path / "out", backend="tensorrt", engine=engine)
    assert not (tmp_path / "out").exists()


def test_plugins_for_another_major_version_than_the_engines_are_refused(tmp_path):
    major, engine = tensorrt_headers.version_in(needs.include()).major, tmp_path / "m.engine"
    engine.write_bytes(engine_of(major + 1, 0))
    with pytest.raises(InputError, match="--tensorrt-include"):
        mhc_export.package(exported(), tmp_path, backend="tensorrt", engine=engine)


def test_tensorrt_takes_no_scalars(tmp_path):
    model = written(tmp_path / "m.onnx", "(float x) => (float y) { y = Neg (x) }")
    with pytest.raises(InputError, match="'x' is a scalar"):
        mhc_export.package(model, tmp_path, backend="tensorrt")


def test_the_cuda_providers_limit_of_size_is_stated(tmp_path):
    text = "(float[batch, seq, seq] x) => (float[batch, seq, seq] y) { y = Softmax (x) }"
    model = written(tmp_path / "m.onnx", text)
    notes = mhc_export.package(model, tmp_path, backend="cuda", max_batch_size=8).notes
    assert "within batch=8 seq=16383." in notes[1]  # 8 · 16384² is 2³¹
    with pytest.raises(InputError, match=r"'\w' of shape \[8, 268435456\] has 2³¹"):
        model = negation(tmp_path, "batch, 268435456")
        mhc_export.package(model, tmp_path / "out", backend="cuda", max_batch_size=8)


@pytest.mark.parametrize("axis", ["seq", "Min(2*seq, 4*floor(seq/4) + (seq//99999))"])
def test_a_file_for_the_cuda_provider_refuses_sizes_that_it_cannot_index(tmp_path, axis):
    text = """(float[batch, seq] x) => (float[batch, seq] y)
        <float[batch, seq, seq, 1048576] large> { large = Neg (x) y = Neg (large) }"""
    model = ir.load(written(tmp_path / "m.onnx", text))
    # Only the declared shape is large, so the test needs no memory.
    model.graph[0].outputs[0].shape = ir.Shape(["batch", "seq", axis, 1 << 20])
    ir.save(model, tmp_path / "m.onnx")
    folder = mhc_export.package(tmp_path / "m.onnx", tmp_path / "out", backend="cuda").folder
    packaged = ir.load(folder / "1" / "model.onnx")
    packaged.graph[-1].inputs[0].shape = None
    ir.save(packaged, tmp_path / "small.onnx")
    runner = open_runner(tmp_path / "small.onnx", Backend.PORTABLE)
    for shape in ((1, 44), (7, 16)):
        assert (runner.run({"x": np.ones(shape, np.float32)})["y"] == 1).all()
    for shape in ((1, 48), (8, 16)):  # 8 · 16² · 2²⁰ is 2³¹
        with pytest.raises(InputError):
            runner.run({"x": np.ones(shape, np.float32)})


def test_each_stage_gets_gpus_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("mhc_export.commands.package.plan_in", lambda *_, **__: None)  # no nvcc
    for name, gpus, expected in [("a", (), [[0], [1]]), ("b", (4, 5, 6, 7), [[4, 6], [5, 7]])]:
        report = mhc_export.package(
            exported(), tmp_path, backend="cuda", name=name, stages=2, gpus=gpus
        )
        configs = [config_of(stage.folder) for stage in report.stages]
        assert [list(config.instance_group[0].gpus) for config in configs] == expected
        steps = config_of(report.folder).ensemble_scheduling.step
        assert [step.model_name for step in steps] == [f"{name}_stage1", f"{name}_stage2"]
    with pytest.raises(InputError, match="2 stages cannot share 3 GPUs"):
        mhc_export.package(exported(), tmp_path, backend="cuda", stages=2, gpus=(0, 1, 2))


def test_a_model_too_large_for_the_gpu_is_refused_with_the_stages_that_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("mhc_export.commands.package.plan_in", lambda *_, **__: None)  # no nvcc
    memory = int(0.7 * storage.weight_bytes(storage.load(exported())))
    monkeypatch.setattr(gpu, "largest_memory", lambda _: memory)
    for backend in ("cuda", "tensorrt"):
        with pytest.raises(InputError, match="--stages 2"):
            mhc_export.package(exported(), tmp_path, backend=backend)
    assert not list(tmp_path.iterdir())
    assert mhc_export.package(exported(), tmp_path, backend="cuda", stages=2).stages


def test_a_kept_cache_on_cuda_is_the_state_of_a_stage_that_joins_no_requests(tmp_path):
    model = written(tmp_path / "m.onnx", COUNTING)
    report = mhc_export.package(model, tmp_path, backend="cuda", conversations=5, idle_seconds=9)
    assert tensors(config_of(report.folder).input) == [
        ("input_ids", "TYPE_INT64", [1, -1]),
        ("attention_mask", "TYPE_INT64", [1, -1]),
    ]
    (config,) = (config_of(stage.folder) for stage in report.stages)
    assert config.max_batch_size == 0 and not config.instance_group[0].gpus
    sequences = config.sequence_batching
    assert sequences.oldest.max_candidate_sequences == 5
    assert sequences.max_sequence_idle_microseconds == 9_000_000
    assert [list(state.dims) for state in sequences.state] == [[1, 1], [1, -1], [-1]]


def test_a_stage_never_replaces_a_model(tmp_path):
    (tmp_path / "plain_stage2").mkdir()
    with pytest.raises(InputError, match="plain_stage2: exists already"):
        mhc_export.package(exported(), tmp_path, stages=2)
    assert [path.name for path in tmp_path.iterdir()] == ["plain_stage2"]


def test_a_repository_gains_models_and_loses_none(tmp_path):
    model, out = negation(tmp_path, "batch, 4"), tmp_path / "out"
    first = mhc_export.package(model, out).folder
    (first / "config.pbtxt").write_text("edited")
    with pytest.raises(InputError, match="exists already"):
        mhc_export.package(model, out)
    assert config_of(mhc_export.package(model, out, name="second").folder).name == "second"
    assert (first / "config.pbtxt").read_text() == "edited"


@given(st.text(min_size=1), st.sampled_from(["BFLOAT16", "FLOAT16", "DOUBLE", "BOOL", "UINT8"]))
def test_names_and_paths_stay_text(text, dtype):
    value = ir.val(text, ir.DataType[dtype], [3])
    model = ir.Model(ir.Graph([value], [value], nodes=[]), ir_version=10)
    config = parsed(config_text(model, ServerSettings("m", Backend.CPU, 0, 1, (), text)))
    assert config.input[0].name == text and config.input[0].data_type
    assert list(config.model_operations.op_library_filename) == [text]
