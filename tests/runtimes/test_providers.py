"""Which providers load a file, on a machine with no GPU."""

import pytest

from mhc_export.onnx import storage
from mhc_export.runtimes import providers
from mhc_export.toolchain import gpu
from tests.tensorrt_models import with_data_file, written


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "gpu_archs", lambda: ())


def test_large_weights_are_not_read_and_an_untried_provider_is_no_pass(tmp_path):
    path = with_data_file(tmp_path / "m.onnx")
    skeleton = providers._without_weights(storage.load(path))
    assert len(skeleton) < storage.weight_bytes(storage.load(path))
    cpu, cuda = providers.loadable(path)
    assert (cpu.loads, cuda.loads) == (True, None) and "not tried" in str(cuda)


def test_a_missing_kernel_is_named(tmp_path):
    path = written(tmp_path / "m.onnx", "(bfloat16[2] x) => (bool[2] y) { [a] y = Greater (x, x) }")
    cpu, _ = providers.loadable(path)
    assert cpu.loads is False and "no kernel for Greater" in str(cpu) and "'a'" in str(cpu)
