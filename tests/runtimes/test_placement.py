"""Every family and dtype loads in the real CUDA provider, and only sizes leave the device."""

import json
import re
from pathlib import Path

import pytest
import torch

import mhc_export
from mhc_export.onnx import storage
from mhc_export.options import LoadOptions
from testkit import tiny_hf
from testkit.cuda_provider import placement, rig
from testkit.packed_hf import write_packed
from tests import tensorrt_needs as needs
from tests.hf.folders import saved
from tests.runtimes.provider_client import GENERATED, SIZES
from tests.shared_files import family_with_cache
from tests.tensorrt_models import exported, written

# Each export takes seconds, so only the released dtype goes both with and without a cache.
FORMS = [("bfloat16", False), ("bfloat16", True), ("float16", False), ("float32", True)]
# These take the fp32 file that the tests of `engine` build. DeepSeek V4's has 256 experts, whose
# counts of tokens go to the host, and are too many to pass for sizes.
SHARED = ("hy_v4", "glm5_next")


@pytest.fixture(scope="module")
def library():
    with needs.skipping():
        for version in rig.VERSIONS:
            rig.environment(version)
    return rig.emulated_library(SIZES, GENERATED)


@pytest.mark.parametrize("family", tiny_hf.FAMILIES)
def test_a_family_stays_on_the_device(family, library, tmp_path):
    files = []
    for dtype, cache in FORMS:
        if (dtype, cache) == ("float32", True) and family in SHARED:
            files.append(family_with_cache(family))
            continue
        model = tiny_hf.FAMILIES[family](2, dtype=getattr(torch, dtype), hc_sinkhorn_iters=1)
        folder = saved(model, tmp_path / f"{dtype}{'-cache' * cache}")
        options = LoadOptions(kv_cache=cache)
        files.append(mhc_export.export(folder, None, f"{folder}.onnx", options, check=False).path)
    for version in rig.VERSIONS:
        placed = placement.of(files, version, library, try_graph=False)
        for file, found in zip(files, placed, strict=True):
            assert (found.error, found.large_copies) == (None, []), (version, file.name)
            assert found.mhc_nodes >= 5


def test_packed_weights_are_widened_on_the_device(library, tmp_path):
    sizes = {"moe_intermediate_size": 32, "layer_types": ["sliding_attention"]}
    model = tiny_hf.deepseek_v4(1, hc_sinkhorn_iters=1, **sizes)
    folder = write_packed(tmp_path / "m", type(model), model.config, block=(4, 8))
    path = mhc_export.export(folder, None, tmp_path / "m.onnx", check=False).path
    for version in rig.VERSIONS:
        (found,) = placement.of([path], version, library, try_graph=False)
        assert (found.error, found.large_copies) == (None, []), version


def test_a_step_with_packed_experts_can_be_a_cuda_graph(library, tmp_path, monkeypatch):
    monkeypatch.setattr("mhc_export.codegen.build.library", lambda plan: library)
    sizes = {"moe_intermediate_size": 32, "layer_types": ["compressed_sparse_attention"]}
    model = tiny_hf.deepseek_v4(1, hc_sinkhorn_iters=1, **sizes)
    folder = write_packed(tmp_path / "m", type(model), model.config, block=(16, 16))
    settings = {"check": False, "target": "cuda", "archs": ["sm_90"]}
    options = LoadOptions(kv_cache=True)
    report = mhc_export.export(folder, None, tmp_path / "m.onnx", options, **settings)
    assert report.standard_form_only == ("MatMulBlockQuantizedFp8Weight", "QMoE")
    names = [node.name for node in storage.load(report.path).graph]
    assert any(re.search(r"needs batch\*seq <= \d+ \(for CUDA\)", name) for name in names)
    steps = rig.run([Path(__file__).with_name("step_client.py"), report.path, library])
    assert steps.returncode == 0, steps.stderr
    counts = json.loads(steps.stdout)
    assert (counts["captures"], counts["replays"], counts["bytes_to_host"]) == (1, 5, 0)
    (oldest,) = placement.of([report.path], "oldest", library)
    assert oldest.error  # its experts compute another activation


@pytest.mark.parametrize("version", rig.VERSIONS)
def test_a_dense_model_can_be_a_cuda_graph_but_only_with_our_kernels(version, library):
    (ours,), (stock,) = (placement.of([exported()], version, given) for given in (library, None))
    assert (ours.error, ours.graph_refusal, ours.copies, ours.mhc_nodes) == (None, None, [], 3)
    assert stock.error is None and "control flow" in stock.graph_refusal


def test_a_dense_decoders_step_can_be_a_cuda_graph(library, tmp_path):
    folder, options = saved(tiny_hf.decoder(depth=1), tmp_path / "m"), LoadOptions(kv_cache=True)
    path = mhc_export.export(folder, None, tmp_path / "m.onnx", options, check=False).path
    for version in rig.VERSIONS:
        assert placement.of([path], version) == [placement.Placement()]


def test_a_round_trip_through_the_host_is_seen(library, tmp_path):
    text = """(float[n, 3, 3] x) => (float[n] y) <float[n, 3, 3] a, float[n] b> {
        a = Neg (x)
        b = Det (a)
        y = Neg (b) }"""
    (found,) = placement.of([written(tmp_path / "m.onnx", text)])
    assert len(found.large_copies) == 2 and found.graph_refusal
