"""Runs the code of docs/recipes.md as it stands there, and judges the files that it writes."""

import re
import shutil
from pathlib import Path

import onnx_ir as ir
import pytest
import torch

from examples.small_model import plain_model
from mhc_export import export, verify
from mhc_export.cli.app import run
from mhc_export.onnx import storage
from mhc_export.onnx.inlining import inline
from mhc_export.onnx.nodes import mhc_nodes
from testkit import tiny_hf
from tests.onnx.running import IDS, assert_close, first_output, session

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
MODEL = plain_model(h=128, depth=1, rounds=2)


def follow(heading):
    """Run the code under `heading`, and return the names that it defines."""
    names = {}
    exec(re.search(rf"## {heading}.*?```python\n(.*?)```", PAGE, re.S)[1], names)
    return names


def gate_weights(model):
    inputs = (value for node in mhc_nodes(model) for value in node.inputs)
    return {v.name: v.const_value.tobytes() for v in inputs if v.is_initializer()}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return export(MODEL, IDS, tmp_path_factory.mktemp("recipes") / "model.onnx").path


@pytest.fixture(autouse=True)
def folder(exported, tmp_path, monkeypatch):
    shutil.copy(exported, tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("heading", "file", "bits", "tolerance"),
    [
        ("int8", "int8.onnx", 8, 0.2),
        ("4 bits", "int4.onnx", 4, 0.6),
        ("fp16", "fp16.onnx", 16, 0.01),
        ("Simplifying", "simple.onnx", 32, None),
    ],
)
def test_matrices_shrink_and_the_mhc_nodes_stay(exported, heading, file, bits, tolerance):
    follow(heading)
    before, after = storage.load(exported), storage.load(Path(file))
    assert gate_weights(after) == gate_weights(before) != {}
    matrices = 4 * (MODEL.blocks[0].linear.weight.numel() + MODEL.out.weight.numel())
    saved = storage.weight_bytes(before) - storage.weight_bytes(after)
    assert saved >= 0.95 * matrices * (1 - bits / 32)

    report = verify(MODEL, file, IDS, backends=["portable"], tolerance=tolerance)
    assert report.passed and not report.notes, (report.failure, report.notes)


def test_an_optimised_model_keeps_its_nodes_for_the_library(exported):
    assert run(["kernels", "model.onnx", "--target", "cpu", "--out", "kernels"]) == 0
    follow("Saving an optimised model")
    assert gate_weights(ir.load("optimised.onnx")) == gate_weights(ir.load(exported))
    assert verify(MODEL, "optimised.onnx", IDS, library="kernels").passed


def test_an_inlined_model_is_right_in_openvino():
    pytest.importorskip("openvino")
    model = ir.load(export(MODEL, IDS, "inlined.onnx", inline=True).path)
    assert not model.functions and list(model.opset_imports) == [""]
    compiled = follow("OpenVINO")["compiled"]
    for ids in (IDS, IDS[:1, :1], IDS.repeat(3, 5)):
        assert_close(torch.from_numpy(compiled(ids.numpy())[0]), MODEL(ids))


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    model = tiny_hf.deepseek_v4(2, h=64, moe_intermediate_size=64)
    return model, export(model, None, tmp_path_factory.mktemp("deepseek") / "model.onnx").path


@pytest.mark.parametrize(("heading", "file"), [("int8", "int8.onnx"), ("4 bits", "int4.onnx")])
def test_experts_are_quantised_too(deepseek, heading, file):
    model, path = deepseek
    shutil.copy(path, ".")
    follow(heading)
    stored = ir.load(file).graph.initializers
    experts = [v for name, v in stored.items() if ".experts." in name and v.const_value.size > 999]
    assert len(experts) == 2 * 2 * 4 and all(v.dtype.is_integer() for v in experts)
    for length in (1, 9):  # one token leaves half of the experts with no rows
        inputs = tiny_hf.tokens(1, length)
        got, expected = first_output(session(file), *inputs), model(*inputs).logits
        assert torch.cosine_similarity(got, expected, -1).median() > 0.9


def test_deepseek_v4_is_right_in_openvino(deepseek):
    pytest.importorskip("openvino")
    model, path = deepseek
    inline(file := ir.load(path))
    ir.save(file, "inlined.onnx")
    compiled = follow("OpenVINO")["compiled"]
    for inputs in (tiny_hf.tokens(2, 20), tiny_hf.tokens(1, 1)):
        got = compiled([tensor.numpy() for tensor in inputs])[0]
        assert_close(torch.from_numpy(got), model(*inputs).logits)
