"""Rounds a matrix to 4 bits a number, with one scale for each block of a row.

A block's largest number is kept exactly, as in ONNX Runtime's quantiser. Scales that were searched
for the least squared error clip those numbers, and made a trained model no better.
"""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

BLOCK = 32  # numbers that share a scale
_BLOCKS_AT_ONCE = 4096  # so many blocks fit the processor's cache


class Levels(NamedTuple):
    """The 16 numbers that a code can stand for."""

    numbers: tuple[float, ...]  # by code
    nearest: Callable[[np.ndarray], np.ndarray]  # gives the code for each element


INT4 = Levels(tuple(range(-8, 8)), lambda x: np.floor(x + 8.5).clip(0, 15).astype(np.uint8))
FP4 = Levels(
    tuple(np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float)),
    lambda x: x.astype(ml_dtypes.float4_e2m1fn).view(np.uint8),
)


class Rounded(NamedTuple):
    """A matrix [N, K] in 4 bits. A row's last block is filled with zeros."""

    codes: np.ndarray  # [N, blocks, 16], two to a byte, the first in the low half
    scales: np.ndarray  # [N, blocks], in fp32
    error: float  # the sum of the squared errors
    energy: float  # the sum of the squared numbers


def rounded(matrix: np.ndarray, grid: Levels) -> Rounded:
    """Round each number to the nearest multiple of its block's scale that `grid` has."""
    rows, columns = matrix.shape
    blocks = np.zeros((rows, -(-columns // BLOCK) * BLOCK), np.float32)
    blocks[:, :columns] = matrix
    blocks, numbers = blocks.reshape(-1, BLOCK), np.array(grid.numbers, np.float32)
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1)
    scales = largest / np.float32(max(grid.numbers, key=abs))
    codes, error, energy = np.empty((len(blocks), BLOCK // 2), np.uint8), 0.0, 0.0
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        span = slice(start, start + _BLOCKS_AT_ONCE)
        part, scale = blocks[span], scales[span]
        single = grid.nearest(part / np.where(scale == 0, 1, scale))
        codes[span] = single[:, ::2] | single[:, 1::2] << 4
        error += float(np.square(part - numbers[single] * scale, dtype=np.float64).sum())
        energy += float(np.square(part, dtype=np.float64).sum())
    return Rounded(codes.reshape(rows, -1, BLOCK // 2), scales.reshape(rows, -1), error, energy)
