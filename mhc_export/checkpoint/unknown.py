"""Stand-ins for the objects in a pickle whose classes we may not import.

A trainer saves its settings beside the weights, as objects of libraries such as omegaconf. Those
need not be built, so such a class is an error only where the model itself holds one.
"""

import gc
import types
from typing import Any, ClassVar

from torch import Tensor

from mhc_export.errors import InputError

_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, str, bytes)


class Unknown:
    """Takes whatever a pickle gives it, and keeps and runs none of it."""

    error: ClassVar[InputError]  # for when it turns out to be needed
    is_layer = False

    def __new__(cls, *_: Any) -> "Unknown":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.is_layer = isinstance(state, dict) and "_parameters" in state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.is_layer |= isinstance(value, Tensor)  # a state dict in a mapping of its own kind

    def append(self, item: Any) -> None:
        """Take an item and drop it. A pickle fills a list through this method."""


def unknown_class(error: InputError) -> type[Unknown]:
    """Return a stand-in for one class or function, which raises `error` if it is needed."""
    return type("Unknown", (Unknown,), {"error": error})


def is_unknown(value: Any) -> bool:
    """Return whether `value` is a stand-in, or an instance of one."""
    return issubclass(value if isinstance(value, type) else type(value), Unknown)


def refuse_unknown(root: Any) -> None:
    """Raise the error of any stand-in that `root` holds, however indirectly."""
    pending, seen = [root], {id(root)}
    while pending:
        value = pending.pop()
        if is_unknown(value):
            raise InputError(*value.error.args)
        if not isinstance(value, _NOT_DATA):
            held = {id(item): item for item in gc.get_referents(value) if id(item) not in seen}
            seen.update(held)
            pending += held.values()
