"""Reads what `torch.save` wrote, without running code that the file chooses."""

import _compat_pickle
import enum
import functools
import io
import pickle
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mhc_export.checkpoint.allowed import (
    DATA_TYPES,
    RefusedError,
    Rule,
    Sealed,
    checked_state,
    substitute,
)
from mhc_export.checkpoint.budget import Budget
from mhc_export.checkpoint.formats import Format, format_of
from mhc_export.checkpoint.unknown import Unknown, refuse_unknown
from mhc_export.checkpoint.user_code import UserCode
from mhc_export.errors import InputError, MhcError
from mhc_export.failures import describe, quiet
from mhc_export.progress import log
from mhc_export.torch_internals.serialization import NATIVE_BASES, is_torchscript

# Other choices make transformers fetch kernels from the hub.
_LOCAL_IMPLEMENTATIONS = (None, "eager", "sdpa", "batched_mm", "grouped_mm")


def read_pickle(source: Path | bytes, code: UserCode, trusted: bool) -> Any:
    """Return the saved object, with its tensors on the CPU, and mapped if `source` is a path.

    It may hold stand-ins for unknown classes: call `refuse_unknown` on the part that is needed.
    """
    if isinstance(source, Path) and format_of(source) is Format.LEGACY_PICKLE:
        log.warning("%s is in the format of torch 1.5, so it is read into memory.", source)
        source = source.read_bytes()
    rule = Rule(code)
    budget = Budget(source.stat().st_size if isinstance(source, Path) else len(source))
    unpickler = _trusting(rule) if trusted else _guarded(rule, budget)
    reader = types.SimpleNamespace(
        __name__="pickle",
        Unpickler=unpickler,
        load=lambda file, **options: unpickler(file, **options).load(),
    )
    file = source if isinstance(source, Path) else io.BytesIO(source)
    with _reading(rule):
        if is_torchscript(file):
            raise RefusedError("TorchScript")
        return torch.load(
            file, "cpu", pickle_module=reader, weights_only=False, mmap=file is source
        )


def read_plain_pickle(path: Path, rule: Rule) -> Any:
    """Read what `pickle.dump` wrote, as far as `rule` allows it."""
    with _reading(rule):
        data = path.read_bytes()
        return _guarded(rule, Budget(len(data)))(io.BytesIO(data)).load()


@contextmanager
def _reading(rule: Rule) -> Iterator[None]:
    try:
        with quiet():
            yield
    except MhcError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "transformers":
            raise
        refuse_unknown(list(rule.unknown.values())[:1])  # the likelier cause
        raise InputError(
            f"cannot be read: {describe(error)}\n"
            "It is damaged, or was saved with other versions of its classes. Save it again."
        ) from error


def _modern(module: str, name: str) -> tuple[str, str]:
    """Translate a name of Python 2, which torch's pickle protocol still uses."""
    renamed = (_compat_pickle.IMPORT_MAPPING.get(module, module), name)
    return _compat_pickle.NAME_MAPPING.get((module, name), renamed)


def _trusting(rule: Rule) -> type:
    class Trusting(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if found := substitute(f"{module}.{name}"):
                return found
            if module == "__main__" and (found := rule.code.find(module, name)):
                return found
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError):
                return rule.find(module, name)

    return Trusting


def _guarded(rule: Rule, budget: Budget) -> type:
    return type("Guarded", (_Guarded,), {"rule": rule, "budget": budget})


