"""The TensorRT backend's own logic, over stand-ins. test_on_gpu.py has the real thing."""

import gc

import numpy as np
import pytest
import torch

import mhc_export
from examples.small_model import plain_model
from mhc_export.cli.app import run
from mhc_export.errors import InputError, UnavailableError
from mhc_export.onnx import nodes, storage
from mhc_export.parity.cases import make_inputs
from mhc_export.runtimes import Backend, open_runner, tensorrt_runner
from mhc_export.spec import OPS, DType, Size, Spec
from mhc_export.tensorrt import bindings, device
from mhc_export.tensors import to_numpy, to_torch
from testkit.problems import BOUNDARY, failures
from tests import tensorrt_needs as needs
from tests.runtimes import stand_ins
from tests.tensorrt_models import example, exported

SPEC = Spec(OPS[BOUNDARY], Size(2, 6, DType.BF16))


@pytest.fixture
def driver(monkeypatch):
    fake = stand_ins.Driver(pytest.importorskip("cuda.bindings.driver"))
    fake.built = []
    monkeypatch.setattr(device, "driver", lambda: fake)
    monkeypatch.setattr(tensorrt_runner, "on_gpu", needs.rtx)
    monkeypatch.setattr(tensorrt_runner, "Network", stand_ins.network_type(fake, fake.built))
    monkeypatch.setattr(tensorrt_runner, "deserialize", lambda bindings, engine, *_: engine)
    monkeypatch.setattr(tensorrt_runner.plugins, "library_for", lambda *_: None)
    return fake


@pytest.fixture
def runner(driver, tmp_path):
    storage.save(nodes.site_model(SPEC), tmp_path / "site.onnx")
    return open_runner(tmp_path / "site.onnx", Backend.TENSORRT)


def feeds(inputs):
    return {slot.value: to_numpy(tensor) for slot, tensor in inputs.items()}


def test_the_stand_ins_have_only_what_the_real_bindings_have():
    trt, real = needs.rtx().trt, pytest.importorskip("cuda.bindings.driver")
    pairs = {
        stand_ins.Driver: real,
        stand_ins.Engine: trt.ICudaEngine,
        stand_ins.Context: trt.IExecutionContext,
    }
    for fake, original in pairs.items():
        assert {name for name in vars(fake) if not name.startswith("_")} <= set(dir(original))


def test_an_engine_is_built_again_only_for_sizes_outside_it(runner, driver):
    for tokens, engines in [(3, 1), (1, 1), (900, 1), (1500, 2), (3, 2)]:
        inputs = make_inputs(SPEC, (tokens,))
        strided = {name: np.asfortranarray(array) for name, array in feeds(inputs).items()}
        results = runner.run(strided)
        outputs = {slot: to_torch(results[slot.value]) for slot in SPEC.op.outputs}
        assert failures(SPEC, inputs, outputs) == []
        assert len(driver.built) == engines
    gc.collect()
    assert not driver.memory


def test_timing_replays_a_graph_of_an_engine_tuned_for_the_size(runner, driver):
    repeat = runner.prepare(feeds(make_inputs(SPEC, (7,))))
    gc.collect()
    repeat(3)
    assert driver.replays == 3
    assert driver.built[-1].profile["x"][1] == [7, 6]


def test_feeds_of_another_dtype_are_refused(runner):
    given = feeds(make_inputs(SPEC, (2,)))
    with pytest.raises(InputError, match="x is float32, not bfloat16"):
        runner.run(given | {"x": given["x"].astype(np.float32)})


def test_verify_shows_the_backends_side_by_side(driver, tmp_path, capsys):
    torch.export.save(torch.export.export(plain_model(), example()), tmp_path / "plain.pt2")
    mhc_export.export(tmp_path / "plain.pt2", None, tmp_path / "plain.onnx")
    command = ["verify", str(tmp_path / "plain.pt2"), str(tmp_path / "plain.onnx")]
    assert run([*command, "--backend", "portable", "--backend", "tensorrt"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert any(
        all(word in line for word in ("PyTorch", "ONNX Runtime", "TensorRT")) for line in lines
    )
    assert sum(line.count(" ok ") == 3 for line in lines) == 3
    assert driver.built


def test_bench_times_the_backend(driver):
    command = ["bench", "--backend", "tensorrt", "-M", "2", "-H", "8", "-T", "3"]
    assert run([*command, "--seconds", "0.01", "--peer", "portable"]) == 0
    assert driver.replays and len(driver.built) == 2


def test_with_no_gpu_the_backend_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(bindings, "gpu_archs", lambda: ())
    with pytest.raises(UnavailableError, match="TensorRT"):
        mhc_export.verify(plain_model(), exported(), example(), backends=["tensorrt"])
    assert run(["bench", "--backend", "tensorrt", "-M", "2", "-H", "8", "-T", "1"]) == 3
    assert "TensorRT" in capsys.readouterr().err
