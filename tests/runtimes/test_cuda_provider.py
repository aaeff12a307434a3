"""ONNX Runtime's real CUDA provider, on its installed and its oldest version, with no GPU.

Our adapter is real, and our kernels are emulated. See testkit/cuda_provider/rig.py.
"""

import json
from pathlib import Path

import pytest

from testkit.cuda_provider import rig
from tests import tensorrt_needs as needs
from tests.runtimes.provider_client import GENERATED, SIZES


@pytest.fixture(scope="module", params=rig.VERSIONS)
def version(request):
    with needs.skipping():
        rig.environment(request.param)
    return request.param


@pytest.fixture(scope="module")
def library():
    return rig.emulated_library(SIZES, GENERATED)


@pytest.fixture(scope="module")
def seen(version, library, tmp_path_factory):
    client = Path(__file__).with_name("provider_client.py")
    result = rig.run([client, library, tmp_path_factory.mktemp(version)], version)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_each_dtype_and_a_generated_op_match_the_reference(seen):
    assert list(seen["single_ops"].values()) == [[]] * 8


def test_verify_passes_on_the_device(seen):
    verified = seen["verified"]
    assert verified["passed"], verified["failure"]
    assert verified["bytes_to_host"] and not verified["kernels"]  # the provider's do nothing here


def test_bench_replays_a_cuda_graph_for_each_size(seen):
    benched = seen["benched"]
    assert benched["timed"] == [["ours", "portable"]] * 2
    # Only ours: the portable body's Sinkhorn is a Loop.
    assert benched["captures"] == 2 < benched["replays"]


def test_a_graph_with_control_flow_is_timed_without_capture_and_says_so(seen):
    timed = seen["without_graph"]
    assert "is no CUDA graph" in timed["warnings"][0] and "control flow" in timed["warnings"][0]
    assert (timed["kernels"], timed["replays"]) == (3, 0)


def test_tensors_that_the_kernels_cannot_index_are_refused(seen, version):
    refusals = seen["large_tensors"]
    assert refusals["short"] is None and "[46341, 46341] has 2³¹" in refusals["long"]
    assert ("'table'" in (refusals["table"] or "")) == (version == "oldest")


def test_a_missing_kernel_is_found_before_a_file_is_packaged(seen):
    loading = seen["loading"]
    assert loading["loads"] == [[False, True], [False, False]] and loading["notes"] == []
    assert loading["refusal"].startswith("UnsupportedOp") and "Greater" in loading["refusal"]


def test_a_driver_older_than_the_providers_cuda_is_refused(seen):
    assert "supports CUDA 11.8 at most" in seen["old_driver"]
