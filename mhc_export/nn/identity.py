"""Starts the mixing matrices near the identity, and keeps them there in training."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from mhc_export.nn.modules import INITIAL_SCALE, HyperConnection
from mhc_export.nn.static import StaticMix

NOISE = 0.01


def _mixers(model: nn.Module) -> list[StaticMix | HyperConnection]:
    found = [part for part in model.modules() if isinstance(part, StaticMix | HyperConnection)]
    if not found:
        raise ValueError(f"{type(model).__name__} has no StaticMix or HyperConnection.")
    return found


def _logits(leaks: Tensor) -> Tensor:
    """Return the flat logits of the C that has these symmetric entries off its diagonal.

    That C is doubly stochastic, so Sinkhorn leaves it as it is, whatever the round count.
    """
    leaks = leaks.clone().fill_diagonal_(0)
    return (leaks + torch.diag(1 - leaks.sum(-1))).clamp_min(1e-12).log().flatten()


@torch.no_grad()
def init_near_identity(model: nn.Module, noise: float = NOISE) -> None:
    """Make every A, and every C after Sinkhorn, the identity plus noise of this size."""
    for mixer in _mixers(model):
        m = mixer.streams
        if not 0 <= noise * m <= 0.5:
            raise ValueError(f"noise must be from 0 to {0.5 / m:.3g} for {m} streams.")
        if isinstance(mixer, StaticMix):
            mixer.matrix.copy_(torch.eye(m) + noise * torch.randn(m, m))
        else:
            uneven = torch.rand(m, m)
            mixer.base[2 * m :] = _logits(noise * (0.5 + (uneven + uneven.T) / 2))
            mixer.scale[2] = INITIAL_SCALE


def _anchors(mixer: StaticMix | HyperConnection) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield views of the weights that make the matrix, each with its value at the identity."""
    m = mixer.streams
    if isinstance(mixer, StaticMix):
        yield mixer.matrix, torch.eye(m).to(mixer.matrix)
    else:
        yield mixer.base[2 * m :], _logits(torch.full((m, m), NOISE)).to(mixer.base)
        yield mixer.fn[2 * m :], mixer.fn.new_zeros(())
        yield mixer.scale[2:], mixer.scale.new_zeros(())


def stream_optimizer(
    model: nn.Module,
    lr: float,
    *,
    mixing_rate: float = 0.2,
    pull: float = 0.1,
    gate_lr: float | None = None,
    optimizer: Callable[..., Optimizer] = AdamW,
    **settings: Any,
) -> Optimizer:
    """Make an optimiser in which the mixing matrices learn at `mixing_rate` × `lr`.

    They decay towards the identity, not towards zero: `pull` acts as AdamW's `weight_decay` does.
    The groups are the other weights, then every A, then the weights of every HyperConnection.

    Args:
        model: holds a StaticMix or a HyperConnection.
        lr: the rate of all other weights.
        mixing_rate: the share of their rate at which A, and the rows that make C, learn.
        pull: the strength of their decay.
        gate_lr: takes the place of `lr` for every HyperConnection. In a grown model they are new,
            and would barely move at the rate that suits the pretrained weights.
        optimizer: its class, which is also given `settings`.

    Raises:
        ValueError: the model has no such block.
    """
    mixers = _mixers(model)
    static = [m for m in mixers if isinstance(m, StaticMix) and m.matrix.requires_grad]
    gated = [m for m in mixers if isinstance(m, HyperConnection) and m.base.requires_grad]
    matrices = [mixer.matrix for mixer in static]
    gates = [weight for mixer in gated for weight in (mixer.fn, mixer.scale, mixer.base)]
    special = {*matrices, *gates}
    groups = [
        {"params": [weight for weight in model.parameters() if weight not in special]},
        {"params": matrices, "lr": lr * mixing_rate, "weight_decay": 0.0},
        {"params": gates, "lr": lr if gate_lr is None else gate_lr, "weight_decay": 0.0},
    ]
    result = optimizer(groups, lr=lr, **settings)
    before: list[Tensor] = []

    def rows_of_c() -> Iterator[tuple[Tensor, Tensor]]:
        return (pair for mixer in gated for pair in _anchors(mixer) if pair[0].requires_grad)

    @torch.no_grad()
    def remember(*_: Any) -> None:
        before[:] = [rows.clone() for rows, _ in rows_of_c()]

    @torch.no_grad()
    def restrain(*_: Any) -> None:
        slow, full = (float(group["lr"]) for group in result.param_groups[1:3])
        for mixer in static:
            for matrix, identity in _anchors(mixer):
                matrix.lerp_(identity, slow * pull)
        # C's rows share their tensors with the gates, which keep the full rate.
        for (rows, identity), old in zip(rows_of_c(), before, strict=True):
            rows.lerp_(old, 1 - mixing_rate).lerp_(identity, full * mixing_rate * pull)

    result.register_step_pre_hook(remember)
    result.register_step_post_hook(restrain)
    return result
