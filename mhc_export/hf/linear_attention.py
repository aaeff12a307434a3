"""Linear attention as one op. transformers' Python loop over chunks fixes the length."""

from typing import Any

import torch
from torch import Tensor


def delta_attention(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    """GLM's `chunk_kimi_delta_attention` or Qwen's `torch_chunk_gated_delta_rule`, with no cache.

    Qwen has one decay for each head, not each channel, and shares keys among heads.
    """
    from transformers.models.glm5_next.modeling_glm5_next import l2norm

    if (sharing := value.shape[2] // key.shape[2]) > 1:
        query, key = (tensor.repeat_interleave(sharing, 2) for tensor in (query, key))
    by_token = (
        l2norm(query.float()) * query.shape[-1] ** -0.5,
        l2norm(key.float()),
        value.float(),
        (g if g.ndim == key.ndim else g.unsqueeze(-1)).float().exp(),
        beta.float().unsqueeze(-1),
    )
    result = delta_rule(*(tensor.transpose(0, 1).unsqueeze(-2) for tensor in by_token))
    return result.squeeze(-2).transpose(0, 1).to(query.dtype), None


def padding_mask(attention_mask: Tensor | None, **kwargs: Any) -> Tensor | None:
    """`create_recurrent_attention_mask`, which leaves a single token unmasked."""
    if attention_mask is None:
        return None
    return attention_mask + (torch.ones_like(attention_mask).sum(1, keepdim=True) == 1) > 0


@torch.library.custom_op("mhc_hf::delta_rule", mutates_args=())
def delta_rule(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """The gated delta rule, token by token, on row vectors [seq, batch, heads, 1, width]."""
    state = value.new_zeros(*key.shape[1:3], key.shape[-1], value.shape[-1])
    outputs = []
    for q, k, v, d, b in zip(query, key, value, decay, beta, strict=True):
        state = state * d.mT
        state = state + k.mT * ((v - k @ state) * b)
        outputs.append(q @ state)
    return torch.stack(outputs)


@delta_rule.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    return value.new_empty(value.shape)
