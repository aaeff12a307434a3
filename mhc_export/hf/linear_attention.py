"""Traces linear attention as one op, since transformers' loop over chunks fixes the length."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d as convolve
from torch.nn.functional import pad
from transformers.activations import ACT2FN

from mhc_export.hf.selection import last


def delta_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Replace GLM's `chunk_kimi_delta_attention` and Qwen's `torch_chunk_gated_delta_rule`.

    Qwen has one decay for each head, not each channel, and shares keys among heads. The size of
    their chunks does not change the result.
    """
    from transformers.models.glm5_next.modeling_glm5_next import l2norm

    dtype, query, key = query.dtype, query.float(), key.float()
    if (sharing := value.shape[2] // key.shape[2]) > 1:
        query, key = (tensor.repeat_interleave(sharing, 2) for tensor in (query, key))
    if use_qk_l2norm_in_kernel:
        query, key = l2norm(query), l2norm(key)
    if initial_state is None:
        initial_state = key.new_zeros(key.shape[0], *key.shape[2:], value.shape[-1])
    by_token = (
        query * query.shape[-1] ** -0.5,
        key,
        value.float(),
        (g if g.ndim == key.ndim else g.unsqueeze(-1)).float().exp(),
        beta.float().unsqueeze(-1),
    )
    state, result = delta_rule(
        initial_state.float(), *(tensor.transpose(0, 1).unsqueeze(-2) for tensor in by_token)
    )
    return result.squeeze(-2).transpose(0, 1).to(dtype), state if output_final_state else None


def causal_convolution(
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **kwargs: Any,
) -> Tensor:
    """Replace GLM's `causal_conv1d_forward`, with the same steps for one token as for many."""
    if cache is None:
        joined = pad(hidden_states, (conv1d.kernel_size[0], 0))
    else:
        joined = cache.update_conv_state(hidden_states, layer_idx, state_idx=state_idx)
    weight = conv1d.weight
    # A cache holds one token more than the convolution reads.
    result = convolve(joined[..., 1:].to(weight.dtype), weight, conv1d.bias, groups=len(weight))
    return (ACT2FN[activation](result) if activation else result).to(hidden_states.dtype)


def padding_mask(
    config: Any,
    inputs_embeds: Tensor,
    attention_mask: Tensor | None,
    cache: Any = None,
    past_key_values: Any = None,
    **kwargs: Any,
) -> Tensor | None:
    """Replace `create_recurrent_attention_mask`: mark real new tokens. A lone one always is."""
    if attention_mask is None:
        return None
    new = last(attention_mask, inputs_embeds.shape[1], 1)
    return new + (torch.ones_like(new).sum(1, keepdim=True) == 1) > 0


@torch.library.custom_op("mhc_hf::delta_rule", mutates_args=())
def delta_rule(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule token by token. Return the last state, and the outputs.

    All inputs but `state` are row vectors, [seq, batch, heads, 1, width].
    """
    outputs = []
    for q, k, v, d, b in zip(query, key, value, decay, beta, strict=True):
        state = state * d.mT
        state = state + k.mT * ((v - k @ state) * b)
        outputs.append(q @ state)
    return state, torch.stack(outputs)


@delta_rule.register_fake
def _(state: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Tensor) -> Any:
    return state.new_empty(state.shape), value.new_empty(value.shape)
