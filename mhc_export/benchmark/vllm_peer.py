"""vLLM's hand-written CPU kernels as a peer, called through the torch ops that vLLM registers."""

import os
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from mhc_export.errors import UnavailableError
from mhc_export.failures import first_line
from mhc_export.spec import DType, Op, Slot, Spec

_OPS = ("hc_post_fused_cpu", "hc_pre_fused_cpu", "hc_head_fused_cpu", "rms_norm")


def adapt(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a workload's inputs as vLLM takes them: its post gate has no last axis of 1."""
    return {name: t.squeeze(-1) if name == Slot.POST.value else t for name, t in inputs.items()}


def bind(spec: Spec, parameters: list[Tensor]) -> Callable[..., Any]:
    """Return a function that computes the op by calling vLLM's unfused ops in turn.

    Raises UnavailableError if vLLM lacks this variant or dtype.
    """
    op, recipe, m = spec.op, spec.recipe, spec.size.m
    post, pre, head, rms_norm = _ops()
    if op != Op(op.kind, norm=op.norm) or spec.size.dtype is DType.FP32 or m < 2:
        raise UnavailableError("it has only DeepSeek V4's ops, in bf16 and fp16")
    weights = parameters[:3]
    norm_weight = parameters[-1].to(getattr(torch, spec.size.dtype.long_name)) if op.norm else None

    def norm(hidden: Tensor) -> Tensor:
        normed = torch.empty_like(hidden)
        rms_norm(normed, hidden, norm_weight, recipe.norm_eps)
        return normed

    def run(*tensors: Tensor) -> Any:
        residual = post(*tensors) if op.has_post else tensors[0]
        if op.has_head:
            hidden = head(residual, *weights, recipe.pre_eps, recipe.rms_eps)
            return norm(hidden) if op.norm else hidden
        hidden, gates, comb = pre(
            residual, *weights, m, recipe.sinkhorn_iters, recipe.rms_eps, recipe.pre_eps
        )
        outputs = gates, comb, norm(hidden) if op.norm else hidden
        return (residual, *outputs) if op.has_post else outputs

    return run if op.groups else post


def _ops() -> list[Any]:
    library = os.environ.get("MHC_VLLM_LIBRARY")
    try:
        if library:
            torch.ops.load_library(library)
        else:
            import_module("vllm._custom_ops")
        return [getattr(torch.ops._C, name).default for name in _OPS]
    except (ImportError, OSError, AttributeError) as error:
        raise UnavailableError(
            "install vLLM's CPU build, or name a library with its ops in MHC_VLLM_LIBRARY "
            f"({first_line(error)})"
        ) from error
