"""`--kv-cache` for transformers models: one graph for the prompt and for each later step.

The trace and the eager run that checks it fill transformers' cache from the same flat tensors. The
eager run uses the stock cache layers, whose branches on lengths a trace cannot keep.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from mhc_export.errors import InputError
from mhc_export.hf import padding
from mhc_export.hf.cache_layers import fetch, store, traceable
from mhc_export.hf.cache_layout import (
    Entry,
    cached_call,
    empty_cache,
    fixed_window,
    layout,
    own_cache,
)
from mhc_export.hf.calling import padded_mask, position_limit, random_tokens
from mhc_export.hf.patches import exportable
from mhc_export.hf.selection import last
from mhc_export.hf.shape_check import exact_shape
from mhc_export.hf.translations import TRANSLATIONS
from mhc_export.torch_internals.symbolic import assume
from mhc_export.trace.loaded import Loaded, Range

_Step = TypeVar("_Step", bound=Loaded)


def with_cache(model: Any, settings: Mapping[str, Any]) -> Loaded:
    """Wrap `model` as one step: from new tokens and a cache to logits and the next cache.

    `settings` are further arguments for the model.
    """
    if not model.can_generate():
        raise InputError(
            f"--kv-cache needs a language-model head, which {type(model).__name__} lacks. "
            "Export the model's ForCausalLM class."
        )
    own = own_cache(model)
    entries = layout(model, own)
    sampler = partial(_sample, model, entries, own)
    # The example is so long that no compressed length is 0 or 1, and no two are equal.
    past = 5 * max(entry.rate or 1 for entry in entries) + 18
    example = sampler({"batch": 3, "seq": 13, "total": past + 13}, 0)
    axes = (("batch", "seq"), ("batch", "total"), *(entry.axes for entry in entries))
    growing = {axis for entry in entries for axis in entry.axes[1:] if isinstance(axis, str)}
    limit = position_limit(model)
    ranges = dict.fromkeys(growing, Range(0, limit and limit - 1))
    return Loaded(
        module=model,
        forward=partial(_step, model, entries, settings),
        input_names=(
            "input_ids",
            "attention_mask",
            *(f"past_key_values.{e.name}" for e in entries),
        ),
        axes=axes,
        example=example,
        example_origin="random",
        sampler=sampler,
        ranges=ranges | dict.fromkeys(("seq", "total"), Range(1, limit)),
        tracing=partial(exportable, model),
        translations=TRANSLATIONS,
    )


def with_real_new_tokens(step: _Step) -> _Step:
    """Return `step` with sample inputs whose padding lies only among the earlier tokens.

    In a file from before the contract of sizes, padding attends to nothing. Its numbers at padding
    then differ from ours and mean nothing, so a check must not make it compute any.
    """

    def unpadded(input_ids: Tensor, mask: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        trailing = mask.flip(1).cumsum(1).flip(1) == 0  # would become a hole, which some refuse
        mask = mask.masked_fill(trailing, 1)
        mask[:, -input_ids.shape[1] :] = 1
        return input_ids, mask, *cache

    return replace(
        step,
        example=unpadded(*step.example),
        sampler=lambda sizes, seed: unpadded(*step.sampler(sizes, seed)),
    )


def _step(
    model: Any,
    entries: Sequence[Entry],
    settings: Mapping[str, Any],
    input_ids: Tensor,
    mask: Tensor,
    *tensors: Tensor,
) -> dict[str, Any]:
    """Run the model on new tokens. `tensors` hold the cache, in the order of `entries`."""
    batch, length = input_ids.shape
    total = mask.shape[1]
    assume(mask.shape[0] == batch)
    assume(total >= length)
    past = total - length
    # As in `generate`, padding takes no position.
    positions = (last(mask.cumsum(1), length, 1) - 1).clamp_min(0)

    cache, window = empty_cache(model), fixed_window(model)
    unseen = window - 1 if window else 0
    if unseen:
        mask = padding.behind_window(mask, length, unseen)
    if not padding.takes_holes(model):
        input_ids = padding.refusing_holes(input_ids, mask)
    if torch.compiler.is_exporting():
        cache.layers[:] = [traceable(layer, past, window) for layer in cache.layers]
    for entry, tensor in zip(entries, tensors, strict=True):
        layer = cache.layers[entry.layer]
        store(layer, entry.part, exact_shape(tensor, entry.shape(batch, past)), window)
        layer.is_initialized, layer.cumulative_length = True, past + unseen

    inputs = {"input_ids": input_ids, "attention_mask": mask, "position_ids": positions}
    with padding.passing_over(model, cache, mask, length, unseen):
        result = cached_call(model, cache, **inputs, **settings)
    present = {}
    for entry in entries:
        tensor = fetch(cache.layers[entry.layer], entry.part)
        if entry.rate and unseen and not torch.compiler.is_exporting():
            # The stock layers also made entries for the padding that `behind_window` added.
            tensor = tensor[:, : entry.shape(batch, total)[1]]
        present[entry.name] = tensor
    return {"logits": result.logits, "present": present}


def _sample(
    model: Any,
    entries: Sequence[Entry],
    own: Mapping[tuple[int, str], Tensor],
    sizes: Mapping[str, int],
    seed: int,
) -> tuple[Tensor, ...]:
    """Draw the inputs of a step. `total` is raised if it leaves no room for `seq`."""
    batch, length, total = sizes["batch"], sizes["seq"], sizes["total"]
    past = total - length if total > length else total - 1
    if limit := position_limit(model):
        past = max(min(past, limit - length), 0)
    generator = torch.Generator().manual_seed(seed)
    tokens, mask = random_tokens(model, batch, length, generator), padded_mask(batch, past + length)
    if padding.takes_holes(model):
        # Pad the new turn of some rows on its left, and put holes into others' earlier turns.
        mask[1::3, past : past + length // 2] = 0
        mask[2::3, 1:past] *= torch.rand(mask[2::3, 1:past].shape, generator=generator) < 0.7
    cache = [_like_own(e, own[e.layer, e.part][0], mask[:, :past], generator) for e in entries]
    return tokens, mask, *cache


def _like_own(entry: Entry, real: Tensor, mask: Tensor, generator: torch.Generator) -> Tensor:
    """Draw the cache after the tokens of `mask`: entries of the `real` cache, varied by a tenth.

    On a cache of plain noise a trained model magnifies rounding until no comparison can decide.
    """
    shape, real = entry.shape(*mask.shape), real.float()
    if entry.part not in ("conv", "recurrent"):  # these two have no axis of tokens
        filled = real.movedim(-2, 0).flatten(1).any(1).nonzero().flatten()
        choices = filled[1:] if len(filled) > 1 else filled.new_zeros(1)
        places = choices[torch.randint(len(choices), (shape[0], shape[-2]), generator=generator)]
        if entry.part in ("key", "value") and entry.rate:
            # A model relies most on its first token, so that stands at each row's first place.
            places = places.masked_fill(mask.cumsum(1) == 1, 0)
        real = real[..., places, :].movedim(-3, 0)
    if entry.group:  # zeros follow the tokens of the group that is open
        used = shape[1] - entry.group + mask.sum(1, keepdim=True) % entry.group
        real = real * (torch.arange(shape[1]) < used).unsqueeze(-1)
    varied = real * (1 + torch.randn(shape, generator=generator) / 10)
    return varied.to(entry.dtype).contiguous()
