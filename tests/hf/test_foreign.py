"""`--only-mhc` for families that transformers has no class for."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from mhc_export import export, verify
from mhc_export.errors import InputError
from mhc_export.model_loader import load
from mhc_export.options import LoadOptions
from testkit import tiny_hf
from tests.hf.folders import edit_config, edit_weights, saved
from tests.onnx.running import assert_close, first_output, session

ONLY = LoadOptions(only_mhc=True)
EMBEDS = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0))


def renamed(folder, kind):
    """The config as these families have it: all in text_config, beside a quantisation."""
    text = json.loads((folder / "config.json").read_text()) | {"model_type": f"{kind}_text"}
    outer = {"model_type": kind, "quantization_config": {"quant_method": "fp8"}}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    return folder


def as_v41(model, folder):
    """DeepSeek V4's tensors under the released names, less the head that V4.1 does without."""
    weights = load_file(saved(model, folder) / "model.safetensors")
    weights = {
        n.removeprefix("model."): t.clone() for n, t in weights.items() if "hc_head" not in n
    }
    save_file(weights | {"mtp.0.hc_attn_fn": torch.ones(2)}, folder / "model.safetensors")
    return renamed(folder, "deepseek_v41")


@torch.no_grad()
def delayed(decoder, embeds):
    """V4.1 on V4's own modules: each site collapses with the gate of the site before it."""
    streams = embeds.unsqueeze(2).repeat(1, 1, 4, 1)
    gate = torch.tensor([1.0, 0, 0, 0])
    for layer in decoder.layers:
        norms = (layer.input_layernorm, layer.post_attention_layernorm)
        for site, norm in zip((layer.attn_hc, layer.ffn_hc), norms, strict=True):
            x = norm((gate.unsqueeze(-1) * streams).sum(2)).roll(-1, -1)
            post, comb, _ = site(streams)
            logits = site.input_norm(streams.flatten(2)) @ site.fn[:4].T
            gate = (logits * site.scale[0] + site.base[:4]).sigmoid() + site.hc_eps
            streams = post.unsqueeze(-1) * x.unsqueeze(2) + comb.mT @ streams
    return decoder.norm((gate.unsqueeze(-1) * streams).sum(2))


def test_deepseek_v41(tmp_path):
    model = tiny_hf.deepseek_v4(2, hc_eps=1e-3, hc_sinkhorn_iters=3, rms_norm_eps=1e-20)
    folder = as_v41(model, tmp_path / "model")
    report = export(folder, None, tmp_path / "mhc.onnx", ONLY)
    assert len(report.sites) == 2 * 2 + 1
    assert_close(first_output(session(report.path), EMBEDS), delayed(model.model, EMBEDS))
    assert verify(folder, report.path, backends=["portable"]).passed


def test_hy_v4_flash_has_the_mhc_of_hy_v4(tmp_path):
    model = tiny_hf.hy_v4(hc_eps=1e-3, hc_magnitude=1.5)
    folder = renamed(saved(model, tmp_path / "model"), "hy_v4_flash")
    released = {
        re.sub(r"(hc_\w+_layer\.)", r"\1hc_pre.", name.replace("hc_pre.", "")): tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    assert {"model.layers.0.hc_mlp_layer.hc_pre.hc_fn", "model.hc_head.hc_head_fn"} <= set(released)
    save_file(released, folder / "model.safetensors")
    report = export(folder, None, tmp_path / "mhc.onnx", ONLY)
    (expected,) = load(model, options=ONLY).run(EMBEDS)
    assert_close(first_output(session(report.path), EMBEDS), expected)


@pytest.mark.parametrize(
    ("weights", "settings", "message"),
    [
        ({"layers.0.hc_ffn_fn": None}, {}, "lacks layers.0.ffn_hc.fn"),
        ({"layers.5.hc_ffn_fn": torch.ones(2)}, {}, "unexpected layers.5.ffn_hc.fn"),
        ({"hc_head_fn": torch.ones(2)}, {}, "unexpected hc_head.fn"),
        ({}, {"hc_eps": None}, "config.json: hc_eps is None"),
        ({}, {"hc_mult": 2}, r"attn_hc.fn with shape \[24, 128\]"),
        ({}, {"hc_mult": 10**9}, "outside the supported"),
    ],
)
def test_what_does_not_fit_is_named(weights, settings, message, tmp_path):
    folder = as_v41(tiny_hf.deepseek_v4(1), tmp_path)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text | settings)
    edit_weights(folder, weights)
    with pytest.raises(InputError, match=message):
        load(folder, options=ONLY)


def test_the_whole_model_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"deepseek_v41 model.*Add --only-mhc"):
        load(as_v41(tiny_hf.deepseek_v4(1), tmp_path))
