"""From a trained single-stream model to M slightly different streams that compute the same."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from mhc_export.nn.identity import NOISE, init_near_identity
from mhc_export.nn.modules import HyperConnection, HyperHead, expand_streams
from mhc_export.nn.static import GatedFusion, StaticMix


class GrownBlock(nn.Module):
    """mHC around a block that has its own residual connection.

    The first block of a stack makes the streams, and the last collapses them.
    """

    def __init__(self, block: nn.Module, streams: int, width: int, first: bool, last: bool) -> None:
        super().__init__()
        self.block, self.first = block, first
        self.connection = HyperConnection(streams, width)
        self.head = HyperHead(streams, width) if last else None

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        streams = hidden_states
        if self.first:
            streams = expand_streams(streams, self.connection.streams)
        post, comb, x = self.connection(streams)
        result = self.block(x.clone(), *args, **kwargs)  # a block may add in place
        y, *extras = result if isinstance(result, tuple) else (result,)
        streams = self.connection.mix(y - x, streams, post, comb)
        output = streams if self.head is None else self.head(streams)
        return (output, *extras) if isinstance(result, tuple) else output


@torch.no_grad()
def grow_mhc(
    blocks: nn.ModuleList | nn.Sequential, streams: int, width: int, noise: float = NOISE
) -> None:
    """Wrap, in place, each of a model's consecutive blocks [..., H] → [..., H] in mHC."""
    if streams < 2:
        raise ValueError("Growing needs at least 2 streams.")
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
        grown.connection.base[streams : 2 * streams] = 2 * (scatter - scatter.mean())
        blocks[index] = grown.train(block.training)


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
