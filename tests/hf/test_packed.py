"""FP8 and FP4 checkpoints, against transformers' own dequantised model."""

import json

import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mhc_export import export, verify
from mhc_export.errors import InputError
from mhc_export.model_loader import load
from mhc_export.options import LoadOptions
from mhc_export.parity.size_plan import EXPORT
from testkit import tiny_hf
from testkit.packed_hf import write_packed
from tests.hf.folders import edit_config
from tests.onnx.running import assert_close, first_output, session

SHARD = "part0.safetensors"
EXPERT = "model.layers.0.ffn.experts.1.w1"


def packed(folder, model, **options):
    return write_packed(folder, type(model), model.config, block=(4, 8), **options)


def released(folder, **sizes):
    sizes = {"h": 64, "moe_intermediate_size": 32, "layer_types": ["sliding_attention"]} | sizes
    model = tiny_hf.deepseek_v4(1, hc_sinkhorn_iters=2, **sizes)
    return packed(folder, model)


def nested(folder):
    """FP8 throughout, with fp32 scales, and the scheme inside text_config."""
    return packed(folder, tiny_hf.glm5_next(hc_sinkhorn_iters=2), fp4=False, released=False)


def dequantised(folder, dtype):
    settings = json.loads((folder / "config.json").read_text())
    return getattr(transformers, settings["architectures"][0]).from_pretrained(
        folder, dtype=dtype, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )


@pytest.mark.parametrize("write", [released, nested])
@pytest.mark.parametrize("dtype", [None, "fp32"])
def test_the_weights_are_those_that_transformers_dequantises(write, dtype, tmp_path):
    ours = load(write(tmp_path), options=LoadOptions(dtype=dtype)).module.state_dict()
    theirs = dequantised(tmp_path, torch.float32 if dtype else torch.bfloat16).state_dict()
    assert ours.keys() == theirs.keys()
    widened = [name for name, weight in ours.items() if getattr(weight, "is_packed", False)]
    assert any("experts.gate_up" in name for name in widened) and len(widened) > 6
    for name in widened:
        torch.testing.assert_close(ours[name].contiguous(), theirs[name], atol=0, rtol=0)


@pytest.mark.parametrize("dequantize", [False, True])
def test_the_file_computes_what_transformers_does(dequantize, tmp_path):
    options = LoadOptions(dtype="fp32", dequantize=dequantize)
    path = export(released(tmp_path / "model"), None, tmp_path / "model.onnx", options).path
    stored = {tensor.data_type for tensor in onnx.load(path).graph.initializer}
    assert (onnx.TensorProto.UINT8 in stored) != dequantize
    model, opened = dequantised(tmp_path / "model", torch.float32), session(path)
    for length in (1, 2, 23):
        inputs = tiny_hf.tokens(2, length, padding="left")
        with torch.no_grad():
            assert_close(first_output(opened, *inputs), model(*inputs).logits)


def test_weights_keep_their_size_and_verify_reads_each_code(tmp_path, monkeypatch):
    folder = released(tmp_path / "model", h=128, moe_intermediate_size=256)
    path = export(folder, None, tmp_path / "model.onnx").path
    stored = sum(tensor.ByteSize() for tensor in onnx.load(path).graph.initializer)
    assert stored < 1.1 * sum(tensor.nbytes for tensor in load_file(folder / SHARD).values())

    weights = {name: tensor.clone() for name, tensor in load_file(folder / SHARD).items()}
    weights[f"{EXPERT}.weight"][3, 5] ^= 0x10
    save_file(weights, folder / SHARD)
    monkeypatch.setattr("mhc_export.commands.verify.VERIFY", EXPORT)  # no long sequences
    report = verify(folder, path, backends=["portable"])
    assert not report.passed and not report.weights.absent
    assert report.weights.differing == ("model.layers.0.mlp.experts.gate_up_proj.codes.0",)


