"""The tensors that carry a generation from one call to the next."""

from typing import Any, NamedTuple

import torch

from mhc_export.errors import InputError
from mhc_export.trace.loaded import Axes


class Entry(NamedTuple):
    layer: int
    part: str  # key, value, or a compressed stream (compressor, indexer) or its `_tail`
    axes: Axes
    rate: int | None = None  # tokens to an element of the axis that grows; None for a fixed shape

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.part}"

    def shape(self, batch: int, past: int) -> tuple[int, ...]:
        """The shape after `past` tokens."""
        rate = self.rate or 1
        # The maximum only spares the trace a guard that the count is not negative.
        grown = past if rate == 1 else torch.sym_max((past + rate - 1) // rate, 0)
        return (batch, *(grown if isinstance(axis, str) else axis for axis in self.axes[1:]))


def layout(config: Any) -> list[Entry]:
    families = {"deepseek_v4": _deepseek_layer, "hy_v4": _hy_layer}
    if config.model_type not in families:
        raise InputError(
            f"--kv-cache takes {' and '.join(families)} models, not {config.model_type}. "
            "Export without it: that graph reads the whole sequence on each call."
        )
    layers = range(config.num_hidden_layers)
    return [entry for layer in layers for entry in families[config.model_type](config, layer)]


def _deepseek_layer(config: Any, layer: int) -> list[Entry]:
    """Keys serve as values too. The window is right-aligned, so its shape never changes."""
    entries = [Entry(layer, "key", ("batch", 1, config.sliding_window - 1, config.head_dim))]
    kind = config.layer_types[layer]
    if kind == "sliding_attention":
        return entries
    rate, widths, spanned = config.compress_rates[kind], {"compressor": config.head_dim}, 1
    if kind == "compressed_sparse_attention":
        widths["indexer"], spanned = config.index_head_dim, 2
    for stream, width in widths.items():
        entries += [
            Entry(layer, stream, ("batch", f"past_groups_of_{rate}", width), rate),
            Entry(layer, f"{stream}_tail", ("batch", spanned * rate, 2 * spanned * width)),
        ]
    return entries


def _hy_layer(config: Any, layer: int) -> list[Entry]:
    """As in transformers, `key` is the latent of keys and values, and `value` the rotary key."""
    entries = [
        Entry(layer, "key", ("batch", 1, "past", config.kv_lora_rank), 1),
        Entry(layer, "value", ("batch", 1, "past", config.qk_rope_head_dim), 1),
    ]
    if config.indexer_types[layer] == "full":
        entries.append(Entry(layer, "indexer", ("batch", "past", config.index_head_dim), 1))
    return entries
