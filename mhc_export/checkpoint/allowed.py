"""The fixed rule for what a pickle may name, and what it may do with each name.

A pickle can call what it names, and can store it as a hook or a `forward` that we call later. So
whatever is given out here does only tensor arithmetic or builds plain data, or is the user's own.
"""

import argparse
import codecs
import collections
import datetime
import enum
import functools
import importlib
import pathlib
import re
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mhc_export.checkpoint.unknown import Unknown, is_unknown, unknown_class
from mhc_export.checkpoint.user_code import UserCode, lookup
from mhc_export.checkpoint.wrappers import SavedWrapper
from mhc_export.errors import InputError
from mhc_export.torch_internals.serialization import (
    OPERATOR_TABLES,
    TENSOR_BUILDERS,
    rebuild_tensor,
    set_tensor_state,
)

_LAYER_HOMES = re.compile(
    r"torch\.nn\.(modules\.\w+|functional|init|utils\.(weight|spectral)_norm)"
    r"|torch\._C\._(nn|special)|mhc_export\.(nn(\.\w+)?|spec|reference)"
)
_TRANSFORMERS_HOMES = re.compile(
    r"transformers\.(models\.\w+\.(modeling|configuration)_\w+"
    r"|activations|pytorch_utils|configuration_utils|generation\.configuration_utils)"
)
# The state of compilers, optimisers and process groups says nothing about a model's outputs.
_IGNORED = re.compile(
    r"torch\.(_dynamo|_inductor|optim|nn\.parallel)\..*|torch\._TorchCompile\w+"
    r"|contextlib\.nullcontext"
)
_WRAPPERS = {
    "torch.nn.parallel.data_parallel.DataParallel",
    "torch.nn.parallel.distributed.DistributedDataParallel",
    "torch._dynamo.eval_frame.OptimizedModule",
    "torch.optim.swa_utils.AveragedModel",
}
DATA_TYPES = (
    *(set, frozenset, list, dict, tuple, int, float, bool, str, complex, slice, range, bytes),
    *(collections.OrderedDict, collections.defaultdict, collections.Counter, collections.deque),
    *(argparse.Namespace, types.SimpleNamespace, pathlib.PurePosixPath, pathlib.PureWindowsPath),
    *(datetime.datetime, datetime.date, datetime.timedelta, datetime.timezone),
    *(torch.Size, torch.torch_version.TorchVersion),
)


class RefusedError(InputError):
    """A file asks for something that only --trust-pickle allows."""

    def __init__(self, request: str) -> None:
        super().__init__(
            f"asks to run code ({request}), which is refused. "
            "Add --trust-pickle only if you trust the file as you would a program."
        )


