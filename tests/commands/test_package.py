"""`mhc-export package`. Each config.pbtxt is read with tritonclient's own schema."""

import importlib.util
import json
import runpy
import shlex
from functools import cache
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

import mhc_export
from mhc_export.cli.app import run
from mhc_export.codegen.libraries import plan_for
from mhc_export.codegen.parts.tensorrt import static_library
from mhc_export.codegen.plan import Target
from mhc_export.errors import InputError, UnavailableError
from mhc_export.runtimes import Backend, open_runner
from mhc_export.serving.pbtxt import Settings, config_text
from mhc_export.tensorrt import bindings
from tests import tensorrt_needs as needs
from tests.tensorrt_models import example, exported, with_data_file, written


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
    return written(tmp_path / "m.onnx", text, limits)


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
    needs.plugin_tools()
    (tmp_path / "given.engine").write_bytes(b"an engine")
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
    assert (report.folder / "1/model.plan").read_bytes() == b"an engine"
    static = static_library(plan_for(exported(), Target.TENSORRT, [needs.ARCH]))
    assert report.library.read_bytes() == static.read_bytes()
    assert report.command.endswith("--backend-config=tensorrt,plugins=/models/plain/libmhc_trt.so")


def test_the_engine_is_built_for_the_largest_batch(tmp_path, monkeypatch, caplog):
    """TensorRT-RTX builds here in TensorRT's place."""
    rtx = needs.rtx()
    monkeypatch.setattr("mhc_export.commands.engine.for_building", lambda *_: rtx)
    monkeypatch.setattr("mhc_export.commands.engine.gpu_archs", lambda: ())
    caplog.set_level("INFO", "mhc_export")
    model = negation(tmp_path, "batch, seq")
    report = mhc_export.package(
        model, tmp_path / "out", backend="tensorrt", max_batch_size=64, archs=[needs.ARCH]
    )
    assert "batch=1:1:64" in caplog.text and report.max_batch_size == 64
    assert [path.name for path in (report.folder / "1").iterdir()] == ["model.plan"]


def test_with_no_gpu_no_engine_is_built_and_nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(bindings, "gpu_archs", lambda: ())
    with pytest.raises(UnavailableError, match="TensorRT"):
        mhc_export.package(exported(), tmp_path, backend="tensorrt")
    assert not list(tmp_path.iterdir())


def test_cuda_runs_without_tf32_as_it_was_verified(tmp_path):
    config = config_of(mhc_export.package(negation(tmp_path, "4"), tmp_path, backend="cuda").folder)
    (provider,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert (provider.name, dict(provider.parameters)) == ("cuda", {"use_tf32": "0"})


def test_a_model_that_the_cpu_cannot_load_is_not_packaged(tmp_path):
    text = "(bfloat16[2, 2] x) => (bfloat16[2, 2] y) { y = MatMul (x, x) }"
    with pytest.raises(UnavailableError, match="MatMul"):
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
        ("batch", {"gpus": [0]}, "need --backend cuda"),
        ("batch", {"shapes": ["batch=2"]}, "need --backend tensorrt"),
        ("batch", {"name": "../up"}, "cannot name a model"),
        ("batch", {"served_from": "models"}, "not an absolute path"),
        ("batch", {"backend": "tensorrt", "served_from": "/a;b"}, "splits"),
        ("batch", {"backend": "tensorrt", "engine": "none.engine"}, "does not exist"),
        ("batch", {"backend": "tensorrt", "shapes": ["batch=1:2"], "max_batch_size": 4}, "1 to 2"),
    ],
)
def test_refusals(shape, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        mhc_export.package(negation(tmp_path, shape, {"batch": (1, 8)}), tmp_path / "o", **options)
    assert not (tmp_path / "o").exists()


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
    config = parsed(config_text(model, Settings("m", Backend.CPU, 0, 0, 1, (), text, {})))
    assert config.input[0].name == text and config.input[0].data_type
    assert list(config.model_operations.op_library_filename) == [text]
