"""Describes a weight as its checkpoint stores it: codes, and scales in equal blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mhc_export.checkpoint.deferred import Deferred, pieces, row_of
from mhc_export.checkpoint.packed import NumberFormat, Packed
from mhc_export.onnx.linear_ops import Storage

_PLAIN = {torch.bfloat16: Storage.BF16, torch.float16: Storage.FP16, torch.float32: Storage.FP32}
_PACKED = {
    NumberFormat.E4M3: (Storage.FP8, Storage.MXFP8),
    NumberFormat.E2M1: (Storage.FP4, Storage.MXFP4),
}
_SMALL = 1 << 16  # elements; an fp32 weight this small is not worth narrowing
_FIRST_LOOK = 256  # elements, which tell most fp32 weights at once


@dataclass(frozen=True)
class Stored:
    """A matrix [outputs, inputs], or a stack of them. Nothing is copied until it is written."""

    storage: Storage
    codes: Tensor
    scales: Tensor | None = None
    block: tuple[int, ...] = ()  # the outputs and inputs that share a scale


def as_stored(tensor: Tensor, by_output: bool = True) -> Stored | None:
    """Return the narrowest exact form of a matrix or a stack, transposed unless `by_output`.

    Returns None if it has no such form: it is not floating point, or its parts are packed
    differently, or it is packed along its outputs.
    """
    parts = tensor.parts if isinstance(tensor, Deferred) else [tensor.detach()]
    if packed := [part for part in parts if isinstance(part, Packed) and part.kept]:
        return _packed(packed, tensor.shape) if by_output and len(packed) == len(parts) else None
    if tensor.dtype not in _PLAIN:
        return None
    dtype, shape = _narrowest(tensor, parts), tuple(tensor.shape)
    if not by_output:
        matrices = (
            [row_of(tensor, row) for row in range(shape[0])] if tensor.ndim == 3 else [tensor]
        )
        parts = [_uncast(matrix).T for matrix in matrices]
        shape = (*shape[:-2], shape[-1], shape[-2])
    return Stored(_PLAIN[dtype], Deferred(parts, shape, dtype, False))


def _uncast(matrix: Tensor) -> Tensor:
    """Return the numbers of `matrix` as a plain tensor, in its mapped file where possible."""
    match Deferred.of(matrix).parts:
        case [Tensor() as whole]:
            return whole.detach().reshape(matrix.shape)
    return matrix.contiguous()


def _narrowest(tensor: Tensor, parts: Sequence[Any]) -> torch.dtype:
    """Return a 16-bit dtype that holds an fp32 `tensor` exactly, or else its own dtype."""
    if tensor.dtype is torch.float32 and tensor.numel() > _SMALL:
        for dtype in (torch.bfloat16, torch.float16):
            spans = (
                span for piece in pieces(tensor) for span in (piece.view(-1)[:_FIRST_LOOK], piece)
            )
            if all(part.dtype is dtype for part in parts) or all(
                torch.equal(span.to(dtype).float(), span) for span in spans
            ):
                return dtype
    return tensor.dtype


def _packed(parts: Sequence[Packed], shape: torch.Size) -> Stored | None:
    """Describe packed matrices as one stack. Return None if they are packed differently."""
    first = parts[0]
    if len({(part.code, part.shape, part.block, part.scales.dtype) for part in parts}) > 1:
        return None
    height, powers = math.gcd(first.block[0], first.shape[0]), first.scales.dtype is torch.uint8
    grids = [part.scales for part in parts]
    if (height, first.run) != first.block:  # the blocks at an edge are smaller, so all are cut up
        rows, runs = first.scale_places()
        grids = [grid[rows[::height]][:, runs] for grid in grids]
    *stack, outputs, inputs = shape
    codes = (*stack, outputs, first.codes.shape[1])
    scales = (*stack, outputs // height, inputs // first.run)
    return Stored(
        _PACKED[first.code][powers],
        Deferred([part.codes for part in parts], codes, torch.uint8, bool(stack)),
        Deferred(grids, scales, torch.uint8 if powers else torch.float32, bool(stack)),
        (height, first.run),
    )


def as_fp8(codes: Tensor) -> Tensor:
    """View bytes as the e4m3 numbers that they hold."""
    return codes.view(torch.float8_e4m3fn)


def as_floats(scales: Tensor) -> Tensor:
    """Return scales in fp32. Scales that are bytes stand for powers of two."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales).float()
