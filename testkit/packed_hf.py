"""Synthetic checkpoints in FP8 and FP4, laid out as DeepSeek V4's are released."""

import json
import math
import re

import torch
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from testkit.tiny_hf import draw

_PACKED = re.compile(r"\.(w[123]|wq_[ab]|wo_[ab]|(gate|up|down|o|q_b)_proj)\.weight$|attn\.wkv\.")
_SHARD_BYTES = 1 << 30
_FP4_RUN = 32
_FP4_DEVIATION = 2.9  # of codes that are drawn evenly


def write_packed(folder, architecture, config, *, block=(128, 128), fp4=True, released=True):
    """Write a seeded checkpoint of any size, one shard at a time, and return `folder`.

    Linear layers are FP8 with a scale for each `block`. With `fp4`, routed experts are FP4.
    `released` gives DeepSeek's scales, powers of two under NAME.scale; otherwise they are fp32,
    under NAME.weight_scale_inv, and a multimodal config holds the scheme in its text_config.
    """
    with torch.device("meta"):
        model = architecture(config)
    tensors = revert_weight_conversion(model, model.state_dict())
    config.save_pretrained(folder)
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"architectures": [architecture.__name__], "dtype": "bfloat16"}
    scheme = {"quant_method": "fp8", "weight_block_size": list(block)}
    scheme |= {"scale_fmt": "ue8m0"} if released else {}
    settings.get("text_config", settings)["quantization_config"] = scheme
    (folder / "config.json").write_text(json.dumps(settings))

    places, shard, held = {}, {}, 0
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for count, (name, like) in enumerate(tensors.items(), 1):
            if like.ndim == 2 and _PACKED.search(name) and "visual" not in name:
                four = fp4 and ".experts." in name
                shard[name], scales = _packed(like.shape, four, block, released)
                ending = "scale" if released else "weight_scale_inv"
                shard[name.removesuffix("weight") + ending] = scales
            else:
                shard[name] = _plain(name, like, config.get_text_config())
            held += shard[name].nbytes
            if count == len(tensors) or held > _SHARD_BYTES:
                file = f"part{len(places)}.safetensors"
                save_file(shard, folder / file)
                places |= dict.fromkeys(shard, file)
                shard, held = {}, 0
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def _plain(name, like, config):
    """mHC stays in fp32. `draw` knows its tensors by the ends of transformers' names."""
    drawn = draw(re.sub(r"hc_(attn|ffn|head)_", "hc_", name), like, config).contiguous()
    return drawn.bfloat16() if drawn.is_floating_point() and "hc_" not in name else drawn


def _packed(shape, fp4, block, powers_of_two):
    """Codes, and scales that differ from block to block around 1 / sqrt(columns)."""
    rows, columns = shape
    if fp4:
        codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
        block = (1, min(_FP4_RUN, columns))
    else:
        codes = torch.randn(shape).to(torch.float8_e4m3fn)
    grid = [math.ceil(size / n) for size, n in zip(shape, block, strict=True)]
    scales = 2 ** (2 * torch.rand(grid) - 1) / (columns**0.5 * (_FP4_DEVIATION if fp4 else 1))
    return codes, scales.to(torch.float8_e8m0fnu) if powers_of_two else scales
