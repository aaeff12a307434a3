"""Reading what `torch.save` wrote, without running code that the file chooses."""

import _compat_pickle
import enum
import functools
import io
import pickle
import types
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mhc_export.checkpoint.allowed import RefusedError, Rule, Sealed, checked_state, substitute
from mhc_export.checkpoint.formats import Format, format_of
from mhc_export.checkpoint.user_code import UserCode
from mhc_export.errors import InputError, MhcError
from mhc_export.failures import describe, quiet
from mhc_export.progress import log
from mhc_export.torch_internals.serialization import NATIVE_BASES, is_torchscript

# Other choices make transformers fetch kernels from the hub.
_LOCAL_IMPLEMENTATIONS = (None, "eager", "sdpa", "batched_mm", "grouped_mm")


def read_pickle(source: Path | bytes, code: UserCode, trusted: bool) -> Any:
    """The saved object. Its tensors are on the CPU, and memory-mapped where `source` is a path."""
    if isinstance(source, Path) and format_of(source) is Format.LEGACY_PICKLE:
        log.warning("%s is in the format of torch 1.5, so it is read into memory.", source)
        source = source.read_bytes()
    unpickler = _trusting(code) if trusted else _guarded(Rule(code))
    reader = types.SimpleNamespace(
        __name__="pickle",
        Unpickler=unpickler,
        load=lambda file, **options: unpickler(file, **options).load(),
    )
    file = source if isinstance(source, Path) else io.BytesIO(source)
    try:
        if is_torchscript(file):
            raise RefusedError("TorchScript")
        with quiet():
            return torch.load(
                file, "cpu", pickle_module=reader, weights_only=False, mmap=file is source
            )
    except MhcError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "transformers":
            raise
        raise InputError(
            f"cannot be read: {describe(error)}\n"
            "It is damaged, or was saved with other versions of its classes. Save it again."
        ) from error


def _modern(module: str, name: str) -> tuple[str, str]:
    """torch writes protocol 2, which uses the names of Python 2."""
    renamed = (_compat_pickle.IMPORT_MAPPING.get(module, module), name)
    return _compat_pickle.NAME_MAPPING.get((module, name), renamed)


def _trusting(code: UserCode) -> type:
    class Trusting(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if found := substitute(f"{module}.{name}"):
                return found
            if module == "__main__" and (found := code.find(module, name)):
                return found
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError):
                return Rule(code).find(module, name)

    return Trusting


def _guarded(rule: Rule) -> type:
    return type("Guarded", (_Guarded,), {"rule": rule})


class _Guarded(pickle._Unpickler):  # type: ignore[name-defined,misc]
    """Python's own unpickler, with a check on each instruction that calls or alters an object."""

    rule: Rule
    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.rule.find(*_modern(module, name))

    def _call(self) -> None:
        function, arguments = self.stack[-2:]
        if not self.rule.may_call(function):
            raise RefusedError(f"to call {_name(function)}")
        if not (isinstance(function, type) and issubclass(function, enum.Enum)):
            self.rule.check_arguments(function, arguments)
        self.stack[-2:] = [function(*arguments)]

    def _create(self) -> None:
        """Make an instance without its `__init__`."""
        cls, arguments = self.stack[-2:]
        cls = cls.cls if isinstance(cls, Sealed) else cls
        native = (Tensor, np.ndarray, *NATIVE_BASES)
        if issubclass(cls, native) or (
            arguments and not issubclass(cls, tuple | str | int | float)
        ):
            raise RefusedError(f"to call {_name(cls)}")
        self.stack[-2:] = [cls.__new__(cls, *arguments)]

    def _fill(self) -> None:
        instance, state = self.stack[-2:]
        shared = (type, types.FunctionType, types.MethodType, enum.Enum, Sealed, Tensor)
        if isinstance(instance, shared):
            raise RefusedError(f"to alter {_name(instance)}")
        if isinstance(instance, np.dtype):
            # Only the byte order. The rest of the state could make it hold pointers.
            self.stack[-2:] = [instance.newbyteorder(state[1])]
            return
        if isinstance(instance, functools.partial):
            function, arguments, keywords, _ = state
            keywords = dict(keywords or {})
            self.rule.check_arguments(function, (*arguments, *keywords.values()))
            self.stack[-1] = (function, arguments, keywords, None)
        elif isinstance(checked_state(type(instance), state, self.rule.code), dict):
            self.stack[-1] = state | {k: "eager" for k in state if _selects_kernel(k, state[k])}
        super().load_build()  # type: ignore[misc]

    def _refuse(self) -> None:
        raise RefusedError("a pickle instruction that torch.save does not write")

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,  # type: ignore[attr-defined]
        **dict.fromkeys(pickle.INST + pickle.OBJ + pickle.NEWOBJ_EX, _refuse),
        **dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse),
        pickle.REDUCE[0]: _call,
        pickle.NEWOBJ[0]: _create,
        pickle.BUILD[0]: _fill,
    }


def _selects_kernel(key: Any, value: Any) -> bool:
    return str(key).endswith("_implementation_internal") and value not in _LOCAL_IMPLEMENTATIONS


def _name(value: Any) -> str:
    value = value.cls if isinstance(value, Sealed) else value
    return getattr(value, "__qualname__", type(value).__name__)
