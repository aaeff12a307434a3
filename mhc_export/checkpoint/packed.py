"""A matrix stored as FP8 or FP4 codes with a scale for each block, and how to widen it."""

import math
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from typing import Self

import torch
from torch import Tensor

_CHUNK = 1 << 18  # elements that are widened at a time, so that the steps stay in the cache


class Code(Enum):
    """A number format that fits in a byte."""

    E4M3 = "e4m3"  # FP8
    E2M1 = "e2m1"  # FP4: two to a byte, the low half first
    E8M0 = "e8m0"  # a power of two, for scales


@cache
def table_of(code: Code) -> Tensor:
    """What each byte stands for: fp32 [256, numbers in a byte]."""
    every = torch.arange(256)
    if code is Code.E2M1:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        return torch.cat((sizes, -sizes))[torch.stack((every % 16, every // 16), 1)]
    dtype = torch.float8_e4m3fn if code is Code.E4M3 else torch.float8_e8m0fnu
    return every.to(torch.uint8).view(dtype).float().unsqueeze(1)


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix whose elements are codes times their block's scale, multiplied in fp32."""

    code: Code
    codes: Tensor  # uint8 [rows, bytes in a row]
    scales: Tensor  # one for each block: floating point, or uint8 for E8M0
    block: tuple[int, int]  # rows and columns; the last block on an axis may be smaller
    kept: bool = True  # whether an exported file holds the codes, and not the widened numbers

    dtype = torch.float32  # of the widened matrix

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the widened matrix."""
        return len(self.codes), self.codes.shape[1] * table_of(self.code).shape[1]

    @property
    def run(self) -> int:
        """A number of columns that divides a row, and that no block's edge cuts."""
        return math.gcd(self.block[1], self.shape[1])

    def numel(self) -> int:
        """How many numbers the matrix holds."""
        return math.prod(self.shape)

    def split(self, elements: int) -> list[Self]:
        """Bands of whole blocks, each of at most this many elements if one row of blocks is."""
        count = max(elements // (self.shape[1] * self.block[0]), 1)
        bands = zip(self.codes.split(count * self.block[0]), self.scales.split(count), strict=True)
        return [replace(self, codes=codes, scales=scales) for codes, scales in bands]

    def scale_places(self) -> tuple[Tensor, Tensor]:
        """The row of `scales` for each row, and the column of `scales` for each run of columns."""
        rows, columns = self.shape
        return torch.arange(rows) // self.block[0], torch.arange(
            0, columns, self.run
        ) // self.block[1]

    def widen_into(self, out: Tensor) -> None:
        """Write the matrix to `out`, which is contiguous and has as many elements."""
        bands = self.split(_CHUNK)
        for band, place in zip(bands, out.view(-1).split([b.numel() for b in bands]), strict=True):
            scales = band.scales
            if scales.dtype is torch.uint8:
                scales = _decoded(scales, Code.E8M0)
            rows, runs = band.scale_places()
            values = _decoded(band.codes, band.code).view(len(rows), len(runs), band.run)
            place.copy_(values.mul_(scales.float()[:, runs][rows].unsqueeze(-1)).view(-1))


def _decoded(codes: Tensor, code: Code) -> Tensor:
    """Each byte's numbers are looked up as one integer, which is torch's fastest lookup."""
    table = table_of(code)
    words = table.view(torch.int64 if table.shape[1] == 2 else torch.int32).flatten()
    return words.index_select(0, codes.flatten().int()).view(torch.float32).view(len(codes), -1)
