"""Rewrites `F.interpolate` where ONNX's `Resize` would read other elements than PyTorch does."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

Scales = Sequence[float | None]

_CUBIC = -0.75  # the coefficient of PyTorch's cubic kernel


def _nearest(offset: float, x: Tensor, sizes: Sequence[int], *scales: float | None) -> Tensor:
    """Pick element floor((i + offset) · step), in fp32, so that it rounds as in PyTorch."""
    for axis, size, scale in _by_axis(sizes, scales):
        step = 1 / scale if scale else _number(x.shape[axis]) / _number(size)
        x = _taken(x, axis, (torch.arange(size).float() + offset) * step)
    return x


def _smooth(
    taps: int, x: Tensor, sizes: Sequence[int], align_corners: bool, *scales: float | None
) -> Tensor:
    """Interpolate linearly (2 taps) or cubically (4 taps), one axis at a time."""
    dtype, x = x.dtype, x.to(torch.promote_types(x.dtype, torch.float32))
    for axis, size, scale in _by_axis(sizes, scales):
        length, outputs = _number(x.shape[axis]), torch.arange(size).float()
        if align_corners:
            places = outputs * ((length - 1) / (_number(size) - 1).clamp_min(1))
        else:
            places = (outputs + 0.5) * (1 / scale if scale else length / _number(size)) - 0.5
        if taps == 2:  # PyTorch copies an axis whose length stays, whatever its scale
            places = torch.where(length == _number(size), outputs, places)
        terms = []
        for tap in range(taps):
            source = places.floor() + (tap + 1 - taps // 2)
            weight = _kernel(taps, (places - source).abs()).view(-1, *[1] * (x.ndim - axis - 1))
            terms.append(_taken(x, axis, source.clamp_min(0)) * weight)
        x = sum(terms[1:], terms[0])
    return x.to(dtype)


def _kernel(taps: int, distance: Tensor) -> Tensor:
    if taps == 2:
        return 1 - distance
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    return torch.where(
        distance <= 1, near, (((distance - 5) * distance + 8) * distance - 4) * _CUBIC
    )


def _smooth_by_factor(
    taps: int, x: Tensor, sizes: Sequence[int] | None, align_corners: bool, scales: Scales | None
) -> Any:
    """Interpolate by a factor that is not a whole number above 1.

    `Resize` holds a factor in fp32, which can change the length, and aligns corners by it.
    """
    if not scales or all(map(_is_exact, scales)):
        return NotImplemented
    return _smooth(taps, x, _scaled(x, scales), align_corners, *scales)


def _smooth_by_size(
    taps: int, x: Tensor, sizes: Sequence[int], align_corners: bool, *scales: float | None
) -> Any:
    return _smooth(taps, x, sizes, align_corners, *scales) if any(scales) else NotImplemented


def _nearest_by_either(
    offset: float, x: Tensor, sizes: Sequence[int] | None, scales: Scales | None
) -> Tensor:
    return _nearest(offset, x, sizes or _scaled(x, scales or ()), *scales or ())


def _antialiased(
    target: Any,
    x: Tensor,
    output_size: Sequence[int] | None,
    align_corners: bool,
    scale_factors: Any = None,
    scales_w: float | None = None,
    scales_h: float | None = None,
) -> Any:
    """Turn factors into lengths, since `Resize` takes its step from those. They must be whole."""
    scales = scale_factors if output_size is None else [scale_factors or scales_h, scales_w]
    sizes = output_size or _scaled(x, scales)
    whole = all(not s or x.shape[axis] * s == size for axis, size, s in _by_axis(sizes, scales))
    if align_corners or not whole:
        raise NotImplementedError("antialiasing with aligned corners, or to a fractional length")
    return target(x, sizes, False) if any(scales) else NotImplemented


def _is_exact(scale: Any) -> bool:
    return scale == math.floor(scale) and scale > 1


def _scaled(x: Tensor, scales: Sequence[Any]) -> list[Any]:
    return [torch.sym_int(size * scale) for size, scale in zip(x.shape[2:], scales, strict=True)]


def _by_axis(sizes: Sequence[int], scales: Scales) -> list[tuple[int, int, float | None]]:
    return list(zip(range(2, 5), sizes, [*scales, None, None, None], strict=False))


def _number(size: int) -> Tensor:
    return torch.full((), size).float()


def _taken(x: Tensor, axis: int, places: Tensor) -> Tensor:
    return x.index_select(axis, torch.minimum(places.long(), torch.full((), x.shape[axis] - 1)))


_NEAREST = {
    getattr(aten, f"{name}{rank}d"): offset
    for name, offset in (("upsample_nearest", 0.0), ("_upsample_nearest_exact", 0.5))
    for rank in (1, 2, 3)
}
_SMOOTH = {
    aten.upsample_linear1d: 2,
    aten.upsample_bilinear2d: 2,
    aten.upsample_trilinear3d: 2,
    aten.upsample_bicubic2d: 4,
}
_ANTIALIASED = (aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa)

REWRITES: dict[Any, Callable[..., Any]] = {
    **{op.default: partial(_nearest, offset) for op, offset in _NEAREST.items()},
    **{op.vec: partial(_nearest_by_either, offset) for op, offset in _NEAREST.items()},
    **{op.default: partial(_smooth_by_size, taps) for op, taps in _SMOOTH.items()},
    **{op.vec: partial(_smooth_by_factor, taps) for op, taps in _SMOOTH.items()},
    **{
        form: partial(_antialiased, op.default)
        for op in _ANTIALIASED
        for form in (op.default, op.vec)
    },
}
