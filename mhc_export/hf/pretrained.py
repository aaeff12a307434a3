"""Builds a whole transformers model from its config and its memory-mapped weights."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from mhc_export.checkpoint.deferred import Deferred, is_stack_of_matrices
from mhc_export.checkpoint.grown import mhc_weight_names, regrow
from mhc_export.checkpoint.weights import converted
from mhc_export.errors import InputError
from mhc_export.failures import first_line, listed
from mhc_export.hf import config_limits
from mhc_export.hf.config import architectures, silenced, skeleton
from mhc_export.patching import replaced
from mhc_export.torch_internals.module_tables import buffer_table, parameter_table

MHC_MODULES = ("attn_hc", "ffn_hc", "hc_head")

_SMALL_BYTES = 1 << 22  # casts up to this size are made at once; it covers every released `fn`
# BERT-like checkpoints carry these from pre-training, whichever class their config names.
_PRETRAINING_HEADS = re.compile(r"(^|\.)(pooler\.dense|cls\.seq_relationship)\.(weight|bias)$")
_SAME_CHECKPOINT = "Use the config and the weights of one checkpoint."


def from_weights(
    config: Any, config_path: Path, weights: Mapping[str, Tensor], dtype: torch.dtype | None
) -> Any:
    """Build the model that `config` describes. It holds these very `weights` wherever it can."""
    candidates: list[Any] = architectures(config, config_path)
    if not any(name.startswith(f"{candidates[0].base_model_prefix}.") for name in weights):
        candidates.insert(0, candidates.pop())  # names like these are a bare model's
    errors = []
    for architecture in candidates:
        empty = skeleton(architecture, config, config_path)
        try:
            config_limits.check_against(empty, weights)
            return _filled(architecture, config, weights, dtype)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def regrow_saved(model: Any, gates: Mapping[str, Tensor]) -> None:
    """Grow `model` to hold the mHC weights that `save_pretrained` wrote.

    That saves many models under older paths, such as encoder.layer for ViT's layers.
    """
    if not gates:
        return
    renamings = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    renamed = {}
    for name, tensor in gates.items():
        block, part, leaf = name.rsplit(".", 2)
        path, _ = rename_source_key(f"{block}.", renamings, [])
        renamed[f"{path}{part}.{leaf}"] = tensor
    regrow(model, renamed)


def in_dtype(model: Any, dtype: torch.dtype) -> Any:
    """Copy `model` as `from_pretrained` would give it, but with every mHC parameter in fp32."""
    buffers = {name for name, _ in model.named_non_persistent_buffers()}
    return converted(model, dtype, buffers | kept_in_fp32(model, dtype))


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """Return the names of the weights that stay in fp32 when the others are in `dtype`."""
    pattern = re.compile("|".join(_dtype_plan(model, dtype)))
    return set(filter(pattern.search, model.state_dict())) | mhc_weight_names(model)


def _dtype_plan(self: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Stand in for transformers' list of weights that stay in fp32, and add the mHC modules."""
    if self.config.model_type == "deepseek_v4":
        # Its plan for fp16 widens projections whose inputs stay fp16, so the model cannot run.
        dtype = torch.bfloat16
    own = PreTrainedModel._get_dtype_plan(self, dtype)
    return own | dict.fromkeys(MHC_MODULES, torch.float32)


def _filled(
    architecture: Any, config: Any, weights: Mapping[str, Tensor], dtype: torch.dtype | None
) -> Any:
    """Let transformers load `weights` into `architecture`. Raises InputError for any misfit."""
    misfit = f"does not fit {architecture.__name__}"
    try:
        with silenced(), replaced(architecture, "_get_dtype_plan", _dtype_plan):
            model, report = architecture.from_pretrained(
                None,
                config=config,
                state_dict={name: Deferred.of(tensor) for name, tensor in weights.items()},
                dtype=dtype or "auto",
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except RuntimeError as error:
        raise InputError(
            f"{misfit}: weights that belong together, such as a layer's experts, are missing or "
            f"differ in shape ({first_line(error)[:80]}). {_SAME_CHECKPOINT}"
        ) from error
    problems = {
        "lacks": report["missing_keys"],
        "has the unexpected": [
            name for name in report["unexpected_keys"] if not _PRETRAINING_HEADS.search(name)
        ],
        "has": [
            f"{name} as {list(found)}, not {list(wanted)}"
            for name, found, wanted in report["mismatched_keys"]
        ],
    }
    if found := [f"{verb} {listed(sorted(names))}" for verb, names in problems.items() if names]:
        raise InputError(f"{misfit}: it {'; and '.join(found)}. {_SAME_CHECKPOINT}")
    _settle(model)
    _group_experts(model)
    return model


def _settle(model: nn.Module) -> None:
    """Replace each deferred weight with a plain tensor, unless that would take much memory."""
    plain: dict[Tensor, Tensor] = {}  # tied weights stay tied
    for module in model.modules():
        tables: list[Any] = [parameter_table(module), buffer_table(module)]
        for table in tables:
            for name, tensor in table.items():
                if not isinstance(tensor, Deferred) or tensor.stacked or tensor.is_packed:
                    continue
                if not tensor.is_cast or tensor.nbytes <= _SMALL_BYTES:
                    data = tensor.contiguous()
                    if isinstance(tensor, nn.Parameter):
                        data = nn.Parameter(data, tensor.requires_grad)
                    table[name] = plain.setdefault(tensor, data)


def _group_experts(model: Any) -> None:
    """Run deferred experts as transformers' `grouped_mm`. Its loop takes 30 ops for each one."""
    layers = [module for module in model.modules() if hasattr(module, "is_transposed")]
    stacks = [w for layer in layers for w in layer.parameters(recurse=False) if w.ndim == 3]
    by_output = not any(layer.is_transposed for layer in layers)
    if stacks and by_output and all(map(is_stack_of_matrices, stacks)):
        model.set_experts_implementation("grouped_mm")
