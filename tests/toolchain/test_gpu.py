"""Whether a model fits this machine's GPUs, over a stand-in for the driver."""

from pathlib import Path

import pytest

from mhc_export.errors import InputError
from mhc_export.toolchain import gpu

GB = 10**9


class Driver:
    """An L4 and an H100."""

    def cuDeviceGetCount(self, count):
        count._obj.value = 2

    def cuDeviceGet(self, device, ordinal):
        device._obj.value = ordinal

    def cuDeviceGetAttribute(self, value, attribute, device):
        value._obj.value = [(8, 9), (9, 0)][device.value][attribute - 75]

    def cuDeviceTotalMem_v2(self, memory, device):
        memory._obj.value = [24 * GB, 80 * GB][device]


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    monkeypatch.setattr(gpu, "_driver", Driver)


@pytest.mark.parametrize(
    "stages, archs", [([80], ()), ([24], (89,)), ([60] * 3, ()), ([999], (100,))]
)
def test_what_fits_or_is_for_another_machine_passes(stages, archs):
    gpu.require_room(Path("m.onnx"), [size * GB for size in stages], archs)


@pytest.mark.parametrize(
    "stages, archs, needed", [([160], (), 3), ([160], (89,), 9), ([81], (90,), 2), ([81, 9], (), 3)]
)
def test_what_cannot_fit_is_refused_with_the_stages_that_would(stages, archs, needed):
    with pytest.raises(InputError, match=rf"m\.onnx: .*{stages[0]}\.0 GB.*--stages {needed}`"):
        gpu.require_room(Path("m.onnx"), [size * GB for size in stages], archs)
