"""A check of a tensor's shape that stays in the exported graph."""

from collections.abc import Sequence

import torch
from torch import Tensor


@torch.library.custom_op("mhc_hf::exact_shape", mutates_args=())
def exact_shape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """`tensor`, which tracing then takes to have `shape`. Running fails if it has another."""
    if list(tensor.shape) != list(shape):
        raise ValueError(f"expected a tensor of shape {list(shape)}, not {list(tensor.shape)}")
    return tensor.clone(memory_format=torch.contiguous_format)


@exact_shape.register_fake
def _(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.new_empty(shape)
