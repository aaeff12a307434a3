"""Records what a module holds, so that any change that a call makes can be seen and undone."""

import functools
import sys
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mhc_export.aliasing import written_arguments
from mhc_export.torch_internals.dispatch import (
    TorchDispatchMode,
)
from mhc_export.torch_internals.module_tables import MODULE_TABLES, outside_modes
from mhc_export.trace.undo.surroundings import MAX_LEVELS, Surroundings

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_MISSING = object()


class _Table(NamedTuple):
    name: str
    live: Any  # a dict, list, deque or set
    saved: Any


class _Held(NamedTuple):
    name: str
    tensor: Tensor
    storage: torch.UntypedStorage
    data: Tensor | None  # another view of the same memory, for real tensors


class Backup:
    """A record of the attributes of a module and its parts, and of the containers inside them.

    It also covers the tables that their code keeps elsewhere. The contents of a tensor are copied
    only by `back_up`.
    """

    def __init__(self, module: nn.Module) -> None:
        self._tables: list[_Table] = []
        self._tensors: list[_Held] = []
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._contents: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._registered = set(map(id, (*module.parameters(), *module.buffers())))
        parts = list(module.named_modules())
        self._seen = {id(part) for _, part in parts}
        self._code: list[Any] = list({type(part) for _, part in parts})
        with outside_modes():
            for path, part in parts:
                self._add(path, vars(part), 0)
        self._surroundings = Surroundings(self._code, self._seen - set(map(id, self._code)))
        self._storages = {held.storage for held in self._tensors}

    def _add(self, name: str, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth > MAX_LEVELS:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if value.layout is torch.strided and not nn.parameter.is_lazy(value):
                data = value.data if type(value) in (Tensor, nn.Parameter) else None
                self._tensors.append(_Held(name, value, value.untyped_storage(), data))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._arrays.append((name, value, value.copy()))
        elif isinstance(value, dict | list | deque | set | tuple):
            if not isinstance(value, tuple):
                self._tables.append(_Table(name, value, _entries(value)))
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(item) not in _ATOMS:
                    self._add(_joined(name, key), item, depth + 1)
        elif _holds_attributes(type(value)) and hasattr(value, "__dict__"):  # type: ignore[arg-type]
            self._add(name, vars(value), depth)
            self._code.append(type(value))
        elif callable(value):
            self._code.append(value)

    def holds(self, tensor: Tensor) -> bool:
        """Return whether `tensor` shares its memory with one of the module's tensors."""
        return tensor.layout is torch.strided and tensor.untyped_storage() in self._storages

    def changed(self) -> set[str]:
        """Return the names of the attributes that hold something else by now."""
        names = {name for name, live, saved in self._arrays if live.tobytes() != saved.tobytes()}
        with outside_modes():
            names |= {h.name for h in self._tensors if h.tensor.untyped_storage() is not h.storage}
        for name, live, saved in self._changed_tables():
            if not isinstance(live, dict):
                names.add(name)
                continue
            names |= {
                _joined(name, key)
                for key in live.keys() | saved.keys()
                if live.get(key, _MISSING) is not saved.get(key, _MISSING)
            }
        return names | self._surroundings.changed()

    def restore(self) -> None:
        """Put back whatever was replaced, added, removed, or written to after its backup."""
        self._surroundings.restore()
        for _, live, saved in self._changed_tables():
            live.clear()
            if isinstance(live, dict):
                for key, item in saved.items():
                    live[key] = item
            else:
                (live.update if isinstance(live, set) else live.extend)(saved)
        for _, array, values in self._arrays:
            array[...] = values
        with outside_modes():
            for storage, content in self._contents.items():
                if storage.nbytes() != content.nbytes():
                    storage.resize_(content.nbytes())
                storage.copy_(content)
            for _, tensor, _, data in self._tensors:
                if data is not None and not (tensor.is_meta or tensor.is_set_to(data)):
                    tensor.data = data

    def numbers(self) -> Iterator[tuple[dict[Any, Any], Any]]:
        """Yield each place that held a single number, as a dict and a key."""
        for _, live, saved in self._tables:
            for key, item in saved.items() if isinstance(saved, dict) else ():
                if type(item) in (int, float) or (type(item) is Tensor and item.numel() == 1):
                    yield live, key

    def _changed_tables(self) -> Iterator[_Table]:
        for table in self._tables:
            if (table.live or table.saved) and _ids(table.live) != _ids(table.saved):
                yield table

    def back_up(self, tensor: Tensor) -> None:
        """If `tensor` lies in the module's memory, keep a copy of that for `restore`."""
        if self.holds(tensor) and (storage := tensor.untyped_storage()) not in self._contents:
            with outside_modes():
                self._contents[storage] = storage.clone()

    def back_up_constants(self) -> None:
        """Copy the tensors that are neither parameters nor buffers, which tracing does not fake."""
        for held in self._tensors:
            if held.data is not None and id(held.tensor) not in self._registered:
                self.back_up(held.tensor)


class BackingUp(TorchDispatchMode):
    """Backs a tensor up just before the first write to it, so that most are never copied."""

    supports_higher_order_operators = True

    def __init__(self, backup: Backup) -> None:
        super().__init__()
        self.backup = backup

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in written_arguments(func, args, kwargs):
            self.backup.back_up(tensor)
        return func(*args, **kwargs)


@functools.cache
def _holds_attributes(cls: Any) -> bool:
    """Return whether a class's instances may hold a model's state. Loggers and locks do not."""
    library = str(cls.__module__).partition(".")[0]
    return cls is SimpleNamespace or not (
        library in sys.stdlib_module_names or issubclass(cls, type)
    )


def _entries(table: Any) -> dict[Any, Any] | list[Any]:
    return dict(table) if isinstance(table, dict) else list(table)


def _ids(table: Any) -> list[int]:
    return list(map(id, (*table, *table.values()) if isinstance(table, dict) else table))


def _joined(name: str, key: Any) -> str:
    return name if type(key) is str and key in MODULE_TABLES else f"{name}.{key}".lstrip(".")
