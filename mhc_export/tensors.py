"""Converts between our dtypes, torch and numpy, which gets bf16 from ml_dtypes."""

import numpy as np
import torch

from mhc_export.spec import DType

TORCH_DTYPES: dict[DType, torch.dtype] = {d: getattr(torch, d.long_name) for d in DType}
STREAM_DTYPES: dict[torch.dtype, DType] = {value: key for key, value in TORCH_DTYPES.items()}


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Return the tensor as a dense array on the CPU, which shares its memory where it can."""
    import ml_dtypes  # here, because tools/gpu-check needs only what torch installs

    tensor = tensor.detach().cpu().contiguous()
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.uint16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def to_torch(array: np.ndarray) -> torch.Tensor:
    """Return the array as a tensor, which shares its memory if it is dense and writable."""
    import ml_dtypes

    array = np.require(array, requirements=("C", "W"))
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(array)
