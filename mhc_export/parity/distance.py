"""Measures how far one result lies from another, in little memory at any size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK = 1 << 18  # elements


class Distance(NamedTuple):
    """The errors of a result. An element's is |got − expected| / (|expected| + the typical size).

    They are infinite if the shapes differ, if integers differ, or if only one side is NaN.
    """

    worst: float
    mean: float


def distance(got: Tensor, expected: Tensor) -> Distance:
    """Measure the worst and the mean error of `got` against `expected`."""
    if got.shape != expected.shape or (
        not expected.is_floating_point() and (got != expected).any()
    ):
        return Distance(math.inf, math.inf)
    typical, worst, total = typical_size(expected), 0.0, 0.0
    for a, b in zip(_blocks(got), _blocks(expected), strict=True):
        errors = (a - b).abs_().div_(b.abs().add_(typical))
        if not errors.max().isfinite():
            same = (a == b) | (a.isnan() & b.isnan())
            errors = errors.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(same, 0)
        worst, total = max(worst, errors.max().item()), total + errors.sum().item()
    return Distance(worst, total / max(expected.numel(), 1))


def worst_error(got: Tensor, expected: Tensor) -> float:
    """Return the error of the element of `got` that is furthest from `expected`."""
    return distance(got, expected).worst


def typical_size(tensor: Tensor) -> float:
    """Return the root mean square, without infinities and the huge values that stand for them."""
    limit = min(torch.finfo(tensor.dtype).max / 2, 1e8) if tensor.is_floating_point() else math.inf
    squares, count = 0.0, 0
    for block in _blocks(tensor):
        if not block.abs().max() < limit:
            block = block[block.abs() < limit]
        squares += torch.linalg.vector_norm(block, dtype=torch.float64).item() ** 2
        count += len(block)
    return math.sqrt(squares / max(count, 1))


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return (block.to(dtype) for block in tensor.flatten().split(_BLOCK) if len(block))


@dataclass(frozen=True)
class Agreement:
    """How alike two models predict the next token."""

    tokens: int = 0
    kl: float = 0.0  # the mean KL divergence of the file's distribution from PyTorch's, in nats
    top1: float = 0.0  # the share of tokens at which both rank the same word first

    def including(self, got: Tensor, expected: Tensor) -> "Agreement":
        """Return these figures, updated with more logits."""
        tokens, kl, top1 = self.tokens, self.kl * self.tokens, self.top1 * self.tokens
        width = expected.shape[-1]
        blocks = (t.reshape(-1, width).split(max(_BLOCK // width, 1)) for t in (got, expected))
        for a, b in zip(*blocks, strict=True):
            a, b = a.double().log_softmax(-1), b.double().log_softmax(-1)
            kl += (b.exp() * (b - a)).masked_fill_(b == -math.inf, 0).sum().item()
            top1 += (a.argmax(-1) == b.argmax(-1)).sum().item()
            tokens += len(b)
        return Agreement(tokens, max(kl, 0) / tokens, top1 / tokens) if tokens else self

    def __str__(self) -> str:
        return (
            f"Logits of {self.tokens} tokens: KL divergence {self.kl:.2g}, "
            f"top-1 agreement {self.top1:.1%}"
        )
