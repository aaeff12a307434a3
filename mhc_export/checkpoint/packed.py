"""A matrix stored as FP8 or FP4 codes with a scale for each block, and how to widen it."""

import math
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache, cached_property
from typing import Self

import torch
from torch import Tensor

_CHUNK = 1 << 18  # elements that are widened at a time, so that the steps stay in the cache
_SAFE_POWERS = range(10, 246)  # scales at which no code leaves the normal numbers of bf16


class NumberFormat(Enum):
    """A number format that fits in a byte."""

    E4M3 = "e4m3"  # FP8
    E2M1 = "e2m1"  # FP4: two to a byte, the low half first
    E8M0 = "e8m0"  # a power of two, for scales


@cache
def table_of(code: NumberFormat) -> Tensor:
    """Return the numbers that each byte stands for, as fp32 [256, numbers in a byte]."""
    every = torch.arange(256)
    if code is NumberFormat.E2M1:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        return torch.cat((sizes, -sizes))[torch.stack((every % 16, every // 16), 1)]
    dtype = torch.float8_e4m3fn if code is NumberFormat.E4M3 else torch.float8_e8m0fnu
    return every.to(torch.uint8).view(dtype).float().unsqueeze(1)


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix whose elements are codes times their block's scale, multiplied in fp32."""

    code: NumberFormat
    codes: Tensor  # uint8 [rows, bytes in a row]
    scales: Tensor  # one for each block: floating point, or uint8 for E8M0
    block: tuple[int, int]  # rows and columns; the last block on an axis may be smaller
    kept: bool = True  # whether an exported file holds the codes, and not the widened numbers

    dtype = torch.float32  # of the widened matrix

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The shape of the widened matrix."""
        return self.codes.shape[0], self.codes.shape[1] * table_of(self.code).shape[1]

    @property
    def run(self) -> int:
        """The most columns that divide a row evenly and never cross the edge of a block."""
        return math.gcd(self.block[1], self.shape[1])

    def numel(self) -> int:
        """Return how many numbers the matrix holds."""
        return math.prod(self.shape)

    def split(self, elements: int) -> list[Self]:
        """Cut the matrix into bands of at most `elements`, but never less than a row of blocks."""
        count = max(elements // (self.shape[1] * self.block[0]), 1)
        bands = zip(self.codes.split(count * self.block[0]), self.scales.split(count), strict=True)
        return [replace(self, codes=codes, scales=scales) for codes, scales in bands]

    def scale_places(self) -> tuple[Tensor, Tensor]:
        """Return the row of `scales` for each row, and its column for each run of columns."""
        rows, columns = self.shape
        height, width = self.block
        return torch.arange(rows) // height, torch.arange(0, columns, self.run) // width

    @cached_property
    def fits_bf16(self) -> bool:
        """Whether bf16 holds every element exactly: each scale is a moderate power of two."""
        if self.scales.dtype is not torch.uint8:
            return False
        least, most = self.scales.aminmax()
        return int(least) in _SAFE_POWERS and int(most) in _SAFE_POWERS

    def widen_into(self, out: Tensor) -> None:
        """Write the matrix to `out`, which is contiguous and has as many elements."""
        (rows, columns), run, height = self.shape, self.run, self.block[0]
        scales = self.scales
        if scales.dtype is torch.uint8:
            scales = _decoded(scales, NumberFormat.E8M0, torch.empty(scales.shape))
        if run != self.block[1]:
            scales = scales[:, self.scale_places()[1]]
        if height > 1:
            scales = scales.repeat_interleave(height, 0)[:rows]
        step = max(_CHUNK // columns, 1)
        spare = (
            None
            if out.dtype is torch.float32
            else torch.empty(min(step, rows), columns // run, run)
        )
        by_run = (self.codes, scales.float().unsqueeze(-1), out.view(rows, columns // run, run))
        for codes, factors, place in zip(*(t.split(step) for t in by_run), strict=True):
            values = place if spare is None else spare[: codes.shape[0]]
            _decoded(codes, self.code, values).mul_(factors)
            if spare is not None:
                place.copy_(values)


def _decoded(codes: Tensor, code: NumberFormat, out: Tensor) -> Tensor:
    """Write the numbers of `codes` to `out`, in fp32. A lookup takes two bytes where it can."""
    flat = codes.reshape(-1)
    width = 1 if flat.shape[0] % 2 or flat.storage_offset() % 2 else 2
    words = _words(code, width)
    if out.storage_offset() % (words.itemsize // 4):  # too few floats precede it for whole words
        return out.copy_(_decoded(codes, code, torch.empty_like(out)))
    places = (flat.view(torch.uint16) if width == 2 else flat).int()
    torch.index_select(words, 0, places, out=out.view(-1).view(words.dtype))
    return out


@cache
def _words(code: NumberFormat, width: int) -> Tensor:
    """Return a table that gives all numbers of `width` bytes as one wide element.

    Looking up single elements is torch's fastest way to read a table.
    """
    every = torch.arange(256**width).to(torch.uint16 if width == 2 else torch.uint8)
    table = table_of(code)[every.view(torch.uint8).long()].view(256**width, -1)
    return table.view(
        {1: torch.int32, 2: torch.int64, 4: torch.complex128}[table.shape[1]]
    ).flatten()
