"""Mends the translations of pooling, convolution, normalisation and losses."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _average_pool(
    pool: Any,
    rank: int,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """Apply `divisor_override`, which onnxscript ignores."""
    if divisor_override is None:
        return NotImplemented
    if ceil_mode:
        raise NotImplementedError("divisor_override together with ceil_mode")
    window = math.prod(kernel_size) if len(kernel_size) == rank else kernel_size[0] ** rank
    return pool(x, kernel_size, stride, padding) * (window / divisor_override)


def _adaptive_average_pool(x: Tensor, sizes: Sequence[int]) -> Any:
    """Gather each output's window, at any length. torch's rule holds for one length only."""
    axes = range(x.ndim - len(sizes), x.ndim)
    if all(isinstance(size, int) and size == 1 for size in sizes):
        return x.mean(list(axes), keepdim=True)
    if len(sizes) < 3 and all(isinstance(n, int) for n in (*sizes, *x.shape[axes[0] :])):
        return NotImplemented
    for axis, size in zip(axes, sizes, strict=True):
        length, outputs = x.shape[axis], torch.arange(size)[:, None]
        starts, ends = outputs * length // size, ((outputs + 1) * length + size - 1) // size
        places = starts + torch.arange(length // size + 2)
        inside = places < ends
        windows = x.movedim(axis, -1)[..., places * inside]
        x = (torch.where(inside, windows, 0).sum(-1) / (ends - starts)[:, 0]).movedim(-1, axis)
    return x


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    """Refuse a transposed convolution that ONNX Runtime cannot run."""
    if transposed and any(
        extra >= step for extra, step in zip(output_padding, stride, strict=False)
    ):
        raise NotImplementedError("ONNX Runtime needs output_padding to be less than the stride")
    return NotImplemented


def _batch_norm(x: Tensor, *settings: Any) -> Any:
    """Normalise by the running statistics, and return empty ones of the batch, as torch does."""
    weight, bias, mean, variance, training, momentum, eps = settings
    if training:
        return NotImplemented
    return (
        torch.batch_norm(x, weight, bias, mean, variance, False, momentum, eps, False),
        x.new_zeros(0),
        x.new_zeros(0),
    )


def _cross_entropy(x: Tensor, target: Tensor, *settings: Any) -> Any:
    """Take the loss apart where ONNX's op cannot: probabilities, smoothing, or no batch."""
    plain = x.ndim > 1 and not target.is_floating_point() and not any(settings[3:])
    return NotImplemented if plain else aten.cross_entropy_loss(x, target, *settings)


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.avg_pool2d.default: partial(_average_pool, aten.avg_pool2d, 2),
    aten.avg_pool3d.default: partial(_average_pool, aten.avg_pool3d, 3),
    aten.adaptive_avg_pool1d.default: _adaptive_average_pool,
    aten.adaptive_avg_pool2d.default: _adaptive_average_pool,
    aten.adaptive_avg_pool3d.default: _adaptive_average_pool,
    aten.convolution.default: _convolution,
    aten.native_batch_norm.default: _batch_norm,
    aten.cross_entropy_loss.default: _cross_entropy,
}

# onnxscript reads the running statistics even where the batch's own are asked for.
DECOMPOSED = {
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
}
