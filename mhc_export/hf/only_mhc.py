"""`--only-mhc`: a model's own decoder layers, with nothing in them but mHC and the norms."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from mhc_export import ops
from mhc_export.checkpoint.state_dicts import Keep
from mhc_export.checkpoint.weights import assign
from mhc_export.errors import InputError
from mhc_export.hf.patches import exportable
from mhc_export.hf.pretrained import MHC_MODULES, kept_in_fp32
from mhc_export.spec import Gate, Kind, Mix, Op, Recipe, Slot
from mhc_export.trace.loaded import Loaded

_NORMS = ("input_layernorm", "post_attention_layernorm")
_CANDIDATES = re.compile(r"hc_|_hc\.|norm\.weight$")  # spares renaming every expert's tensors


class _Family(NamedTuple):
    mix: Mix
    head: Gate
    attention_extras: int  # what attention returns beside its output


_FAMILIES = {
    "deepseek_v4": _Family(Mix.DEEPSEEK, Gate.OWN, 1),
    "hy_v4": _Family(Mix.IDENTITY, Gate.OWN, 2),
    "hy_v4_vl_text": _Family(Mix.IDENTITY, Gate.OWN, 2),
    "glm5_next_text": _Family(Mix.DEEPSEEK, Gate.MEAN, 2),
}


class _Rotate(nn.Module):
    """Takes a sublayer's place. With an identity, all streams would stay nearly parallel."""

    def __init__(self, extras: int = 0) -> None:
        super().__init__()
        self.extras = extras

    def forward(self, hidden_states: Tensor, **unused: Any) -> Any:
        rotated = torch.cat((hidden_states[..., 1:], hidden_states[..., :1]), -1)
        return (rotated, *[None] * self.extras) if self.extras else rotated


def check_family(config: Any) -> None:
    if config.get_text_config().model_type not in _FAMILIES:
        raise InputError(
            f"--only-mhc takes DeepSeek V4, HY V4 and GLM-5.3 models, not {config.model_type}. "
            "Export the whole model."
        )


def stand_in(
    model: Any,
    read: Callable[[Keep], Mapping[str, Tensor]],
    dtype: torch.dtype | None,
    inputs: Any,
) -> Loaded:
    """Prune `model`, which has no data yet, and `read` the weights of what is left."""
    if inputs is not None:
        raise InputError("--only-mhc makes its own inputs. Leave out the example inputs.")
    config = model.config.get_text_config()
    family = _FAMILIES[config.model_type]
    renamings = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    decoder = next(module for module in model.modules() if hasattr(module, "hc_head"))
    _prune(model, decoder, family)
    places = model.state_dict()

    @cache
    def place(name: str) -> str | None:
        """transformers' name for a checkpoint's tensor, or None if it is not needed."""
        if not _CANDIDATES.search(name):
            return None
        if name in places:
            return name
        own, _ = rename_source_key(name, renamings, [], model.base_model_prefix, places)
        return own if own in places or _is_mhc_of_unknown_layer(model, own) else None

    saved = read(lambda name: place(name) is not None)
    weights = {own: tensor for name, tensor in saved.items() if (own := place(name))}
    dtype = dtype or next((t.dtype for t in weights.values() if t.itemsize == 2), torch.float32)
    assign(model, dict(_cast(weights, dtype, kept_in_fp32(model, dtype))))

    def sampler(sizes: Mapping[str, int], seed: int) -> tuple[Tensor, ...]:
        shape = (sizes["batch"], sizes["seq"], config.hidden_size)
        return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype),)

    return Loaded(
        module=model,
        forward=partial(_forward, decoder),
        input_names=("inputs_embeds",),
        axes=(("batch", "seq", config.hidden_size),),
        example=sampler({"batch": 5, "seq": 7}, 0),
        example_origin="random",
        sampler=sampler,
        tracing=partial(_as_ops, decoder, family),
    )


