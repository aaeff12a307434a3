"""A whole transformers model from its config and its memory-mapped weights."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mhc_export.checkpoint.deferred import Deferred
from mhc_export.checkpoint.state_dicts import listed
from mhc_export.checkpoint.weights import converted
from mhc_export.errors import InputError
from mhc_export.failures import first_line
from mhc_export.hf.config import architectures, silenced, skeleton
from mhc_export.torch_internals.modules import buffer_table, parameter_table

MHC_MODULES = ("attn_hc", "ffn_hc", "hc_head")

_SMALL_BYTES = 1 << 22  # casts up to this size are made at once; it covers every released `fn`
_MISSING_LIMIT = 1 << 28  # elements
# BERT-like checkpoints carry these from pre-training, whichever class their config names.
_PRETRAINING_HEADS = re.compile(r"(^|\.)(pooler\.dense|cls\.seq_relationship)\.(weight|bias)$")
_SAME_CHECKPOINT = "Use the config and the weights of one checkpoint."


def check_unquantised(config: Any) -> None:
    if getattr(config, "quantization_config", None):
        _refuse_quantised("its config has a quantization_config")


def from_weights(
    config: Any, config_path: Path, weights: Mapping[str, Tensor], dtype: torch.dtype | None
) -> Any:
    for name, tensor in weights.items():
        if tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool and tensor.ndim in (2, 3):
            _refuse_quantised(f"{name} is {tensor.dtype}")
    candidates: list[Any] = architectures(config, config_path)
    if not any(name.startswith(f"{candidates[0].base_model_prefix}.") for name in weights):
        candidates.insert(0, candidates.pop())  # names like these are a bare model's
    errors = []
    for architecture in candidates:
        _check_count(skeleton(architecture, config, config_path), weights)
        try:
            return _filled(architecture, config, weights, dtype)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def in_dtype(model: Any, dtype: torch.dtype) -> Any:
    """A copy as `from_pretrained` would give it, but with every mHC parameter in fp32."""
    buffers = {name for name, _ in model.named_non_persistent_buffers()}
    return converted(model, dtype, buffers | kept_in_fp32(model, dtype))


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    pattern = re.compile("|".join(_dtype_plan(model, dtype)))
    return set(filter(pattern.search, model.state_dict()))


def _dtype_plan(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Patterns for the weights that stay in fp32."""
    if model.config.model_type == "deepseek_v4":
        # Its plan for fp16 widens projections whose inputs stay fp16, so the model cannot run.
        dtype = torch.bfloat16
    own = PreTrainedModel._get_dtype_plan(model, dtype)
    return own | dict.fromkeys(MHC_MODULES, torch.float32)


def _refuse_quantised(sign: str) -> NoReturn:
    raise InputError(
        f"is quantised ({sign}), so it cannot be exported whole. Add --only-mhc to export and "
        "check its mHC weights alone, or dequantise it first."
    )


def _check_count(model: Any, weights: Mapping[str, Tensor]) -> None:
    """transformers would fill whatever is missing with random numbers before it tells us."""
    needed, given = model.num_parameters(), sum(tensor.numel() for tensor in weights.values())
    if needed - given > _MISSING_LIMIT:
        raise InputError(
            f"holds {given:,} numbers, but {type(model).__name__} has {needed:,}. "
            f"{_SAME_CHECKPOINT}"
        )


def _filled(
    architecture: Any, config: Any, weights: Mapping[str, Tensor], dtype: torch.dtype | None
) -> Any:
    misfit = f"does not fit {architecture.__name__}"
    try:
        with silenced(), patch.object(architecture, "_get_dtype_plan", _dtype_plan):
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
    return model


def _settle(model: nn.Module) -> None:
    """Leave deferred only the weights that would take memory."""
    plain: dict[Tensor, Tensor] = {}  # tied weights stay tied
    for module in model.modules():
        tables: list[Any] = [parameter_table(module), buffer_table(module)]
        for table in tables:
            for name, tensor in table.items():
                if not isinstance(tensor, Deferred) or tensor.stacked:
                    continue
                if not tensor.is_cast or tensor.nbytes <= _SMALL_BYTES:
                    data = tensor.contiguous()
                    if isinstance(tensor, nn.Parameter):
                        data = nn.Parameter(data, tensor.requires_grad)
                    table[name] = plain.setdefault(tensor, data)
