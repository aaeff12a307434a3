"""Steps of rotary embeddings, in forms that export better than transformers' own."""

from typing import Any

import torch
from torch import Tensor


def interleaved(self: Any, freq: Tensor) -> Tensor:
    """Replace `recomposition_frequencies`: time, height and width take turns in each section.

    The original's writes into slices would rule out a length of 1.
    """
    channel = torch.arange(freq.shape[-1])
    result = freq[0]
    for axis in (1, 2):
        own = (channel % 3 == axis) & (channel < 3 * self.mrope_section[axis])
        result = torch.where(own, freq[axis], result)
    return torch.cat((result, result), -1)


def rotate_pairs(x: Tensor) -> Tensor:
    """Replace DeepSeek's `rotate_half`: turn each pair (a, b) into (-b, a), in two nodes."""
    pairs = x.shape[-1] // 2
    partners = torch.tensor([channel ^ 1 for channel in range(2 * pairs)])
    return x.index_select(-1, partners) * torch.tensor([-1, 1] * pairs, dtype=x.dtype)
