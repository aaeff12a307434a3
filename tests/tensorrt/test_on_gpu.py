"""TensorRT engines and ONNX Runtime's CUDA provider against PyTorch. These need a GPU."""

import subprocess
import sys

import pytest

import mhc_export
from examples.small_model import plain_model
from mhc_export.codegen import build
from mhc_export.codegen.plan import Plan
from mhc_export.onnx import nodes, storage
from mhc_export.options import LoadOptions, Target
from mhc_export.runtimes import Backend, open_runner
from mhc_export.spec import DType, Size
from mhc_export.tensorrt import bindings
from mhc_export.tensors import to_numpy, to_torch
from testkit.problems import FAMILIES, FAULTS, Problem, failures, same_bits
from tests import tensorrt_needs as needs
from tests.tensorrt_models import example, exported

SIZES = (Size(4, 4096, DType.BF16), Size(4, 7168, DType.FP16), Size(3, 101, DType.FP32))
PROBLEMS = {name: Problem(op=name) for name in FAMILIES} | FAULTS
_FRESH = """import sys
from mhc_export.tensorrt.loading import load_engine
engine = load_engine(*sys.argv[1:])
assert engine.create_execution_context() is not None
print(engine.get_tensor_profile_shape("input_ids", 0)[2])"""


def require(backend):
    needs.gpu()
    with needs.skipping():
        if backend is Backend.TENSORRT:
            bindings.on_gpu()
            needs.plugin_tools()
        else:
            open_runner(exported(), backend)
    return backend


@pytest.fixture(scope="module", params=[Backend.TENSORRT, Backend.CUDA])
def backend(request):
    return require(request.param)


def check(report):
    assert report.passed, report.failure
    (result,) = report.backends
    assert result.sites and not result.whole.skipped


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_single_ops(backend, size, tmp_path):
    library = build.library(Plan(Target(backend.value), (size,)))
    for name, problem in PROBLEMS.items():
        storage.save(nodes.site_model(problem.make(size, 1)[0]), tmp_path / "site.onnx")
        runner = open_runner(tmp_path / "site.onnx", backend, library)
        for tokens in (37, 1, 300, 0):
            spec, inputs = problem.make(size, tokens)
            feeds = {slot.value: to_numpy(tensor) for slot, tensor in inputs.items()}
            first, second = (
                {slot: to_torch(results[slot.value]) for slot in spec.op.outputs}
                for results in (runner.run(feeds), runner.run(feeds))
            )
            assert failures(spec, inputs, first) == [], (name, tokens)
            assert same_bits(first, second), (name, tokens)


@pytest.mark.parametrize("dtype", list(DType))
def test_a_plain_model(backend, dtype, tmp_path):
    model, path = plain_model(h=256), tmp_path / "plain.onnx"
    mhc_export.export(model, example(), path, LoadOptions(dtype=dtype))
    check(mhc_export.verify(model, path, example(), backends=[backend]))


@pytest.mark.parametrize("family", ["deepseek_v4", "hy_v4", "glm5_next"])
def test_tiny_transformers(backend, family, tmp_path):
    model = pytest.importorskip("testkit.tiny_hf").FAMILIES[family]()
    mhc_export.export(model, None, tmp_path / "model.onnx")
    check(mhc_export.verify(model, tmp_path / "model.onnx", backends=[backend]))


def test_an_engine_with_plugins_loads_in_a_fresh_process_and_only_with_them(tmp_path):
    require(Backend.TENSORRT)
    report = mhc_export.engine(exported(), tmp_path / "plain.engine", shapes=["seq=1:77"])
    assert report.plugin_layers == 3 and report.loaded
    command = [sys.executable, "-c", _FRESH, report.path]
    assert "77" in subprocess.check_output([*command, report.library], text=True)
    assert (
        "cannot load the engine" in subprocess.run(command, capture_output=True, text=True).stderr
    )
