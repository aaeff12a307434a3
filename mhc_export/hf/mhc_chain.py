"""Runs a decoder's mHC as a chain of our own ops, with a rotation in place of each sublayer.

A decoder here has `layers`, `hc_head` and `norm`, and each layer has the modules of `SITES`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mhc_export import ops
from mhc_export.spec import Gate, Kind, Mix, Op, Recipe, Slot

# A layer's mHC modules, and the norm that follows each.
SITES = {"attn_hc": "input_layernorm", "ffn_hc": "post_attention_layernorm"}


class Maths(NamedTuple):
    """Which variant of mHC a family has."""

    mix: Mix
    head: Gate
    gate: Gate = Gate.OWN

    def recipe(self, config: Any) -> Recipe:
        """Read the recipe of a model from its config."""
        eps = config.hc_eps
        shared = {"rms_eps": config.rms_norm_eps, "pre_eps": eps}
        if self.mix is Mix.IDENTITY:
            return Recipe(**shared, post_mult=config.hc_magnitude, post_eps=eps)
        rounds = max(config.hc_sinkhorn_iters, 1)  # transformers always does one
        return Recipe(**shared, softmax_eps=eps, sinkhorn_eps=eps, sinkhorn_iters=rounds)


def rotated(hidden_states: Tensor) -> Tensor:
    """Rotate the channels, in a sublayer's place. An identity would leave the streams parallel."""
    return torch.cat((hidden_states[..., 1:], hidden_states[..., :1]), -1)


def run(decoder: Any, maths: Maths, inputs_embeds: Tensor) -> dict[str, Tensor]:
    """Compute the last hidden states, through whichever `forward` the modules have now."""
    streams = inputs_embeds.unsqueeze(2).expand(-1, -1, decoder.config.hc_mult, -1).contiguous()
    delayed = []
    if maths.gate is Gate.DELAYED:  # the first site takes stream 0
        first = (torch.arange(streams.shape[2]) == 0).float().unsqueeze(-1)
        delayed = [first.expand(*streams.shape[:3], 1)]
    for layer in decoder.layers:
        result = layer(streams, *delayed)
        streams, *extras = result if isinstance(result, tuple) else (result,)
        delayed = extras[: len(delayed)]
    return {"last_hidden_state": decoder.norm(decoder.hc_head(streams, *delayed))}


def op_forwards(decoder: Any, maths: Maths) -> dict[nn.Module, Callable[..., Any]]:
    """Make a `forward` for each mHC module and each layer, which calls our ops on its weights."""
    recipe = maths.recipe(decoder.config)

    def gated(op: Op, site: nn.Module, streams: Tensor, pre: Tensor | None = None) -> Any:
        weights = {Slot(name.removeprefix("hc_")): value for name, value in site.named_parameters()}
        return ops.call(op, recipe, {Slot.RESIDUAL: streams, Slot.PRE: pre} | weights)  # type: ignore[arg-type]

    def head(streams: Tensor, pre: Tensor | None = None) -> Tensor:
        return gated(Op(Kind.HEAD, gate=maths.head), decoder.hc_head, streams, pre)[Slot.HIDDEN]

    def layer_of(layer: Any, streams: Tensor, pre: Tensor | None = None) -> Any:
        for site, norm in SITES.items():
            gates = getattr(layer, site)(streams, pre)
            given = {
                Slot.X: rotated(getattr(layer, norm)(gates[Slot.LAYER_INPUT])),
                Slot.RESIDUAL: streams,
                Slot.POST: gates[Slot.POST_OUT],
                Slot.COMB: gates.get(Slot.COMB_OUT),
            }
            streams = ops.call(Op(Kind.POST, maths.mix), recipe, given)[Slot.RESIDUAL_OUT]
            pre = gates.get(Slot.PRE_OUT)
        return streams, pre

    forwards: dict[nn.Module, Callable[..., Any]] = {decoder.hc_head: head}
    for layer in decoder.layers:
        forwards[layer] = partial(layer_of, layer)
        for site in (getattr(layer, name) for name in SITES):
            forwards[site] = partial(gated, Op(Kind.PRE, maths.mix, maths.gate), site)
    return forwards