class Ignored:
    """Takes the place of an object that exporting has no use for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


@dataclass(frozen=True)
class Sealed:
    """A class that a pickle may make instances of, but cannot call or hand to the model."""

    cls: type


def substitute(path: str) -> Any:
    """Return what replaces a name that would need a GPU, a compiler or another system, if any."""
    if path in _WRAPPERS:
        return SavedWrapper
    if path == "torch.device":
        return _cpu
    return Ignored if _IGNORED.fullmatch(path) else None


def _cpu(*_: Any) -> torch.device:
    return torch.device("cpu")


def checked_state(cls: type, state: Any, code: UserCode = UserCode()) -> Any:  # noqa: B008
    """Return an object's saved state, unless it would replace a method.

    It may replace `forward`, and the methods that the user wrote.
    """
    for table in state if isinstance(state, tuple) else (state,):
        for key, value in table.items() if isinstance(table, dict) else ():
            method = getattr(cls, key, None) if isinstance(key, str) else None
            foreign = callable(method) and key != "forward" and not code.defines(method)
            if key == "__dict__" or (callable(value) and (foreign or str(key).startswith("__"))):
                raise RefusedError(f"to replace {cls.__name__}.{key}")
    return state


class Rule:
    """What one pickle may name and call, given the user's code."""

    def __init__(self, code: UserCode) -> None:
        self.code = code
        self.unknown: dict[str, type[Unknown]] = {}  # the stand-ins that were given out
        self._builders: dict[str, Callable[..., Any]] = {
            **{f"{cls.__module__}.{cls.__name__}": cls for cls in DATA_TYPES},
            **TENSOR_BUILDERS,
            "torch._utils._rebuild_parameter_with_state": _parameter_with_state,
            "torch._tensor._rebuild_from_type_v2": _tensor_with_state,
            "pathlib.PosixPath": pathlib.PurePosixPath,
            "pathlib.WindowsPath": pathlib.PureWindowsPath,
            "_codecs.encode": lambda text, _: codecs.encode(text, "latin1"),
            "builtins.getattr": self._attribute,
            "_operator.getitem": _generic_type,
            "functools.partial": _partial,
            "numpy.dtype": _numpy_dtype,
            **{f"numpy.{core}.multiarray.scalar": _numpy_scalar for core in ("core", "_core")},
            **{f"numpy.{core}.multiarray._reconstruct": _array for core in ("core", "_core")},
            "kernels._internals.layer.layer._rebuild_kernel_func": _kernel_function,
        }

    def find(self, module: str, name: str) -> Any:
        """Return what a name in the pickle stands for."""
        path = f"{module}.{name}".replace("pathlib._local.", "pathlib.")
        found = substitute(path) or self._builders.get(path) or _torch_value(module, name)
        if found is None and _LAYER_HOMES.fullmatch(module):
            found = _defined_in(module, name, _LAYER_HOMES)
            public = not name.startswith("_") and name != "handle_torch_function"
            in_layers = module.startswith("torch.nn.modules.")
            if not (isinstance(found, type) or (public and not in_layers)):
                found = None
        if found is None and _TRANSFORMERS_HOMES.fullmatch(module):
            found = _transformers_class(module, name)
        if found is None:
            found = self.code.find(module, name)
        if found is None:
            found = self.unknown.setdefault(path, _stand_in(module, name, self.code))
        return found

    def may_call(self, function: Any) -> bool:
        """Return whether a pickle may call `function` while it is being read."""
        if isinstance(function, type):
            if issubclass(function, enum.Enum | Unknown) or function in (SavedWrapper, Ignored):
                return True
            if self.code.defines(function):
                return issubclass(function, dict | set) or self.code.defines(function.__reduce__)
        return function is _cpu or any(function is own for own in self._builders.values())

    def check_arguments(self, function: Any, arguments: Any) -> None:
        """Refuse a call whose arguments could do harm.

        The user's functions may do anything, so a file must choose no path or command for them.
        """
        if function is collections.defaultdict and any(map(self.code.defines, arguments)):
            raise RefusedError("to call a function for missing keys")
        if function in (str, bytes) and not all(type(a) is function for a in arguments):
            raise RefusedError(f"to call {function.__name__}")  # whose result can be of any size
        if not (self.code.defines(function) or isinstance(function, functools.partial)):
            return
        for value in arguments:
            plain = isinstance(value, int | float | Tensor | torch.dtype | enum.Enum | None)
            if isinstance(value, tuple):
                self.check_arguments(function, value)
            elif not (plain or isinstance(value, nn.Module) or self._is_known_text(value)):
                raise RefusedError("to call your code with arguments of its own")

    def _is_known_text(self, value: Any) -> bool:
        return isinstance(value, str) and value.isidentifier() and self.code.spells(value)

    def _attribute(self, owner: Any, name: str) -> Any:
        """Stand in for `getattr`, by which pickle spells operators, methods and nested classes."""
        if isinstance(owner, Sealed):
            raise RefusedError(f"{owner.cls.__name__}.{name}")
        if owner is Ignored or isinstance(owner, Ignored):
            return Ignored
        if is_unknown(owner):
            return owner if isinstance(owner, type) else type(owner)
        if any(owner is table for table in OPERATOR_TABLES):
            return _operator(owner, name)
        cls = owner if isinstance(owner, type) else type(owner)
        member = getattr(cls, name, None)
        layer_call = name in ("forward", "_wrapped_call_impl") and issubclass(cls, nn.Module)
        activation = getattr(member, "__module__", "") == "transformers.activations"
        choice = isinstance(member, enum.Enum)
        if layer_call or choice or ((activation or self.code.defines(member)) and name[:2] != "__"):
            return getattr(owner, name)
        raise RefusedError(f"{cls.__name__}.{name}")


