"""Every node is left with element types that the CUDA provider has a kernel for."""

import onnx_ir as ir
import pytest
import torch
from torch.nn import functional as F

from mhc_export.onnx.builder import OPSET
from mhc_export.translator import carriers
from testkit import kernel_types
from testkit.cuda_provider import placement, rig
from testkit.translating import Translated, assert_same
from tests import tensorrt_needs as needs


@pytest.fixture(scope="module", params=rig.VERSIONS)
def version(request):
    with needs.skipping():
        rig.environment(request.param)
    return request.param


def comparisons(x):
    """Its bf16 steps are exact, so that the file can be compared where bf16 has no arithmetic."""
    narrow = x.bfloat16()
    largest = narrow.amax(-1, keepdim=True)
    chosen = torch.where(narrow > largest.floor(), narrow == largest, narrow <= narrow.ceil())
    counts = F.pad(chosen.repeat(1, 2, 1).cumsum(1), (0, 0, 1, 0))
    return counts // 3, F.pad(narrow, (1, 1)).float(), narrow.argmax(-1)


@pytest.fixture(scope="module")
def file():
    return Translated(comparisons, [torch.randn(2, 12, 40)], [("batch", "seq", 40)])


def test_the_casts_change_no_result(file):
    x = torch.randn(3, 7, 40)
    assert_same(file(x), comparisons(x), tolerance=0)


def norm(x, weight=torch.linspace(1, 2, 40).bfloat16()):  # noqa: B008
    wide = (x.bfloat16() + 1).float()
    return weight * (wide / (wide.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt()).bfloat16()


def test_nothing_but_sizes_leaves_the_device(file, version, tmp_path):
    paths = [tmp_path / "comparisons.onnx", tmp_path / "norm.onnx"]
    ir.save(file.model, paths[0])
    ir.save(Translated(norm, [torch.randn(2, 40)], [("batch", 40)]).model, paths[1])
    for placed in placement.of(paths, version):
        assert (placed.error, placed.large_copies) == (None, [])


def test_the_lists_agree_with_the_providers_kernels(version):
    carried = {op: wider for (op, _), wider in carriers.CARRIERS.items() if op != "DFT"}
    lacking = kernel_types.lacking([*carriers.TAKE_BF16, *carried, "Greater"], OPSET, version)
    assert not [op for op in carriers.TAKE_BF16 if "BFLOAT16" in lacking[op]]
    assert not [op for op, wider in carried.items() if wider.name in lacking[op]]
    assert "BOOL" in lacking["Where"] or "BFLOAT16" in lacking["Greater"], "the probe finds nothing"
