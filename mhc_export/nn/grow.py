"""Grows a trained single-stream model into M streams that together compute the same."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from mhc_export.nn.identity import NOISE, init_near_identity
from mhc_export.nn.modules import HyperConnection, HyperHead, expand_streams
from mhc_export.nn.static import GatedFusion, StaticMix

# transformers lists this name among the weights that it did not expect, just above its error.
HINT = "GROWN_MODEL__open_it_with_mhc_export.nn.load_grown"


class GrownBlock(nn.Module):
    """Wraps mHC around a block that has its own residual connection.

    The first block of a stack makes the streams, and the last collapses them.
    """

    def __init__(self, block: nn.Module, streams: int, width: int, first: bool, last: bool) -> None:
        super().__init__()
        self.block, self.first = block, first
        self.connection = HyperConnection(streams, width)
        self.head = HyperHead(streams, width) if last else None

    def __getattr__(self, name: str) -> Any:
        """Fall back on the block's attributes, which models read, as for the kind of attention."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "block":
                raise
            return getattr(self.block, name)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Run the block inside mHC. Its further arguments and results are passed through."""
        streams = hidden_states
        if self.first:
            streams = expand_streams(streams, self.connection.streams)
        post, comb, x = self.connection(streams)
        result = self.block(x.clone(), *args, **kwargs)  # a block may add in place
        y, *extras = result if isinstance(result, tuple) else (result,)
        streams = self.connection.mix(y - x, streams, post, comb)
        output = streams if self.head is None else self.head(streams)
        return (output, *extras) if isinstance(result, tuple) else output

    def tripwires(self) -> list[str]:
        """Return the names of the empty entries that the state dict holds beside the weights.

        A plain `from_pretrained` knows no mHC, and would start every block afresh with only a
        warning. It does refuse a weight of the wrong shape, so an empty one stands where it looks.
        """
        classes = (cls for part in self.block.modules() for cls in type(part).__mro__)
        if not (self.first and any(c.__module__.startswith("transformers") for c in classes)):
            return []
        return [HINT, next(name for name, _ in self.block.named_parameters())]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: torch.empty(0) for name in self.tripwires()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name in self.tripwires():
            if prefix + name in state_dict and not state_dict[prefix + name].numel():
                del state_dict[prefix + name]
        super()._load_from_state_dict(state_dict, prefix, *args)


@torch.no_grad()
def grow_mhc(
    blocks: nn.ModuleList | nn.Sequential,
    streams: int,
    width: int,
    noise: float = NOISE,
    *,
    spread: float = 0.0,
) -> None:
    """Wrap, in place, each of a model's consecutive blocks [..., H] → [..., H] in mHC.

    Each block reads the mean of the streams, which stays what the single stream was.

    Args:
        blocks: the model's own list of blocks, each of which has its residual connection inside.
        streams: M, at least 2.
        width: H.
        noise: how far the gates and the mixing start from neutral. The output moves about as far.
        spread: from 0 to below 1. Each block writes 1 + `spread` times its result to half of the
            streams and 1 − `spread` times to the others, so they differ from the first step.
            This leaves the output as it is. With 0 they are near copies, which barely part.

    Raises:
        ValueError: an argument is out of range, or the blocks were grown before.
    """
    if streams < 2:
        raise ValueError("Growing needs at least 2 streams.")
    if not 0 <= spread < 1:
        raise ValueError(f"spread is {spread}, and must be from 0 to below 1.")
    if any(isinstance(block, GrownBlock) for block in blocks):
        raise ValueError("These blocks are grown already.")
    device = next(blocks.parameters()).device
    for index, block in enumerate(list(blocks)):
        grown = GrownBlock(block, streams, width, index == 0, index == len(blocks) - 1)
        init_near_identity(grown.connection, noise)
        for gated in filter(None, (grown.connection, grown.head)):
            gated.base[:streams] = -math.log(streams - 1)  # pre = 1 / M: the mean of the streams
            gated.scale[:2] = noise
            gated.to(device)
        # Post gates scatter around 1, so that the streams differ and their mean does not.
        scatter = noise * torch.randn(streams)
        apart = torch.atanh(spread * _halves(streams, index))  # post = 1 + tanh(base / 2)
        grown.connection.base[streams : 2 * streams] = 2 * (apart + scatter - scatter.mean())
        blocks[index] = grown.train(block.training)


def _halves(streams: int, layer: int) -> Tensor:
    """Return +1 for half of the streams, −1 for as many, and 0 for one left over.

    Each layer divides the streams in its own way.
    """
    signs = torch.arange(streams) % 2 * 2.0 - 1
    signs[streams // 2 * 2 :] = 0
    return signs[torch.randperm(streams, generator=torch.Generator().manual_seed(layer))]


@torch.no_grad()
def grow_static(single: nn.Module, grown: nn.Module, noise: float = NOISE) -> None:
    """Fill `grown` from `single`: the same static-mixing model, built with one stream.

    Each F_j is a copy of the trained F, with each weight scaled by 1 + `noise` × N(0, 1).
    """
    state = dict(single.state_dict())
    for path, module in grown.named_modules():
        prefix = f"{path}." if path else ""
        if isinstance(module, StaticMix):
            trained = single.get_submodule(path)
            if not isinstance(trained, StaticMix) or trained.streams != 1:
                raise ValueError(f"{path or 'The block'} is not a StaticMix with one stream.")
            eye = torch.eye(module.streams).to(trained.matrix)
            state[f"{prefix}matrix"] = trained.matrix * (eye + noise * torch.randn_like(eye))
            for j in range(len(module.sublayers)):
                copied = _perturbed(trained.sublayers[0], noise)
                state |= {f"{prefix}sublayers.{j}.{name}": value for name, value in copied.items()}
        elif isinstance(module, GatedFusion):  # starts as the mean
            state |= {prefix + name: torch.zeros_like(p) for name, p in module.named_parameters()}
    grown.load_state_dict(state)


def _perturbed(module: nn.Module, noise: float) -> dict[str, Tensor]:
    weights = {n: p * (1 + noise * torch.randn_like(p)) for n, p in module.named_parameters()}
    return {**module.state_dict(), **weights}
