"""Computes a mixture of experts by sorting rows by expert, and multiplying them in one op.

transformers' own loop has shapes that depend on values, and its `batched_mm` copies the chosen
weights for every token: 300 MB a token for DeepSeek V4 Flash.
"""

from typing import Any

import torch
from torch import Tensor

from mhc_export.checkpoint.deferred import Deferred


def get_interface(experts_implementation: str, default: Any) -> Any:
    """Stand in for transformers' lookup of the experts' `forward`, and always give `mixture`."""
    return mixture


def mixture(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Apply each token's chosen experts to it, and sum the results with their weights."""
    chosen = top_k_index.flatten()
    counts, slots, order = _sorted(chosen, len(module.down_proj))
    owners = chosen.index_select(0, order)

    def project(rows: Tensor, name: str) -> Tensor:
        weight, transpose = getattr(module, name), int(not module.is_transposed)
        rows = expert_linear(rows, weight, counts, owners, transpose)
        return rows + getattr(module, f"{name}_bias")[owners] if module.has_bias else rows

    rows = hidden_states.index_select(0, order.div(top_k_index.shape[1], rounding_mode="trunc"))
    if module.has_gate:
        rows = module._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = module.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj")
    if module.has_post_expert_norm:
        rows = module._apply_post_expert_norm(rows, owners)
    by_token = torch.nn.functional.embedding(slots.view_as(top_k_index), rows)
    return (by_token * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


def _sorted(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the choices by expert, with a counting sort.

    Returns each expert's count, each choice's place, and the choice in each place. ONNX sorts only
    with TopK, which TensorRT limits to 3840 entries.
    """
    column = chosen.unsqueeze(1)
    hits = (column == torch.arange(experts)).long()
    counts = hits.sum(0)
    slots = (hits.cumsum(0) + (counts.cumsum(0) - counts - 1)).gather(1, column).squeeze(1)
    return counts, slots, chosen.scatter(0, slots, torch.arange(chosen.shape[0]))


def _allocate(rows: Tensor, weight: Tensor, counts: Tensor, owners: Tensor, transpose: int) -> Any:
    return rows.new_empty(rows.shape[0], weight.shape[1 if transpose else 2])


def _by_expert(
    rows: Tensor, weight: Tensor, counts: Tensor, owners: Tensor, transpose: int
) -> Tensor:
    """Multiply row i by `weight[owners[i]]`, or by its transpose.

    `owners` is sorted, and `counts` says how many rows each expert has.
    """
    products = [_allocate(rows[:0], weight, counts, owners, transpose)]
    for expert, own in enumerate(rows.split(counts.tolist())):
        if len(own):
            matrix = weight[expert].to(rows.dtype)
            products.append(own @ (matrix.T if transpose else matrix))
    return torch.cat(products)


expert_linear = torch.library.custom_op("mhc_hf::expert_linear", _by_expert, mutates_args=())
expert_linear.register_fake(_allocate)
expert_linear.register_torch_dispatch(Deferred, lambda cls, op, types, args, _: _by_expert(*args))
