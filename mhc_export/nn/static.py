"""Mixes streams by a learned matrix that does not depend on the input, and fuses them into one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class StreamNorm(nn.LayerNorm):
    """A LayerNorm whose class marks a block's output in a saved program."""


class StaticMix(nn.Module):
    """A block that runs a sublayer on each stream, and mixes the results by a learned matrix.

    x'[i] = LayerNorm(x[i] + Σ_j A[i, j] · F_j(x[j])), on streams [..., M, H].
    `make_sublayer` builds one F_j. With `shared`, one F serves every stream.
    """

    def __init__(
        self, make_sublayer: Callable[[], nn.Module], streams: int, width: int, shared: bool = False
    ) -> None:
        super().__init__()
        self.streams, self.width = streams, width
        self.sublayers = nn.ModuleList(make_sublayer() for _ in range(1 if shared else streams))
        bound = streams**-0.5  # as nn.Linear starts
        self.matrix = nn.Parameter(torch.empty(streams, streams).uniform_(-bound, bound))
        self.norm = StreamNorm(width)

    def forward(self, streams: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Return the next streams. Further arguments, such as a mask, go to each F_j."""
        if streams.shape[-2:] != (self.streams, self.width):
            raise ValueError(
                f"StaticMix takes [..., {self.streams}, {self.width}], not {list(streams.shape)}. "
                "Make the streams with expand_streams."
            )
        updates = [
            self.sublayers[j % len(self.sublayers)](stream, *args, **kwargs)
            for j, stream in enumerate(streams.unbind(-2))
        ]
        # With the streams first, the mix is one large product and not a tiny one for each token.
        mixed = torch.tensordot(self.matrix, torch.stack(updates), 1)
        return self.norm(streams + mixed.movedim(0, -2))

    def extra_repr(self) -> str:
        """Show the sizes when the module is printed."""
        return f"streams={self.streams}, width={self.width}"


def static_layers(
    make_sublayer: Callable[[int], nn.Module], depth: int, streams: int, width: int, shared: int = 0
) -> nn.Sequential:
    """Build a stack of `depth` StaticMix blocks, of which the first `shared` share their F.

    `make_sublayer` is given the layer's number.
    """

    def block(layer: int) -> StaticMix:
        return StaticMix(lambda: make_sublayer(layer), streams, width, shared=layer < shared)

    return nn.Sequential(*map(block, range(depth)))


class FusionGate(nn.Linear):
    """Computes the share that each stream has in a GatedFusion."""

    def forward(self, streams: Tensor) -> Tensor:
        """Return softmax(Linear(vec(x))): [..., M, H] → [..., M, 1]."""
        return super().forward(streams.flatten(-2)).softmax(-1).unsqueeze(-1)


class GatedFusion(nn.Module):
    """Collapses the streams into one, by a weighted mean that depends on the token."""

    def __init__(self, streams: int, width: int) -> None:
        super().__init__()
        self.gate = FusionGate(streams * width, streams)

    def forward(self, streams: Tensor) -> Tensor:
        """Return Σ_i softmax(Linear(vec(x)))[i] · x[i]: [..., M, H] → [..., H]."""
        return (self.gate(streams) * streams).sum(-2)

    def entropy_loss(self, streams: Tensor, weight: float = 0.01) -> Tensor:
        """Return `weight` × (ln M − the mean entropy), a loss that is least if all are used."""
        shares = self.gate(streams).float().squeeze(-1)
        logs = shares.clamp_min(torch.finfo(shares.dtype).tiny).log()
        return weight * (math.log(shares.shape[-1]) + (shares * logs).sum(-1).mean())
