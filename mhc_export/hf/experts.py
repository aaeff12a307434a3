"""Mixtures of experts, in a form whose memory does not grow by an expert's weights a token.

transformers' own loop has shapes that depend on values, and its `batched_mm` copies the chosen
weights for every token: 300 MB a token for DeepSeek V4 Flash.
"""

from typing import Any

import torch
from torch import Tensor

from mhc_export.checkpoint.deferred import Deferred


def get_interface(experts_implementation: str, default: Any) -> Any:
    """The `forward` of stacked experts, whichever implementation the model's config names."""
    return mixture


def mixture(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Each token's chosen experts, applied to it and summed with their weights."""
    top_k = top_k_index.shape[-1]
    experts = top_k_index.flatten()

    def project(rows: Tensor, name: str) -> Tensor:
        rows = expert_linear(rows, getattr(module, name), experts, int(not module.is_transposed))
        return rows + getattr(module, f"{name}_bias")[experts] if module.has_bias else rows

    rows = hidden_states.unsqueeze(1).expand(-1, top_k, -1).flatten(0, 1)
    if module.has_gate:
        rows = module._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = module.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj")
    if module.has_post_expert_norm:
        rows = module._apply_post_expert_norm(rows, experts)
    weighted = rows.unflatten(0, top_k_index.shape) * top_k_weights.unsqueeze(-1)
    return weighted.sum(1).to(hidden_states.dtype)


def _allocate(rows: Tensor, weight: Tensor, experts: Tensor, transpose: int) -> Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[1 if transpose else 2])


def _by_expert(rows: Tensor, weight: Tensor, experts: Tensor, transpose: int) -> Tensor:
    """Row i times `weight[experts[i]]`, or its transpose."""
    result = _allocate(rows, weight, experts, transpose)
    for expert in experts.unique().tolist():
        chosen, matrix = experts == expert, weight[expert]
        result[chosen] = rows[chosen] @ (matrix.T if transpose else matrix)
    return result


expert_linear = torch.library.custom_op("mhc_hf::expert_linear", _by_expert, mutates_args=())
expert_linear.register_fake(_allocate)
expert_linear.register_torch_dispatch(Deferred, lambda cls, op, types, args, _: _by_expert(*args))
