"""Lists the tensors in which a transformers model carries a generation from call to call."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from mhc_export.errors import InputError
from mhc_export.failures import describe
from mhc_export.hf.cache_layers import fetch
from mhc_export.hf.calling import plain_settings, position_limit, random_tokens
from mhc_export.hf.config import silenced
from mhc_export.trace.loaded import Axes, inference

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "dummy"}
_PROBED_TOKENS = 19  # a prime, so that the last group of a compressed stream is open
_MAX_ELEMENTS = 1 << 28  # for each sequence, before its first token
_ADVICE = "Export without it: that graph reads the whole sequence on each call."


class Entry(NamedTuple):
    """One tensor of the cache."""

    layer: int
    part: str  # key, value, conv, recurrent, a compressed stream (compressor, indexer) or its tail
    axes: Axes
    rate: int | None = None  # tokens for each element of the growing axis; None if none grows
    dtype: torch.dtype | None = None  # None means the model's own dtype
    group: int | None = None  # for a tail, the tokens in one group

    @property
    def name(self) -> str:
        """The name after `past_key_values.` in the input, and after `present.` in the output."""
        return f"{self.layer}.{self.part}"

    def shape(self, batch: int, past: int) -> tuple[int, ...]:
        """Return the tensor's shape after `past` tokens."""
        rate = self.rate or 1
        # The maximum only spares the trace a guard that the count is not negative.
        grown = past if rate == 1 else torch.sym_max((past + rate - 1) // rate, 0)
        return (batch, *(grown if isinstance(axis, str) else axis for axis in self.axes[1:]))


def check_supported(config: Any) -> None:
    """Refuse a model whose config already shows that its cache cannot be exported."""
    text = config.get_text_config(decoder=True)
    if text.model_type in _FAMILIES:
        _family_entries(text)
    elif config.is_encoder_decoder:
        raise InputError(
            f"--kv-cache takes decoders, and {config.model_type} has an encoder too. {_ADVICE}"
        )
    elif other := sorted(set(cache_utils.get_layer_types_and_kwargs(text)[0]) - _PLAIN_LAYERS):
        raise InputError(
            "--kv-cache takes DeepSeek V4, HY V4, GLM-5.3 and decoders that cache plain keys and "
            f"values, but {config.model_type} has {other[0]} layers. {_ADVICE}"
        )


def layout(model: Any, own: Mapping[tuple[int, str], Tensor]) -> list[Entry]:
    """List the tensors of the model's cache, layer by layer. `own` is the result of `own_cache`.

    Configs have no common way to say how wide plain keys and values are, so `own` tells that.
    """
    if (config := model.config.get_text_config(decoder=True)).model_type in _FAMILIES:
        return [
            entry._replace(dtype=entry.dtype or model.dtype) for entry in _family_entries(config)
        ]
    return [
        Entry(index, part, ("batch", tensor.shape[1], "past", tensor.shape[3]), 1, tensor.dtype)
        for (index, part), tensor in own.items()
    ]


def fixed_window(model: Any) -> int | None:
    """Return the window's size if the model keeps keys for that many tokens only, or else None."""
    return model.config.sliding_window if model.config.model_type == "deepseek_v4" else None


def empty_cache(model: Any) -> Any:
    """Make transformers' own cache for `model`, in which only a fixed window ever drops a key."""
    cache = cache_utils.DynamicCache(config=model.config)
    for index, layer in enumerate(cache.layers):
        if type(layer) is cache_utils.DynamicSlidingWindowLayer and not fixed_window(model):
            cache.layers[index] = cache_utils.DynamicLayer()
    return cache


def cached_call(model: Any, cache: Any, **inputs: Any) -> Any:
    """Run `model` on `cache`, which it updates. Positions are left out if it takes none."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        inputs.pop("position_ids", None)
    return model(**inputs, cache=cache, **plain_settings(model) | {"use_cache": True})


def own_cache(model: Any) -> dict[tuple[int, str], Tensor]:
    """Run `model` on a few random tokens, and return its cached tensors by layer and part."""
    cache, kind = empty_cache(model), type(model).__name__
    length = min(_PROBED_TOKENS, position_limit(model) or _PROBED_TOKENS)
    tokens = random_tokens(model, 1, length, torch.Generator().manual_seed(0))
    try:
        with inference(model), silenced():
            cached_call(model, cache, input_ids=tokens, attention_mask=torch.ones_like(tokens))
    except Exception as error:  # a model with a cache of its own kind fails in its own way
        raise InputError(
            f"--kv-cache: {kind} does not run on a plain cache: {describe(error)} {_ADVICE}"
        ) from error
    if (config := model.config.get_text_config(decoder=True)).model_type in _FAMILIES:
        return {
            (e.layer, e.part): fetch(cache.layers[e.layer], e.part) for e in _family_entries(config)
        }
    held = {
        (index, part): tensor
        for index, layer in enumerate(cache.layers)
        for part, tensor in (("key", layer.keys), ("value", layer.values))
        if tensor is not None
    }
    if not held or any(t.ndim != 4 or t.shape[::2] != (1, length) for t in held.values()):
        raise InputError(f"--kv-cache: {kind} caches no key and value for each token. {_ADVICE}")
    return held


def _family_entries(config: Any) -> list[Entry]:
    """List the cache of a family with mHC from its config, and refuse one that is too large."""
    layers = range(config.num_hidden_layers)
    entries = [entry for layer in layers for entry in _FAMILIES[config.model_type](config, layer)]
    if (size := sum(math.prod(entry.shape(1, 0)) for entry in entries)) > _MAX_ELEMENTS:
        raise InputError(
            f"its config gives each sequence a cache of {size:,} numbers before its first token, "
            f"above the limit of {_MAX_ELEMENTS:,}. Correct the size in it that is too large."
        )
    return entries


def _deepseek_layer(config: Any, layer: int) -> list[Entry]:
    """List one layer's cache. Its keys serve as values too, and their window has a fixed shape."""
    entries = [Entry(layer, "key", ("batch", 1, config.sliding_window - 1, config.head_dim))]
    kind = config.layer_types[layer]
    if kind == "sliding_attention":
        return entries
    rate, overlapping = config.compress_rates[kind], kind == "compressed_sparse_attention"
    entries += _compressed(layer, "compressor", config.head_dim, rate, 1 + overlapping)
    if overlapping:
        entries += _compressed(layer, "indexer", config.index_head_dim, rate, 2)
    return entries


def _hy_layer(config: Any, layer: int) -> list[Entry]:
    entries = _latent(config, layer)
    if config.indexer_types[layer] == "full":
        entries.append(Entry(layer, "indexer", ("batch", "past", config.index_head_dim), 1))
    return entries


def _glm_layer(config: Any, layer: int) -> list[Entry]:
    if config.layer_types[layer] == "linear_attention":
        heads, width = config.linear_num_heads, config.linear_head_dim
        return [
            Entry(layer, "conv", ("batch", 3 * heads * width, config.linear_conv_kernel_dim)),
            Entry(layer, "recurrent", ("batch", heads, width, width), dtype=torch.float32),
        ]
    entries = _latent(config, layer)
    if config.indexer_types[layer] == "full":
        entries += _compressed(layer, "indexer", config.index_head_dim, config.index_kpool, 1)
    return entries


def _latent(config: Any, layer: int) -> list[Entry]:
    """List a latent attention's cache. As in transformers, `value` holds the rotary key."""
    widths = {"key": config.kv_lora_rank, "value": config.qk_rope_head_dim}
    return [Entry(layer, part, ("batch", 1, "past", n), 1) for part, n in widths.items() if n]


def _compressed(layer: int, stream: str, width: int, rate: int, spanned: int) -> list[Entry]:
    """List a stream with one entry for each `rate` tokens, and the tail of its open groups."""
    return [
        Entry(layer, stream, ("batch", f"past_groups_of_{rate}", width), rate),
        Entry(layer, f"{stream}_tail", ("batch", spanned * rate, 2 * spanned * width), group=rate),
    ]


_FAMILIES = {"deepseek_v4": _deepseek_layer, "hy_v4": _hy_layer, "glm5_next_text": _glm_layer}
