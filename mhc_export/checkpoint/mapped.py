"""Tensors that live in temporary files, for weights that would otherwise fill private memory."""

import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from mhc_export.files import cache_dir, failure_type, scratch_file

_SMALL_BYTES = 1 << 18  # below this a mapping of its own costs more than it saves


def mapped_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised tensor in an unnamed file, whose pages the system can write out."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL_BYTES:
        return torch.empty(shape, dtype=dtype)
    folder = cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with scratch_file(folder, ".bin") as path, path.open("xb") as file:
            os.fchmod(file.fileno(), 0o600)
            # Otherwise a full disk would show as a bus error on first touch.
            os.posix_fallocate(file.fileno(), 0, size)
            data = torch.from_file(str(path), shared=True, size=size, dtype=torch.uint8)
    except OSError as error:
        raise failure_type(error)(
            f"{folder}: cannot hold a copy of the weights: {error.strerror}. "
            "Free space there, or set MHC_EXPORT_CACHE to another folder."
        ) from error
    return data.view(dtype).view(*shape)
