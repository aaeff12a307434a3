"""Multimodal rotary embeddings. transformers' writes into slices would rule out a length of 1."""

from typing import Any

import torch
from torch import Tensor


def interleaved(self: Any, freq: Tensor) -> Tensor:
    """`recomposition_frequencies`: time, height and width take turns until a section ends."""
    channel = torch.arange(freq.shape[-1])
    result = freq[0]
    for axis in (1, 2):
        own = (channel % 3 == axis) & (channel < 3 * self.mrope_section[axis])
        result = torch.where(own, freq[axis], result)
    return torch.cat((result, result), -1)
