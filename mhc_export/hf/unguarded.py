"""Calls that mean the same at every size, traced without shape guards.

To choose strides or a kernel, torch asks whether a length is 1. Each answer would become a guard,
and the export would refuse a single token. ONNX has no strides, and fails on sizes that do not
fit. Guards are held back as they arise, not dropped later: torch does not repeat one that it
already has, so the model's own branch on the same length would go unrecorded.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from mhc_export.torch_internals.symbolic import statically_known_true, without_guards

_SAME_AT_EVERY_SIZE = {
    torch.bmm,
    torch.matmul,
    torch.reshape,
    functional.conv1d,
    functional.linear,
    Tensor.contiguous,
    Tensor.flatten,
    Tensor.matmul,
    Tensor.reshape,
    Tensor.view,
}


class NoLayoutGuards(TorchFunctionMode):
    """While this is active, calls that mean the same at every size add no guard."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_guards(args) if func in _SAME_AT_EVERY_SIZE else nullcontext():
            if func is Tensor.flatten:
                args = (args[0].contiguous(), *args[1:])
            return func(*args, **(kwargs or {}))


def sdpa_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Call transformers' own function with no guards, as its branches only choose a kernel.

    A causal layer with no mask and more keys than queries keeps its guards: there the result
    differs.
    """
    settings = (dropout, scaling, is_causal, position_bias)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    square = statically_known_true(query.shape[2] == key.shape[2])
    guarded = causal and attention_mask is None and not square
    with nullcontext() if guarded else without_guards([query]):
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, *settings, **kwargs
        )
