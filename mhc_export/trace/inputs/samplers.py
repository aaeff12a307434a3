"""Draws inputs of any size that a model accepts: random ones, or ones like the user's example."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from mhc_export.trace.inputs.dry_run import dry_run
from mhc_export.trace.loaded import Axes, Sampler, shape_at

Shape = tuple[int, ...]

_MASK = re.compile("mask", re.IGNORECASE)
_POSITIONS = re.compile(r"(^|[._])pos(ition)?s?($|[._])", re.IGNORECASE)


def is_mask(name: str) -> bool:
    """Return whether an input's name says that it is a mask."""
    return bool(_MASK.search(name))


def is_positions(name: str) -> bool:
    """Return whether an input's name says that it holds the positions of tokens."""
    return bool(_POSITIONS.search(name))


def make_sampler(
    module: nn.Module,
    forward: Callable[..., object],
    names: Sequence[str],
    axes: Sequence[Axes],
    example: Sequence[Tensor],
    blank: bool = False,
    limits: Sequence[int | None] | None = None,
) -> Sampler:
    """Return a function that draws inputs for given sizes and a seed.

    The values follow the example's, unless it is `blank`: there only for its shapes and dtypes.
    `limits` holds, for each input, the length of the tables that it indexes, if that is known.
    """

    @functools.cache
    def table_lengths() -> Sequence[int | None]:
        return limits or dry_run(module, forward, example).limits

    def one(index: int, shape: Shape, generator: torch.Generator) -> Tensor:
        name, like = names[index], example[index]
        # A constant stands for nothing in particular, and would hide a mix-up of streams.
        constant = not like.numel() or (like.ndim > 0 and bool((like == like.flatten()[0]).all()))
        if not blank and like.numel() and (is_mask(name) or not constant):
            return _like(name, like, shape, generator)
        if is_mask(name) or like.dtype is torch.bool:
            return torch.full(shape, "pad" not in name, dtype=like.dtype)
        if like.is_floating_point():
            return torch.randn(shape, generator=generator).to(like.dtype)
        limit = table_lengths()[index]
        if is_positions(name) and shape:
            positions = torch.arange(shape[-1]) % (limit or shape[-1] + 1)
            return positions.to(like.dtype).expand(shape).contiguous()
        if limit is None and not blank and like.numel():
            return tiled(like, shape)
        limit = min(limit or 2, torch.iinfo(like.dtype).max)
        return torch.randint(limit, shape, generator=generator, dtype=like.dtype)

    def sampler(sizes: Mapping[str, int], seed: int) -> tuple[Tensor, ...]:
        generator = torch.Generator().manual_seed(seed)
        return tuple(one(i, shape_at(own, sizes), generator) for i, own in enumerate(axes))

    return sampler


def _like(name: str, like: Tensor, shape: Shape, generator: torch.Generator) -> Tensor:
    """Draw a tensor from the example's own values, which are the only ones known to be valid."""
    patterned = is_mask(name) or is_positions(name) or like.dtype is torch.bool
    if patterned or not like.isfinite().all() or len(like.unique()) <= 2:
        return tiled(like, shape)
    return like.flatten()[torch.randint(like.numel(), shape, generator=generator)]


def tiled(like: Tensor, shape: Shape) -> Tensor:
    """Repeat or cut `like` to `shape`. A mask so keeps its pattern, and no row is all hidden."""
    for axis, size in enumerate(shape):
        if size != like.shape[axis]:
            like = like.index_select(axis, torch.arange(size) % like.shape[axis])
    return like.clone(memory_format=torch.contiguous_format)
