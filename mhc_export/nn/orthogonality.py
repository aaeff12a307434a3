"""Provides a loss that keeps streams apart."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mhc_export.nn.modules import HyperConnection, HyperHead
from mhc_export.nn.static import GatedFusion, StaticMix


@contextmanager
def record_streams(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that a forward pass fills with each layer's streams, gradients attached."""
    found: list[Tensor] = []
    pending = False  # whether a HyperConnection's mix has yet to be read

    def record(module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        nonlocal pending
        if pending:
            found.append((*args, *kwargs.values())[0])
        if isinstance(module, StaticMix):
            found.append(result)
        pending = isinstance(module, HyperConnection)

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, StaticMix | GatedFusion | HyperConnection | HyperHead):
                stack.enter_context(module.register_forward_hook(record, with_kwargs=True))
        yield found


def overlap(streams: Tensor, mask: Tensor | None = None) -> Tensor:
    """Measure how alike streams are: each pair's absolute mean cosine, averaged over the pairs."""
    m = streams.shape[-2]
    if mask is not None:
        streams = streams[mask.bool()]
    with torch.autocast(streams.device.type, enabled=False):
        unit = nn.functional.normalize(streams.float(), dim=-1).movedim(-2, 0).reshape(m, -1)
        cosines = unit @ unit.T / max(streams.shape[:-2].numel(), 1)
    return cosines.triu(1).abs().sum() / max(m * (m - 1) // 2, 1)


def orthogonality_loss(
    layers: Sequence[Tensor], weight: float = 0.05, skip: float = 1 / 3, mask: Tensor | None = None
) -> Tensor:
    """Return a loss that keeps streams apart: the layers' mean `overlap`, weighted by depth.

    Args:
        layers: each layer's streams [..., M, H], as `record_streams` collects them.
        weight: scales the result.
        skip: the share of the layers, from the first, that are left free.
        mask: true for the tokens that count.

    Raises:
        ValueError: there are no layers, or they carry no gradient.
    """
    if isinstance(layers, Tensor) or not layers or not 0 <= skip < 1:
        raise ValueError("Give a list with each layer's streams, and a skip from 0 to below 1.")
    depths = range(int(len(layers) * skip + 1e-9) + 1, len(layers) + 1)
    if torch.is_grad_enabled() and not any(layers[depth - 1].requires_grad for depth in depths):
        raise ValueError(
            "The streams carry no gradient, so this loss would do nothing. "
            "With activation checkpointing, pass use_reentrant=False."
        )
    terms = [depth * overlap(layers[depth - 1], mask) for depth in depths]
    return weight * torch.stack(terms).sum() / sum(depths)