class _Guarded(pickle._Unpickler):  # type: ignore[name-defined,misc]
    """Python's own unpickler, with a check on each instruction that calls or alters an object."""

    rule: Rule
    budget: Budget
    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(self, file: Any, **options: Any) -> None:
        super().__init__(file, **options)
        self._position = file.tell

    def find_class(self, module: str, name: str) -> Any:
        return self.rule.find(*_modern(module, name))

    def _call(self) -> None:
        function, arguments = self.stack[-2:]
        if not self.rule.may_call(function):
            raise RefusedError(f"to call {_name(function)}")
        self._spend_on_arguments(arguments, iterates=function in DATA_TYPES)
        if not (isinstance(function, type) and issubclass(function, enum.Enum)):
            self.rule.check_arguments(function, arguments)
        result = function(*arguments)
        if isinstance(result, Tensor) and not isinstance(arguments[0], Tensor):  # a new one
            self.budget.admit(result)
        self.stack[-2:] = [result]

    def _spend_on_arguments(self, arguments: Any, iterates: bool) -> None:
        if type(arguments) is not tuple:
            raise pickle.UnpicklingError("the arguments of a call are not a tuple")
        self.budget.spend(len(arguments), self._position())
        self.budget.spend_on(arguments, self._position(), iterated=2 if iterates else 0)

    def _create(self) -> None:
        """Make an instance without its `__init__`."""
        cls, arguments = self.stack[-2:]
        cls = cls.cls if isinstance(cls, Sealed) else cls
        native = (Tensor, np.ndarray, *NATIVE_BASES)
        if issubclass(cls, native) or (
            arguments and not issubclass(cls, tuple | str | int | float | Unknown)
        ):
            raise RefusedError(f"to call {_name(cls)}")
        self._spend_on_arguments(arguments, iterates=not hasattr(cls, "_fields"))
        if issubclass(cls, str):
            self.rule.check_arguments(str, arguments)
        self.stack[-2:] = [cls.__new__(cls, *arguments)]

    def _fill(self) -> None:
        instance, state = self.stack[-2:]
        shared = (type, types.FunctionType, types.MethodType, enum.Enum, Sealed, Tensor)
        if isinstance(instance, shared):
            raise RefusedError(f"to alter {_name(instance)}")
        parts = (state, *state) if isinstance(state, tuple) else (state,)
        copied = (part for part in parts if isinstance(part, dict | tuple | list | bytes | str))
        self.budget.spend(sum(map(len, copied)), self._position())
        if isinstance(instance, np.dtype):
            # Only the byte order. The rest of the state could make it hold pointers.
            self.stack[-2:] = [instance.newbyteorder(state[1])]
            return
        if isinstance(instance, functools.partial):
            self.budget.spend_on([state], self._position())
            function, arguments, keywords, _ = state
            keywords = dict(keywords or {})
            self.rule.check_arguments(function, (*arguments, *keywords.values()))
            self.stack[-1] = (function, arguments, keywords, None)
        elif isinstance(checked_state(type(instance), state, self.rule.code), dict):
            self.stack[-1] = state | {k: "eager" for k in state if _selects_kernel(k, state[k])}
        super().load_build()  # type: ignore[misc]

    def _set_item(self) -> None:
        self._spend_on_keys(self.stack[-3], self.stack[-2:-1])
        super().load_setitem()  # type: ignore[misc]

    def _set_items(self) -> None:
        self._spend_on_keys(self.metastack[-1][-1], self.stack[::2])
        super().load_setitems()  # type: ignore[misc]

    def _add_items(self) -> None:
        self._spend_on_keys(self.metastack[-1][-1], self.stack)
        super().load_additems()  # type: ignore[misc]

    def _frozen_set(self) -> None:
        self._spend_on_keys(None, self.stack)
        super().load_frozenset()  # type: ignore[misc]

    def _storage(self) -> None:
        self._spend_on_keys(None, self.stack[-1:])
        super().load_binpersid()  # type: ignore[misc]

    def _spend_on_keys(self, container: Any, keys: list[Any]) -> None:
        """Count the work of hashing `keys`. Hashing a tuple visits all of it, to any depth."""
        if isinstance(container, Tensor | np.ndarray):
            raise RefusedError(f"to alter {_name(container)}")
        self.budget.spend_on([key for key in keys if type(key) is not str], self._position())

    def _refuse(self) -> None:
        raise RefusedError("a pickle instruction that torch.save does not write")

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,  # type: ignore[attr-defined]
        **dict.fromkeys(pickle.INST + pickle.OBJ + pickle.NEWOBJ_EX, _refuse),
        **dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse),
        **dict.fromkeys(pickle.DICT + pickle.BYTEARRAY8, _refuse),
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: _create,
        pickle.BUILD[0]: _fill,
        pickle.SETITEM[0]: _set_item,
        pickle.SETITEMS[0]: _set_items,
        pickle.ADDITEMS[0]: _add_items,
        pickle.FROZENSET[0]: _frozen_set,
        pickle.BINPERSID[0]: _storage,
    }


def _selects_kernel(key: Any, value: Any) -> bool:
    named = isinstance(key, str) and key.endswith("_implementation_internal")
    return named and value not in _LOCAL_IMPLEMENTATIONS


def _name(value: Any) -> str:
    value = value.cls if isinstance(value, Sealed) else value
    return getattr(value, "__qualname__", type(value).__name__)
