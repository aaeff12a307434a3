"""Multiplies by a stored matrix a band of rows at a time, so that it is never widened whole."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from mhc_export.checkpoint.packed import Packed

Part = Tensor | Packed

BAND = 1 << 21  # elements of a matrix that stay in the cache between their widening and their use
_ONEDNN_LEAST = 1 << 19  # elements of a matrix; oneDNN compiles a kernel for each new shape
_HALVES = (torch.bfloat16, torch.float16)


def banded_product(rows: Tensor, parts: Sequence[Part], dtype: torch.dtype) -> Tensor:
    """Multiply `rows` by the transpose of the matrix that `parts` give, once cast to `dtype`."""
    width, bands = rows.shape[1], list[Part]()
    for part in parts:
        most = BAND if isinstance(part, Packed) else max(BAND // width, 1)
        bands += part.split(most) if part.numel() > BAND else [part]
    buffer, products = rows.new_empty(max(band.shape[0] for band in bands), width), []
    rows = rows.contiguous()
    for band in bands:
        place = buffer[: band.shape[0]]
        if dtype is not rows.dtype and not is_exact(band, dtype):
            band = joined([band], place.shape, dtype)
        _widen_into(band, place)
        products.append(linear(rows, place))
    return torch.cat(products, 1)


def linear(rows: Tensor, matrix: Tensor) -> Tensor:
    """Multiply `rows` by the transpose of `matrix`.

    A large fp32 product goes to oneDNN. On AMD's CPUs that is twice as fast as torch's default.
    """
    large = matrix.numel() >= _ONEDNN_LEAST and matrix.is_contiguous() and rows.numel()
    if large and rows.dtype is torch.float32 and torch.backends.mkldnn.is_available():
        return functional.linear(rows.to_mkldnn(), matrix).to_dense()
    return functional.linear(rows, matrix)


def is_exact(part: Part, dtype: torch.dtype) -> bool:
    """Return whether a cast of `part` to `dtype` rounds nothing."""
    if isinstance(part, Packed) and dtype is torch.bfloat16:
        return part.fits_bf16
    return part.dtype is dtype or (dtype is torch.float32 and part.dtype in _HALVES)


def joined(parts: Sequence[Part], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a plain tensor that holds the elements of `parts` in order, cast to `dtype`."""
    if len(parts) == 1 and isinstance(parts[0], Tensor):
        return parts[0].to(dtype).contiguous().view(shape)
    whole = torch.empty(shape, dtype=dtype)
    for place, part in zip(whole.view(-1).split([p.numel() for p in parts]), parts, strict=True):
        _widen_into(part, place.view(part.shape))
    return whole


def _widen_into(part: Part, place: Tensor) -> None:
    if isinstance(part, Packed):
        part.widen_into(place)
    else:
        place.copy_(part)
