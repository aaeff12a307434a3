"""A check of a tensor's shape that stays in the exported graph."""

from collections.abc import Sequence
from typing import Any

import torch
from onnxscript import opset18
from torch import Tensor

from mhc_export.torch_internals.dispatch import overload_of


@torch.library.custom_op("mhc_hf::exact_shape", mutates_args=())
def exact_shape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Copy `tensor`, which tracing then takes to have `shape`. Running fails if it has another."""
    if list(tensor.shape) != list(shape):
        raise ValueError(f"expected a tensor of shape {list(shape)}, not {list(tensor.shape)}")
    return tensor.clone(memory_format=torch.contiguous_format)


@exact_shape.register_fake
def _(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.new_empty(shape)


def _in_onnx(tensor: Any, shape: Any) -> Any:
    """Write the check as a Reshape, which fails if the sizes disagree."""
    return opset18.Reshape(tensor, shape, allowzero=1)


TRANSLATIONS = {overload_of(exact_shape): _in_onnx}