def _cast(
    weights: Mapping[str, Tensor], dtype: torch.dtype, wide: set[str]
) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights.items():
        if tensor.itemsize == 1 or not tensor.is_floating_point():
            raise InputError(f"holds {name} as {tensor.dtype}. Dequantise the mHC weights.")
        yield name, tensor.detach().to("cpu", torch.float32 if name in wide else dtype)


def _is_mhc_of_unknown_layer(model: Any, name: str) -> bool:
    """Layers for multi-token prediction, which transformers ignores too, do not count."""
    ignored = any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected)
    return not ignored and not set(MHC_MODULES).isdisjoint(name.split("."))


def _prune(model: nn.Module, decoder: Any, family: _Family) -> None:
    for parent in [module for module in model.modules() if decoder in module.modules()]:
        for name, child in list(parent.named_children()):
            if decoder not in child.modules() and name not in ("layers", "hc_head", "norm"):
                delattr(parent, name)
    for layer in decoder.layers:
        linear = getattr(layer, "block_type", None) == "linear_attention"
        layer.self_attn, layer.mlp = _Rotate(0 if linear else family.attention_extras), _Rotate()


def _forward(decoder: Any, inputs_embeds: Tensor) -> dict[str, Tensor]:
    streams = inputs_embeds.unsqueeze(2).expand(-1, -1, decoder.config.hc_mult, -1).contiguous()
    for layer in decoder.layers:
        result = layer(streams)
        streams = result[0] if isinstance(result, tuple) else result
    return {"last_hidden_state": decoder.norm(decoder.hc_head(streams))}


@contextmanager
def _as_ops(decoder: Any, family: _Family) -> Iterator[None]:
    """Trace our ops in place of the layers' code, whose Sinkhorn rounds take minutes to trace.

    The checks of an export still compare with that code.
    """
    recipe = _recipe(decoder.config, family)

    def gated(op: Op, site: nn.Module, streams: Tensor) -> dict[Slot, Tensor]:
        weights = {Slot(name.removeprefix("hc_")): value for name, value in site.named_parameters()}
        return ops.call(op, recipe, {Slot.RESIDUAL: streams} | weights)

    def head(streams: Tensor) -> Tensor:
        return gated(Op(Kind.HEAD, gate=family.head), decoder.hc_head, streams)[Slot.HIDDEN]

    def layer_of(layer: Any, streams: Tensor) -> Tensor:
        for site, norm in zip(MHC_MODULES[:2], _NORMS, strict=True):
            gates = getattr(layer, site)(streams)
            given = {
                Slot.X: layer.mlp(getattr(layer, norm)(gates[Slot.LAYER_INPUT])),
                Slot.RESIDUAL: streams,
                Slot.POST: gates[Slot.POST_OUT],
                Slot.COMB: gates.get(Slot.COMB_OUT),
            }
            streams = ops.call(Op(Kind.POST, family.mix), recipe, given)[Slot.RESIDUAL_OUT]
        return streams

    forwards: dict[nn.Module, Any] = {decoder.hc_head: head}
    for layer in decoder.layers:
        forwards[layer] = partial(layer_of, layer)
        for site in (layer.attn_hc, layer.ffn_hc):
            forwards[site] = partial(gated, Op(Kind.PRE, family.mix), site)
    with exportable(decoder), ExitStack() as stack:
        for module, forward in forwards.items():
            stack.enter_context(patch.object(module, "forward", forward))
        yield


def _recipe(config: Any, family: _Family) -> Recipe:
    eps = config.hc_eps
    if family.mix is Mix.IDENTITY:
        return Recipe(config.rms_norm_eps, pre_eps=eps, post_mult=config.hc_magnitude, post_eps=eps)
    return Recipe(
        config.rms_norm_eps,
        pre_eps=eps,
        softmax_eps=eps,
        sinkhorn_eps=eps,
        sinkhorn_iters=max(config.hc_sinkhorn_iters, 1),  # transformers always does one round
    )
