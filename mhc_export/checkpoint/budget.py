"""Keeps the time and memory that reading takes in proportion to the size of the file.

A pickle can name one object many times over, and a tensor can repeat one stored number, so a few
bytes can stand for gigabytes.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from mhc_export.errors import InputError
from mhc_export.torch_internals.module_tables import child_table
from mhc_export.trees import MAX_DEPTH

MAX_REPEATED_BYTES = 256 << 20  # by which tensors may exceed the file that holds them
MAX_LAYERS = 1 << 20  # modules, with a shared one counted each time that it stands
MAX_LAYER_DEPTH = 100

_FREE_ITEMS = 1 << 20
_ITEMS_PER_BYTE = 16
_CONTAINERS = (tuple, list, set, frozenset, deque, dict)
_DISTRUST = "Get the model from a source that you trust."


class Budget:
    """Counts the memory and work that one file asks for, and refuses it beyond the limits."""

    def __init__(self, file_bytes: int) -> None:
        self._file_bytes = file_bytes
        self._items = self._repeated_bytes = 0

    def admit(self, tensor: Tensor) -> Tensor:
        """Return the tensor, unless it would be far larger than the file when written out."""
        self._repeated_bytes += 0 if tensor.is_meta else max(tensor.nbytes - self._file_bytes, 0)
        if self._repeated_bytes > MAX_REPEATED_BYTES:
            raise InputError(
                f"holds a tensor of shape {list(tensor.shape)}, far larger than the file itself. "
                f"Tensors may repeat their values by {MAX_REPEATED_BYTES >> 20} MiB in all. "
                "Save it with .contiguous(), or expand it in forward."
            )
        return tensor

    def spend(self, items: int, position: int) -> None:
        """Count items that are copied, hashed or printed, at this position in the pickle."""
        self._items += items
        if self._items > _FREE_ITEMS + _ITEMS_PER_BYTE * position:
            raise InputError(
                f"asks to build over {_FREE_ITEMS:,} items more than it holds. {_DISTRUST}"
            )

    def spend_on(self, values: Iterable[Any], position: int, iterated: int = 0) -> None:
        """Count all that lies within `values`. Arrays count in the first `iterated` levels."""
        pending = [(value, 0) for value in values]
        while pending:
            value, depth = pending.pop()
            if depth > MAX_DEPTH:
                raise InputError(f"holds a value nested over {MAX_DEPTH} deep. {_DISTRUST}")
            if isinstance(value, Tensor | np.ndarray):
                self.spend(len(value) if value.ndim and depth < iterated else 0, position)
            elif isinstance(value, (str, bytes, range, *_CONTAINERS)):
                self.spend(len(value), position)
            if isinstance(value, _CONTAINERS):
                items = (*value, *value.values()) if isinstance(value, dict) else value
                pending += [(item, depth + 1) for item in items if type(item) is not int]


def check_layers(module: nn.Module) -> None:
    """Refuse a module that holds itself, or whose shared parts unfold into a vast tree."""
    level = {module: 1}
    total = 0
    for _ in range(MAX_LAYER_DEPTH):
        total += sum(level.values())
        if not level or total > MAX_LAYERS:
            break
        below: dict[nn.Module, int] = {}
        for parent, count in level.items():
            for child in filter(lambda child: child is not None, child_table(parent).values()):
                below[child] = below.get(child, 0) + count
        level = below
    if level:
        raise InputError(
            f"holds over {MAX_LAYERS:,} layers, or layers nested over {MAX_LAYER_DEPTH} deep, as "
            "when one holds itself. Save its state_dict(), for use with --model."
        )
