"""`--only-mhc`: a checkpoint's mHC weights, whatever the rest is."""

import json

import onnx
import pytest
import torch
from safetensors.torch import load_file, save_file

from mhc_export import export
from mhc_export.cli.app import run
from mhc_export.errors import InputError
from mhc_export.model_loader import load
from mhc_export.options import LoadOptions
from testkit import tiny_hf
from tests.hf.folders import edit_config, edit_weights, saved

ONLY = LoadOptions(only_mhc=True)


def as_released(folder):
    """Quantised, with no `model.` prefix, and with only the first shard downloaded."""
    weights = load_file(folder / "model.safetensors")
    weights = {
        name.removeprefix("model.").replace("hc_head.hc_", "hc_head_"): tensor.clone()
        for name, tensor in weights.items()
    }
    (folder / "model.safetensors").unlink()
    places = {name: "b.safetensors" if "experts" in name else "a.safetensors" for name in weights}
    first = {
        name: tensor.to(torch.float8_e4m3fn) if ".attn.w" in name else tensor
        for name, tensor in weights.items()
        if places[name] == "a.safetensors"
    }
    assert {"layers.0.hc_attn_fn", "layers.2.hc_ffn_scale", "hc_head_base"} <= first.keys()
    save_file(first, folder / "a.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    edit_config(folder, quantization_config={"quant_method": "fp8"})


@pytest.mark.parametrize("family", tiny_hf.FAMILIES)
def test_export_and_verify(family, tmp_path):
    model, path = tiny_hf.FAMILIES[family](), str(tmp_path / "mhc.onnx")
    folder = saved(model, tmp_path / "model")
    if family == "deepseek_v4":
        as_released(folder)
    assert run([str(folder), "--only-mhc", "--out", path]) == 0
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    for name, weight in model.state_dict().items():
        if "hc" in name:
            assert (stored[name] == weight.numpy()).all()
    assert run(["verify", str(folder), path, "--only-mhc", "--backend", "portable"]) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.1.hc_ffn_fn": None}, "lacks model.layers.1.ffn_hc.fn"),
        ({"model.layers.7.hc_ffn_fn": torch.ones(2)}, "unexpected model.layers.7.ffn_hc.fn"),
        ({"model.layers.0.hc_attn_base": torch.ones(24).to(torch.float8_e4m3fn)}, "Dequantise"),
    ],
)
def test_wrong_mhc_weights_are_named(changes, message, tmp_path):
    edit_weights(saved(tiny_hf.deepseek_v4(), tmp_path), changes)
    with pytest.raises(InputError, match=message):
        load(tmp_path, options=ONLY)


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    folder = saved(tiny_hf.deepseek_v4(), tmp_path / "model")
    edit_weights(folder, {"model.layers.1.hc_attn_scale": torch.tensor([1, torch.nan, 1])})
    with pytest.raises(InputError, match=r"model\.layers\.1\.attn_hc\.scale holds NaN"):
        export(folder, None, tmp_path / "mhc.onnx", ONLY)


def test_another_family_is_refused():
    with pytest.raises(InputError, match="--only-mhc takes DeepSeek V4"):
        load(tiny_hf.qwen4(), options=ONLY)
