"""Moves flat tensors into and out of transformers' cache layers, and gives layers that trace.

The stock layers branch on lengths and write in place, which a trace cannot keep.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DummyLayer, DynamicCompressedLayer, LinearAttentionLayer

from mhc_export.hf.selection import full_groups, last, with_rows


def traceable(layer: Any, past: int, window: int | None) -> Any:
    """Return an empty layer that does what `layer` does after `past` tokens, for any lengths."""
    if isinstance(layer, DummyLayer):
        return layer
    return _Recurrent() if isinstance(layer, LinearAttentionLayer) else _Attention(past, window)


def store(layer: Any, part: str, tensor: Tensor, window: int | None) -> None:
    """Put one tensor of the cache into its place in `layer`."""
    if part == "key":  # if the cache has values of their own, a later call stores them
        layer.keys, layer.values = tensor, tensor if window else tensor[..., :0]
    elif part == "value":
        layer.values = tensor
    elif part == "conv":
        layer.conv_states[0], layer.conv_kernel_size[0] = tensor, tensor.shape[-1]
        layer.is_conv_states_initialized[0] = layer.has_previous_state[0] = True
    elif part == "recurrent":
        layer.recurrent_states[0], layer.is_recurrent_states_initialized[0] = tensor, True
    elif part.endswith("_tail"):
        layer.compression_tails[part.removesuffix("_tail")] = tensor
    else:
        layer.compressed_states[part] = tensor


def fetch(layer: Any, part: str) -> Tensor:
    """Return what `layer` now holds in the place that `store` filled."""
    if part in ("key", "value"):
        return getattr(layer, f"{part}s")
    if part in ("conv", "recurrent"):
        return getattr(layer, f"{part}_states")[0]
    if part.endswith("_tail"):
        return layer.compression_tails[part.removesuffix("_tail")]
    return layer.compressed_states[part]


class _Attention(DynamicCompressedLayer):
    """Holds keys, values and compressed streams. Its window, if it has one, is always full."""

    def __init__(self, past: int, window: int | None) -> None:
        super().__init__()
        self.past, self.window = past, window

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        held = self.window - 1 if self.window else self.past
        return held + query_length, self.cumulative_length - held

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        keys = torch.cat((self.keys, key_states), 2)
        if self.window:
            self.keys: Tensor = last(keys, self.window - 1, 2)
            return keys, keys
        self.keys = keys
        self.values: Tensor = torch.cat((self.values, value_states), 2)
        return keys, self.values

    def update_compressed_states(
        self,
        states: Tensor,
        attention_mask: Tensor,
        query_length: int,
        group_size: int,
        name: str,
        tail: Tensor | None,
        groups: Tensor | None,  # unused: transformers keeps these to undo a step
    ) -> Tensor:
        counts, earlier = attention_mask, self.compressed_states[name]
        capacity = (self.past + query_length + group_size - 1) // group_size
        before = counts.select(1, counts.shape[1] - query_length - 1).unsqueeze(1)
        closed = full_groups(before, group_size)
        grown = torch.cat((earlier, torch.zeros_like(states)), 1)
        grown = with_rows(grown, closed + torch.arange(states.shape[1]), states)
        self.compressed_states[name] = grown.index_select(1, torch.arange(capacity))
        self.compression_tails[name] = tail
        return self.compressed_states[name]


class _Recurrent(LinearAttentionLayer):
    """Holds the last inputs of a linear attention's convolution, and its recurrent state."""

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def update_conv_state(self, conv_states: Tensor, state_idx: int) -> Tensor:
        joined = torch.cat((self.conv_states[state_idx], conv_states), -1)
        self.conv_states[state_idx] = last(joined, self.conv_kernel_size[state_idx], 2)
        return joined

    def update_recurrent_state(self, recurrent_states: Tensor, state_idx: int) -> Tensor:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states