def _partial(function: Any) -> Any:
    """Make a bare `functools.partial`. Its arguments come with its state, and are checked there."""
    return functools.partial(function)


def _generic_type(origin: Any, _: Any) -> Any:
    """Stand in for `getitem`, by which pickle spells a type such as `typing.List[int]`."""
    if not is_unknown(origin):
        raise RefusedError("operator.getitem")
    return origin


def _operator(table: Any, name: str) -> Any:
    if name.startswith("_") or name == "from_file" or not hasattr(torch.ops.aten, name):
        raise RefusedError(f"torch.{name}")
    return getattr(torch if table is OPERATOR_TABLES[0] else table, name)


def _torch_value(module: str, name: str) -> Any:
    if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
        return vars(torch)[name]
    for table in OPERATOR_TABLES:
        owner, _, member = name.partition(".")
        if (module, owner) == ("torch._C", table.__name__):
            return _operator(table, member) if member else table
    for cls in (Tensor, nn.Parameter, torch.UntypedStorage, np.ndarray):
        if (module, name) == (cls.__module__, cls.__name__):
            return Sealed(cls) if cls is np.ndarray else cls
    return None


def _defined_in(module: str, name: str, homes: re.Pattern[str]) -> Any:
    """Return the named object, or None if the module only imports it from outside `homes`."""
    try:
        found = lookup(importlib.import_module(module), name) if "." not in name else None
    except ModuleNotFoundError as error:
        if error.name == "transformers":
            raise
        return None
    return found if homes.fullmatch(getattr(found, "__module__", None) or "") else None


def _transformers_class(module: str, name: str) -> Sealed | None:
    found = _defined_in(module, name, _TRANSFORMERS_HOMES)
    bases = {base.__name__ for base in found.__mro__} if isinstance(found, type) else set()
    return Sealed(found) if bases & {"Module", "PreTrainedConfig", "GenerationConfig"} else None


def _kernel_function(module: str, name: str) -> Any:
    """Rebuild the empty module in which the `kernels` package wraps a transformers function."""
    if not _TRANSFORMERS_HOMES.fullmatch(module):
        raise RefusedError(f"{module}.{name}")
    function = getattr(importlib.import_module(module), name)
    if not isinstance(function, nn.Module):
        return Ignored()
    wrapper = type(function)()
    vars(wrapper)["__setstate__"] = Ignored  # the saved state may name a kernel on the hub
    return wrapper


def _parameter_with_state(data: Tensor, requires_grad: bool, _: Any, state: Any) -> Any:
    return set_tensor_state(nn.Parameter(data, requires_grad), checked_state(Tensor, state))


def _tensor_with_state(builder: Any, cls: Any, arguments: Any, state: Any) -> Any:
    if builder not in TENSOR_BUILDERS.values() or cls not in (Tensor, nn.Parameter):
        raise RefusedError("a tensor subclass")
    return rebuild_tensor(builder, cls, arguments, checked_state(cls, state))


def _numpy_dtype(code: str, *_: Any) -> np.dtype:
    if not re.fullmatch(r"[biufc][0-9]{1,2}", code):
        raise RefusedError(f"a numpy array of type {code!r}")
    return np.dtype(code)


def _numpy_scalar(dtype: np.dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0]


def _array(*_: Any) -> np.ndarray:
    return np.empty(0)


def _stand_in(module: str, name: str, code: UserCode) -> type[Unknown]:
    """Return a stand-in for a name from another library, which is most often a trainer's setting.

    Any other name from Python, torch or numpy would run code, and is refused at once.
    """
    top = module.partition(".")[0]
    refusal = RefusedError(f"{module}.{name}"[:200].encode("unicode_escape").decode())
    if top in ("typing", "transformers"):
        return unknown_class(refusal)
    if (top in sys.stdlib_module_names and top != "__main__") or top in ("torch", "numpy"):
        raise refusal
    place = "the --code files do not define" if code.named else "is not part of PyTorch"
    return unknown_class(
        InputError(
            f"needs {f'{module}.{name}'[:200]!r}, which {place}. "
            "Add --code FILE.py with the file that defines it."
        )
    )
