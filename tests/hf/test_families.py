"""Released families, from a folder to ONNX Runtime."""

import json

import onnx
import pytest
import torch

from mhc_export import export, verify
from mhc_export.cli.app import run
from mhc_export.options import LoadOptions
from testkit import tiny_hf
from tests.hf.folders import saved
from tests.onnx.running import assert_close, first_output, session

# Every length up to twice the window, then both sides of each chunk of 64 tokens.
LENGTHS = (*range(1, 2 * tiny_hf.WINDOW + 3), 63, 64, 65, 127, 128, 129, 200)


def assert_right_at_every_length(opened, model):
    for length in LENGTHS:
        inputs = tiny_hf.tokens(1 + length % 3, length, padding=("left", "right")[length % 2])
        with torch.no_grad():
            assert_close(first_output(opened, *inputs), model(*inputs).logits)


def test_deepseek_v4_through_export_kernels_and_verify(tmp_path, capsys):
    model = tiny_hf.deepseek_v4()
    folder = saved(model, tmp_path / "tiny modèle", max_shard_size="60KB")
    path, kernels = tmp_path / "model.onnx", tmp_path / "kernels é"
    assert run([str(folder), "--strict", "--out", str(path)]) == 0
    assert "Valid sizes: batch 1 or more; seq 1 or more\n" in capsys.readouterr().out

    graph = onnx.load(path).graph
    assert [entry.name for entry in graph.input] == ["input_ids", "attention_mask"]
    assert graph.output[0].name == "logits"
    assert sum(node.domain == "mhc" for node in graph.node) == 2 * 3 + 1
    weights = {name for name in model.state_dict() if "hc" in name}
    assert {node.domain for node in graph.node if weights.intersection(node.input)} == {"mhc"}

    assert run(["kernels", str(path), "--target", "cpu", "--out", str(kernels)]) == 0
    assert_right_at_every_length(session(path, kernels / "libmhc_ort.so"), model)
    capsys.readouterr()
    assert run(["verify", str(folder), str(path), "--library", str(kernels), "--json"]) == 0
    checks = json.loads(capsys.readouterr().out)["backends"]
    assert [check["backend"] for check in checks] == ["portable", "cpu"]
    for check in checks:
        assert len(check["sites"]) == 7
        assert {each["outcome"] for each in check["whole"]["runs"]} == {"passed"}


@pytest.mark.parametrize("family", ["hy_v4", "glm5_next"])
def test_right_at_every_length(family, tmp_path):
    model = tiny_hf.FAMILIES[family](hc_sinkhorn_iters=3)
    report = export(saved(model, tmp_path / "model"), None, tmp_path / "model.onnx", strict=True)
    assert len(report.sites) == 2 * 2 + 1 and report.independent_rows
    assert (report.ranges, report.conditions) == ({"batch": (1, None), "seq": (1, None)}, ())
    assert_right_at_every_length(session(report.path), model)


def test_a_bf16_folder_keeps_its_dtype_and_passes_with_kernels(tmp_path):
    model = tiny_hf.glm5_next(dtype=torch.bfloat16, hc_sinkhorn_iters=3)
    folder = saved(model, tmp_path / "model")
    report = export(folder, None, tmp_path / "model.onnx", strict=True)
    assert onnx.load(report.path).graph.output[0].type.tensor_type.elem_type == 16
    assert {each.outcome for each in report.whole.runs} == {"passed"}
    checked = verify(folder, report.path, backends=["cpu"])
    assert checked.passed and {each.outcome for each in checked.backends[0].whole.runs} == {
        "passed"
    }


def test_deepseek_v4_in_fp16(tmp_path):
    folder = saved(tiny_hf.deepseek_v4(1, hc_sinkhorn_iters=2), tmp_path / "model")
    report = export(folder, None, tmp_path / "model.onnx", LoadOptions(dtype="fp16"))
    assert {each.outcome for each in report.whole.runs} == {"passed"}
    logits = first_output(session(report.path), *tiny_hf.tokens(2, 9))
    assert logits.dtype is torch.float16 and logits.isfinite().all()