def in_mxfp8(folder, scheme, h=96):
    """HY V4 with its experts and projections in MXFP8. Returns the model that this stands for."""
    model, weights = tiny_hf.hy_v4(h=h, intermediate_size=48, hc_sinkhorn_iters=2), {}
    for name, weight in model.state_dict().items():
        weights[name] = weight
        if weight.ndim > 1 and "proj" in name and "indexer" not in name:
            columns = weight.shape[-1]
            powers = torch.randint(118, 122, (*weight.shape[:-1], -(-columns // 32)))
            scales = 2.0 ** (powers - 127).repeat_interleave(32, -1)[..., :columns]
            weights[name] = (weight / scales).to(torch.float8_e4m3fn)
            weights[f"{name}_scale"] = powers.to(torch.uint8)
            weight.copy_(weights[name].float() * scales)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    edit_config(folder, quantization_config=scheme)
    save_file(weights, folder / "model.safetensors")
    return model


@pytest.mark.parametrize(
    "scheme",
    [
        {"quant_method": "mxfp8"},
        {"quant_method": "modelopt", "quant_algo": "MXFP8"},
        {"quant_method": "modelopt", "quantization": {"quant_algo": "MXFP8"}},
    ],
)
def test_mxfp8_has_a_power_of_two_for_each_32_columns(scheme, tmp_path):
    theirs = in_mxfp8(tmp_path, scheme).state_dict()
    ours = load(tmp_path, options=LoadOptions(dtype="fp32")).module.state_dict()
    assert ours["model.layers.1.mlp.experts.gate_up_proj"].is_packed
    for name, weight in theirs.items():
        assert torch.equal(ours[name].contiguous(), weight), name


def test_mxfp8_is_exported(tmp_path):
    model = in_mxfp8(tmp_path / "model", {"quant_method": "mxfp8"})
    path = export(
        tmp_path / "model", None, tmp_path / "m.onnx", LoadOptions(dtype="fp32"), check=False
    ).path
    inputs = tiny_hf.tokens(2, 11)
    with torch.no_grad():
        assert_close(first_output(session(path), *inputs), model(*inputs).logits)


def test_fp4_in_uint8_and_scales_of_inputs_give_the_same_weights(tmp_path):
    other = released(tmp_path / "other")
    weights = {name: tensor.clone() for name, tensor in load_file(other / SHARD).items()}
    for name in [name for name in weights if ".experts." in name and name.endswith("weight")]:
        weights[name] = weights[name].view(torch.uint8)
        weights[name.replace("weight", "input_scale")] = torch.tensor(0.5)
    (other / "model.safetensors.index.json").unlink()
    save_file(weights, other / SHARD)
    ours, usual = (load(f).module.state_dict() for f in (other, released(tmp_path / "usual")))
    assert all(torch.equal(ours[name].contiguous(), usual[name].contiguous()) for name in usual)


def test_scales_that_round_in_bf16_pass_the_check(tmp_path):
    assert export(nested(tmp_path / "model"), None, tmp_path / "model.onnx").whole.passed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{EXPERT}.scale": None}, "w1.weight is torch.int8, and no scale beside it"),
        ({f"{EXPERT}.scale": torch.ones(5, 2)}, r"w1.weight .* do not divide into blocks"),
        ({f"{EXPERT}.weight": torch.ones(32, 64)}, "unexpected .*w1.scale"),
        ({f"{EXPERT}.weight": torch.ones(32, 64).to(torch.float8_e5m2)}, "neither FP8"),
    ],
)
def test_wrong_tensors_are_named(changes, message, tmp_path):
    weights = load_file(released(tmp_path) / SHARD) | changes
    (tmp_path / "model.safetensors.index.json").unlink()
    save_file({n: t.clone() for n, t in weights.items() if t is not None}, tmp_path / SHARD)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("method", ["gptq", "modelopt"])
def test_another_method_is_refused_before_any_weight_is_read(method, tmp_path):
    scheme = {"quant_method": method, "quant_algo": "NVFP4"}
    text = json.loads((nested(tmp_path) / "config.json").read_text())["text_config"]
    edit_config(tmp_path, text_config=text | {"quantization_config": scheme})
    (tmp_path / SHARD).unlink()
    with pytest.raises(InputError, match=r"quant_method '(gptq|modelopt NVFP4)'.*--only-mhc"):
        load(tmp_path)


def test_a_model_in_memory_must_have_been_dequantised(tmp_path):
    model = dequantised(nested(tmp_path), torch.float32)
    assert load(model).input_names == ("input_ids", "attention_mask")
    model.hf_quantizer = object()  # as transformers leaves it on a GPU
    with pytest.raises(InputError, match="Give its folder"):
        load(model)
