"""DeepSeek V4's attention, in which all heads share one key, without copying that for each."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Replace DeepSeek's `eager_attention_forward`, with half as many passes over the scores.

    A head's sink is the score of one more key, which is zero and so adds nothing to the result.
    """
    batch, heads, length, width = query.shape
    keys = functional.pad(key.squeeze(1), (0, 0, 0, 1))
    values = keys if value is key else functional.pad(value.squeeze(1), (0, 0, 0, 1))
    scores = (query * scaling).reshape(batch, heads * length, width) @ keys.mT
    scores = scores.view(batch, heads, length, keys.shape[1])
    if attention_mask is not None:
        scores = scores + functional.pad(attention_mask, (0, 1))
    scores = scores + functional.pad(module.sinks.view(heads, 1, 1), (key.shape[2], 0))
    weights = functional.dropout(scores.softmax(-1), dropout, module.training).to(value.dtype)
    result = weights.view(batch, heads * length, keys.shape[1]) @ values
    result = result.view(batch, heads, length, value.shape[-1]).transpose(1, 2)
    return result.contiguous(), weights.index_select(3, torch.arange(key.shape[2]))
