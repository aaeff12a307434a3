"""`--kv-cache`: one graph for the prompt and for each later step.

The graph and its oracle fill transformers' cache from the same flat tensors. The oracle then
runs the stock cache layers, whose Python branches on lengths a trace cannot keep.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicCompressedLayer

from mhc_export.errors import InputError
from mhc_export.hf.cache_layout import Entry, layout
from mhc_export.hf.calling import padded_mask, plain_settings, random_tokens
from mhc_export.hf.patches import exportable
from mhc_export.hf.selection import with_rows
from mhc_export.hf.shape_check import exact_shape
from mhc_export.hf.translations import TRANSLATIONS
from mhc_export.torch_internals.symbolic import assume
from mhc_export.trace.loaded import Loaded, Range


def with_cache(model: Any, inputs: Any) -> Loaded:
    entries = layout(model.config)
    if inputs is not None:
        raise InputError("--kv-cache makes its own inputs. Leave out the example inputs.")
    if not model.can_generate():
        raise InputError(
            f"--kv-cache needs a language-model head, which {type(model).__name__} lacks. "
            "Export the model's ForCausalLM class."
        )
    sampler = partial(_sample, model, entries)
    # Long enough that torch sees no compressed length of 0 or 1, and no two that are equal.
    past = 5 * max(entry.rate or 1 for entry in entries) + 18
    example = sampler({"batch": 3, "seq": 13, "total": past + 13}, 0)
    axes = (("batch", "seq"), ("batch", "total"), *(entry.axes for entry in entries))
    growing = {axis for entry in entries for axis in entry.axes[1:] if isinstance(axis, str)}
    return Loaded(
        module=model,
        forward=partial(_step, model, entries),
        input_names=(
            "input_ids",
            "attention_mask",
            *(f"past_key_values.{e.name}" for e in entries),
        ),
        axes=axes,
        example=example,
        example_origin="random",
        sampler=sampler,
        ranges=dict.fromkeys(growing, Range(0, None)),
        tracing=partial(exportable, model),
        translations=TRANSLATIONS,
    )


def _step(
    model: Any, entries: Sequence[Entry], input_ids: Tensor, mask: Tensor, *tensors: Tensor
) -> dict[str, Any]:
    batch, length = input_ids.shape
    assume(mask.shape[0] == batch)
    assume(mask.shape[1] >= length)
    past = mask.shape[1] - length
    # As in `generate`, padding takes no position.
    positions = (mask.cumsum(1) - 1).clamp_min(0).index_select(1, torch.arange(length) + past)

    cache = DynamicCache(config=model.config)
    window = getattr(model.config, "sliding_window", None)
    # A window that is not yet full holds masked tokens, as if the sequence began with padding.
    unseen = window - 1 if window else 0
    if torch.compiler.is_exporting():
        cache.layers[:] = [_Layer(past, window) for _ in cache.layers]
    for entry, tensor in zip(entries, tensors, strict=True):
        _store(cache.layers[entry.layer], entry.part, exact_shape(tensor, entry.shape(batch, past)))
    for layer in cache.layers:
        layer.is_initialized, layer.cumulative_length = True, past + unseen

    result = model(
        input_ids=input_ids,
        attention_mask=pad(mask, (unseen, 0)),
        position_ids=positions,
        cache=cache,
        **plain_settings(model) | {"use_cache": True},
    )
    present = {}
    for entry in entries:
        tensor = _fetch(cache.layers[entry.layer], entry.part)
        if entry.rate and unseen and not torch.compiler.is_exporting():
            # The stock layers made room for the padding above.
            tensor = tensor[:, : entry.shape(batch, mask.shape[1])[1]]
        present[entry.name] = tensor
    return {"logits": result.logits, "present": present}


def _store(layer: Any, part: str, tensor: Tensor) -> None:
    if part == "key":  # an entry for values, if there is one, follows
        layer.keys = layer.values = tensor
    elif part == "value":
        layer.values = tensor
    elif part.endswith("_tail"):
        layer.compression_tails[part.removesuffix("_tail")] = tensor
    else:
        layer.compressed_states[part] = tensor


def _fetch(layer: Any, part: str) -> Tensor:
    if part in ("key", "value"):
        return getattr(layer, f"{part}s")
    if part.endswith("_tail"):
        return layer.compression_tails[part.removesuffix("_tail")]
    return layer.compressed_states[part]


class _Layer(DynamicCompressedLayer):
    """A cache layer with no branch on a length. Its window, if it has one, is full."""

    def __init__(self, past: int, window: int | None) -> None:
        super().__init__()
        self.past, self.window = past, window

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        held = self.window - 1 if self.window else self.past
        return held + query_length, self.cumulative_length - held

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        length = keys.shape[2]
        keys, values = torch.cat((self.keys, keys), 2), torch.cat((self.values, values), 2)
        self.keys: Tensor = keys
        self.values: Tensor = values
        if self.window:
            self.keys = self.values = keys.index_select(2, torch.arange(self.window - 1) + length)
        return keys, values

    def update_compressed_states(
        self,
        states: Tensor,
        counts: Tensor,
        length: int,
        rate: int,
        name: str,
        tail: Tensor | None,
        groups: Tensor | None,
    ) -> Tensor:
        earlier = self.compressed_states[name]
        capacity = (self.past + length + rate - 1) // rate
        closed = counts.select(1, counts.shape[1] - length - 1).unsqueeze(1) // rate
        grown = torch.cat((earlier, torch.zeros_like(states)), 1)
        grown = with_rows(grown, closed + torch.arange(states.shape[1]), states)
        self.compressed_states[name] = grown.index_select(1, torch.arange(capacity))
        self.compression_tails[name] = tail
        return self.compressed_states[name]


def _sample(
    model: Any, entries: Sequence[Entry], sizes: Mapping[str, int], seed: int
) -> tuple[Tensor, ...]:
    """The cache's lengths follow from `total`, which is raised if it leaves no room for `seq`."""
    batch, length, total = sizes["batch"], sizes["seq"], sizes["total"]
    past = total - length if total > length else total - 1
    generator = torch.Generator().manual_seed(seed)
    return (
        random_tokens(model, batch, length, generator),
        padded_mask(batch, past + length),
        *(torch.randn(e.shape(batch, past), generator=generator).to(model.dtype) for e in entries),
    )
