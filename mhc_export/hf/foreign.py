"""Builds the mHC of families that transformers has no class for, from configs and tensors."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4RMSNorm

from mhc_export.errors import InputError
from mhc_export.hf.mhc_chain import SITES, Maths, op_forwards
from mhc_export.spec import DType, Gate, Kind, Mix, Op, Size, Slot


class _Family(NamedTuple):
    maths: Maths
    settings: Mapping[str, type]  # the settings that it needs beyond `_SETTINGS`, with their types
    renamings: Mapping[str, str]  # from a checkpoint's names to those that transformers would use


_SETTINGS = {
    "num_hidden_layers": int,
    "hidden_size": int,
    "hc_mult": int,
    "rms_norm_eps": float,
    "hc_eps": float,
}
FAMILIES = {
    "deepseek_v41": _Family(
        Maths(Mix.DEEPSEEK, head=Gate.DELAYED, gate=Gate.DELAYED),
        {"hc_sinkhorn_iters": int},
        {
            r"hc_(attn|ffn)_": r"\1_hc.",
            r"\.attn_norm\.": ".input_layernorm.",
            r"\.ffn_norm\.": ".post_attention_layernorm.",
        },
    ),
    "hy_v4_flash": _Family(
        Maths(Mix.IDENTITY, head=Gate.OWN),
        {"hc_magnitude": float},
        {
            r"hc_pre\.": "",
            r"hc_attn_layer\.hc_": "attn_hc.",
            r"hc_mlp_layer\.hc_": "ffn_hc.",
            r"hc_head\.hc_head_": "hc_head.",
        },
    ),
}
_PREFIX = re.compile(r"^(model\.|language_model\.)*")
_MHC = re.compile(r"hc_head|layers\.([0-9]{1,9})\.(attn|ffn)_hc\.")


class Decoder(nn.Module):
    """A family's mHC modules and norms, with no data yet. They run on our own ops."""

    def __init__(self, settings: Mapping[str, Any], path: Path) -> None:
        super().__init__()
        self.family = FAMILIES[settings["model_type"]]
        text = settings.get("text_config")
        settings = {**settings, **(text if isinstance(text, dict) else {})}
        self.config = config = _config(settings, _SETTINGS | dict(self.family.settings), path)
        self.maths = maths = self.family.maths
        if settings.get("hc_pre_from_prev_sublayer") is False:
            self.maths = maths = Maths(maths.mix, head=Gate.OWN)
        named = {dtype.long_name: getattr(torch, dtype.long_name) for dtype in DType}
        self.dtype = named.get(str(settings.get("dtype") or settings.get("torch_dtype")))
        # Layers for multi-token prediction may follow the model's own.
        predicting = settings.get("num_nextn_predict_layers")
        self.saved_layers = config.num_hidden_layers + (
            predicting if type(predicting) is int else 0
        )
        size = Size(config.hc_mult, config.hidden_size, DType.FP32)
        with torch.device("meta"):
            self.layers = nn.ModuleList(nn.Module() for _ in range(config.num_hidden_layers))
            for layer in self.layers:
                for site, norm in SITES.items():
                    layer.add_module(site, _gates(Op(Kind.PRE, maths.mix, maths.gate), size))
                    layer.add_module(norm, DeepseekV4RMSNorm(size.h, config.rms_norm_eps))
            self.hc_head = _gates(Op(Kind.HEAD, gate=maths.head), size)
            self.norm = DeepseekV4RMSNorm(size.h, config.rms_norm_eps)
        self.places = set(self.state_dict())
        for module, forward in op_forwards(self, maths).items():
            module.forward = forward

    def place(self, name: str) -> str | None:
        """Return our name for a checkpoint's tensor, or None unless it is mHC or a norm."""
        name = _PREFIX.sub("", name, count=1)
        for pattern, replacement in self.family.renamings.items():
            name = re.sub(pattern, replacement, name)
        name = name.replace("hc_head_", "hc_head.")
        if name in self.places:
            return name
        mhc = _MHC.match(name)
        predicts = mhc and mhc[1] and len(self.layers) <= int(mhc[1]) < self.saved_layers
        return name if mhc and not predicts else None


def _config(settings: Mapping[str, Any], kinds: Mapping[str, type], path: Path) -> Any:
    """Pick the settings that `kinds` names, and refuse one that is missing or out of range."""
    for key, kind in kinds.items():
        value: Any = settings.get(key)
        least = 1 if kind is int else 0
        if type(value) not in (int, kind) or not least <= value < math.inf:
            found = repr(value)[:40] if key in settings else "missing"
            raise InputError(
                f"{path}: {key} is {found}, but must be {'a whole' if kind is int else 'a'} "
                f"number of {least} or more. Correct it, or download it again."
            )
    return SimpleNamespace(**{key: kind(settings[key]) for key, kind in kinds.items()})


def _gates(op: Op, size: Size) -> nn.Module:
    """Make a module with the empty weights that `op` takes."""
    module = nn.Module()
    for slot in (Slot.FN, Slot.SCALE, Slot.BASE):
        if slot in op.inputs:
            weight = nn.Parameter(torch.empty(op.shape(slot, size.m, size.h)))
            module.register_parameter(slot.value, weight)
    return module
