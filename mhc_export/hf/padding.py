"""Makes a cached step skip padding, wherever in the mask it stands.

A batch's later turns differ in length, so padding comes to lie between real tokens: a hole.
transformers counts a hole's places in its windows and runs its recurrences through them, so a row's
answer would depend on its neighbours. Here each row's real tokens get what they would get with no
padding. The trace and the model's eager code both run under these changes.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import masking_utils

from mhc_export.hf.selection import last
from mhc_export.patching import replaced


def takes_holes(model: Any) -> bool:
    """Return whether `passing_over` covers all the ways in which `model` measures distance."""
    config = model.config.get_text_config(decoder=True)
    own_windows = config.model_type == "gpt_neo" or getattr(config, "attention_chunk_size", None)
    told_positions = "position_ids" in inspect.signature(model.forward).parameters
    return not own_windows and (told_positions or config.model_type == "bloom")


def refusing_holes(input_ids: Tensor, mask: Tensor) -> Tensor:
    """Move the ids of each row with a hole past every vocabulary, so that their lookup fails."""
    seen = mask.cumsum(1)
    inside = (mask == 0) & (seen > 0) & (seen < mask.sum(1, keepdim=True))
    return input_ids + inside.sum(1, keepdim=True).clamp_max(1) * (1 << 30)


def behind_window(mask: Tensor, length: int, held: int) -> Tensor:
    """Rewrite the mask for a model whose cache holds only the last `held` real keys.

    Each row's earlier tokens move to the right, and `held` places of padding come first, which
    stand for the part of a window that is not yet full.
    """
    new = last(mask, length, 1)
    places = torch.arange(held + mask.shape[1])
    earlier = mask.sum(1, keepdim=True) - new.sum(1, keepdim=True)
    start = held + mask.shape[1] - length
    given = torch.cat((mask.new_zeros(mask.shape[0], held), mask), 1)
    return torch.where(places < start, (places >= start - earlier).to(mask.dtype), given)


@contextmanager
def passing_over(model: Any, cache: Any, mask: Tensor, length: int, held: int) -> Iterator[None]:
    """Make `model` skip the padding in `mask`, whose last `length` tokens are new.

    `held` is how many keys a layer of `cache` keeps, or 0 if it keeps all.
    """
    real = last(mask, length, 1)

    def sliding_window_overlay(sliding_window: int) -> Callable[..., Tensor]:
        counts = mask.cumsum(1)
        return lambda row, _, query, key: counts[row, key] > counts[row, query] - sliding_window

    with ExitStack() as stack:
        stack.enter_context(
            replaced(masking_utils, "sliding_window_overlay", sliding_window_overlay)
        )
        stack.enter_context(_seeing_itself(real))
        if held:
            stack.enter_context(_keeping_real_keys(cache, _Closed(real, held)))
        if linear := [part for part in model.modules() if _is_linear_attention(part)]:
            closed = _Closed(real, linear[0].conv_kernel_size)
            stack.enter_context(_convolving(sys.modules[type(linear[0]).__module__], closed))
        for part in linear:  # at padding the state neither decays nor is written to
            stack.enter_context(_at_padding(part.forget_gate, real, 0))
            stack.enter_context(_at_padding(part.b_proj, real, -torch.inf))
        yield


@contextmanager
def _seeing_itself(real: Tensor) -> Iterator[None]:
    """Let each new token that is padding attend to its own key. Real tokens see what they saw.

    Padding on the left has no other key. No model is trained on attention over nothing, and the
    later layers of a trained one then magnify rounding until no two runtimes agree.
    """
    selected = masking_utils.build_selection_mask

    def padding_mask_function(padding_mask: Tensor) -> Callable[..., Tensor]:
        return lambda row, _, query, key: padding_mask[row, key] | (key == query)

    def build_selection_mask(topk_indices: Tensor, kv_length: int) -> Tensor:
        keys = torch.arange(kv_length)
        own = keys == last(keys, real.shape[1], 0).unsqueeze(1)
        return selected(topk_indices, kv_length) | (own & (real == 0).unsqueeze(-1))

    with (
        replaced(masking_utils, "padding_mask_function", padding_mask_function),
        replaced(masking_utils, "build_selection_mask", build_selection_mask),  # sparse attention
    ):
        yield


class _Closed:
    """Reorders new entries, which follow `held` earlier ones, so that all padding comes first."""

    def __init__(self, real: Tensor, held: int) -> None:
        self.real, self.held = real, held

    @cached_property
    def places(self) -> Tensor:
        """Return the place that each entry moves to."""
        real = torch.cat((self.real.new_ones(self.real.shape[0], self.held), self.real), 1)
        padding = (1 - real).cumsum(1)
        moved = torch.arange(real.shape[1]) + (1 - real).sum(1, keepdim=True) - padding
        return torch.where(real > 0, moved, padding - 1)

    @cached_property
    def sources(self) -> Tensor:
        """Return the entry that moves to each place."""
        entries = torch.arange(self.places.shape[1]).expand_as(self.places)
        return self.places.scatter(1, self.places, entries)


def _keeping_real_keys(cache: Any, closed: _Closed) -> Any:
    """Patch the cache so that its window keeps the last real keys, and no padding."""
    stock, kept = cache.update, last(closed.sources, closed.held, 1)[:, None, :, None]

    def update(keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        keys, values = stock(keys, values, layer, *args, **kwargs)
        cache.layers[layer].keys = keys.gather(2, kept.expand(-1, keys.shape[1], -1, keys.shape[3]))
        return keys, values

    return mock.patch.object(cache, "update", update)


def _convolving(home: Any, closed: _Closed) -> Any:
    """Patch the convolution in the module `home`, so that it reads only real tokens."""
    stock = home.causal_conv1d_forward

    def picked(tensor: Tensor, places: Tensor) -> Tensor:
        return tensor.gather(2, places.unsqueeze(1).expand(-1, tensor.shape[1], -1))

    def convolve(  # `replaced` compares these parameters with those of transformers' function
        conv1d: Any,
        hidden_states: Tensor,
        cache: Any,
        layer_idx: int,
        activation: str | None = None,
        state_idx: int = 0,
        **kwargs: Any,
    ) -> Tensor:
        states, length = cache.layers[layer_idx].conv_states, hidden_states.shape[2]
        joined = torch.cat((states[state_idx], hidden_states), 2)
        states[state_idx] = picked(
            joined, closed.sources.index_select(1, torch.arange(closed.held))
        )
        new = picked(joined, last(closed.sources, length, 1))
        result = stock(conv1d, new, cache, layer_idx, activation, state_idx, **kwargs)
        return picked(result, (last(closed.places, length, 1) - closed.held).clamp_min(0))

    return replaced(home, "causal_conv1d_forward", convolve)


def _at_padding(module: Any, real: Tensor, value: float) -> Any:
    """Overwrite the result of `module` with `value` at each new token that is padding."""

    def hook(module: Any, args: Any, result: Tensor) -> Tensor:
        return result.masked_fill((real == 0).view(*real.shape, *[1] * (result.ndim - 2)), value)

    return module.register_forward_hook(hook)


def _is_linear_attention(module: Any) -> bool:
    return type(module).__name__ == "Glm5NextTextLinearAttention"
