"""`--only-mhc`: a model's decoder layers, with nothing in them but mHC and the norms.

The file is traced from our own ops, as tracing Sinkhorn's rounds in every layer takes minutes.
Where transformers has the model's class, the checks compare with that class's code.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from mhc_export.checkpoint.state_dicts import Keep
from mhc_export.checkpoint.weights import assign
from mhc_export.errors import InputError
from mhc_export.hf import foreign, mhc_chain
from mhc_export.hf.mhc_chain import Maths
from mhc_export.hf.patches import exportable
from mhc_export.hf.pretrained import MHC_MODULES, kept_in_fp32
from mhc_export.spec import Gate, Mix
from mhc_export.trace.loaded import Loaded

Reader = Callable[[Keep], Mapping[str, Tensor]]  # gives the tensors whose names it is asked for

_CANDIDATES = re.compile(r"hc_|_hc\.|norm\.weight$")  # only these names are worth renaming


class _Family(NamedTuple):
    maths: Maths
    attention_extras: int  # how many more results its attention returns beside the output


_FAMILIES = {
    "deepseek_v4": _Family(Maths(Mix.DEEPSEEK, Gate.OWN), 1),
    "hy_v4": _Family(Maths(Mix.IDENTITY, Gate.OWN), 2),
    "hy_v4_vl_text": _Family(Maths(Mix.IDENTITY, Gate.OWN), 2),
    "glm5_next_text": _Family(Maths(Mix.DEEPSEEK, Gate.MEAN), 2),
}


class _Rotate(nn.Module):
    """Takes a sublayer's place in transformers' layer, and so uses none of its other arguments."""

    def __init__(self, extras: int = 0) -> None:
        super().__init__()
        self.extras = extras

    def forward(self, hidden_states: Tensor, **unused: Any) -> Any:
        rotated = mhc_chain.rotated(hidden_states)
        return (rotated, *[None] * self.extras) if self.extras else rotated


def check_family(config: Any) -> None:
    """Refuse a model of transformers that has no mHC which we know by name."""
    if config.get_text_config().model_type not in _FAMILIES:
        raise InputError(
            "--only-mhc takes DeepSeek V4 and V4.1, HY V4, HY V4 Flash and GLM-5.3 models, not "
            f"{config.model_type}. Export the whole model."
        )


def stand_in(model: Any, read: Reader, dtype: torch.dtype | None) -> Loaded:
    """Prune transformers' `model`, which has no data yet, and `read` the weights that are left."""
    family = _FAMILIES[model.config.get_text_config().model_type]
    renamings = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    decoder = next(module for module in model.modules() if hasattr(module, "hc_head"))
    _prune(model, decoder, family)
    places = model.state_dict()

    def place(name: str) -> str | None:
        if name in places:
            return name
        own, _ = rename_source_key(name, renamings, [], model.base_model_prefix, places)
        return own if own in places or _is_mhc_of_unknown_layer(model, own) else None

    dtype = _fill(model, read, place, dtype, partial(kept_in_fp32, model))
    loaded = _loaded(model, decoder, family.maths, dtype)
    return replace(loaded, tracing=partial(_as_ops, decoder, family.maths))


def foreign_stand_in(decoder: foreign.Decoder, read: Reader, dtype: torch.dtype | None) -> Loaded:
    """Do what `stand_in` does, for a family that transformers has no class for."""
    dtype = _fill(decoder, read, decoder.place, dtype or decoder.dtype, lambda _: decoder.places)
    return _loaded(decoder, decoder, decoder.maths, dtype)


def _fill(
    model: nn.Module,
    read: Reader,
    place: Callable[[str], str | None],
    dtype: torch.dtype | None,
    wide: Callable[[torch.dtype], Collection[str]],
) -> torch.dtype:
    """Give `model` the tensors that have a `place`, those that are `wide` in fp32.

    Returns the dtype of the streams: `dtype`, or else that of the checkpoint.
    """
    place = cache(place)
    saved = read(lambda name: bool(_CANDIDATES.search(name) and place(name)))
    weights = {own: tensor for name, tensor in saved.items() if (own := place(name))}
    dtype = dtype or next((t.dtype for t in weights.values() if t.itemsize == 2), torch.float32)
    kept = wide(dtype)
    for name, tensor in weights.items():
        if tensor.itemsize == 1 or not tensor.is_floating_point():
            raise InputError(f"holds {name} as {tensor.dtype}. Dequantise the mHC weights.")
        weights[name] = tensor.detach().to("cpu", torch.float32 if name in kept else dtype)
    assign(model, weights)
    return dtype


def _loaded(model: nn.Module, decoder: Any, maths: Maths, dtype: torch.dtype) -> Loaded:
    width = decoder.config.hidden_size

    def sampler(sizes: Mapping[str, int], seed: int) -> tuple[Tensor, ...]:
        shape = (sizes["batch"], sizes["seq"], width)
        return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype),)

    return Loaded(
        module=model,
        forward=partial(mhc_chain.run, decoder, maths),
        input_names=("inputs_embeds",),
        axes=(("batch", "seq", width),),
        example=sampler({"batch": 5, "seq": 7}, 0),
        example_origin="random",
        sampler=sampler,
        tracing=partial(exportable, decoder),
    )


def _is_mhc_of_unknown_layer(model: Any, name: str) -> bool:
    """Return whether `name` is mHC of a layer that `model` lacks and does not ignore.

    transformers ignores the layers for multi-token prediction.
    """
    ignored = any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected)
    return not ignored and not set(MHC_MODULES).isdisjoint(name.split("."))


def _prune(model: nn.Module, decoder: Any, family: _Family) -> None:
    """Delete all but the layers, the head and the last norm, and make each sublayer a rotation."""
    for parent in [module for module in model.modules() if decoder in module.modules()]:
        for name, child in list(parent.named_children()):
            if decoder not in child.modules() and name not in ("layers", "hc_head", "norm"):
                delattr(parent, name)
    for layer in decoder.layers:
        linear = getattr(layer, "block_type", None) == "linear_attention"
        layer.self_attn, layer.mlp = _Rotate(0 if linear else family.attention_extras), _Rotate()


@contextmanager
def _as_ops(decoder: Any, maths: Maths) -> Iterator[None]:
    """Make the decoder call our ops while it is traced. It is our own copy, so that is safe."""
    with exportable(decoder), ExitStack() as stack:
        for module, forward in mhc_chain.op_forwards(decoder, maths).items():
            stack.enter_context(patch.object(module, "forward", forward))
        yield
