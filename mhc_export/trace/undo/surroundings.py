"""Records the places outside a module in which its code can keep a table.

Those are globals, class attributes, closures and `lru_cache`s. A trace would leave a fake tensor
there, and a run in another precision a wrong one. They are found by the names that the code uses.
"""

import functools
import gc
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

MAX_LEVELS = 4  # of containers and objects below a name

_MISSING = object()
_LRU_CACHE: Any = type(functools.lru_cache(lambda: None))
_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
# These keep no tensors, and are too large to search before every call.
_LIBRARIES = re.compile(r"(numpy|scipy|sympy|einops|einx|transformers(?!\..*\.modeling))\b")


class _Place(NamedTuple):
    name: str
    owner: Any
    saved: dict[Any, Any]  # the result of `_contents(owner)`


class Surroundings:
    """A record of all that the classes and functions in `roots` can reach by name.

    Objects whose ids are `known` are left out, since `Backup` records them.
    """

    def __init__(self, roots: Iterable[Any], known: Iterable[int]) -> None:
        self._places: list[_Place] = []
        self._seen, self._names = set(known), {"forward", "__call__"}
        self._unnamed: list[tuple[str, dict[str, Any]]] = []  # attributes that no code names yet
        self._pending = [("", root, 0) for root in roots]
        while self._pending:
            while self._pending:
                self._add(*self._pending.pop())
            for name, table in self._unnamed:
                for key in table.keys() & self._names:
                    self._pending.append((f"{name}.{key}", table.pop(key), 0))

    def changed(self) -> set[str]:
        """Return the names that hold something else by now, if a tensor is among the changes."""
        return {_joined(place, key) for place, keys in self._changes() for key in keys}

    def restore(self) -> None:
        """Undo all changes if one involves a tensor, since a table's length may lie beside it."""
        for place, keys in self._changes():
            _put_back(place.owner, place.saved, keys)

    def _add(self, name: str, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth > MAX_LEVELS or isinstance(value, torch.Tensor):
            return
        self._seen.add(id(value))
        if isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, type | ModuleType):
            if _is_followed(value.__module__ if isinstance(value, type) else value.__name__):
                self._unnamed.append((value.__name__, dict(self._record(value.__name__, value))))
                self._follow("", value.__bases__ if isinstance(value, type) else (), 0)
        elif isinstance(value, _LRU_CACHE):
            self._record(getattr(value, "__qualname__", name), value)
            self._pending.append((name, value.__wrapped__, 0))
        elif isinstance(value, MethodType | staticmethod | classmethod):
            self._follow(name, (value.__func__, getattr(value, "__self__", None)), depth)
        elif isinstance(value, property | functools.cached_property):
            self._follow(name, [value.fget if isinstance(value, property) else value.func], depth)
        elif isinstance(value, functools.partial):
            self._follow(name, (value.func, *value.args, *value.keywords.values()), depth)
        elif isinstance(value, dict | list | deque | CellType):
            self._follow(name, self._record(name, value).values(), depth + 1)
        elif isinstance(value, tuple):
            self._follow(name, value, depth + 1)
        elif _has_attributes(value):
            self._follow(name, (vars(value), type(value)), depth)

    def _add_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        if not _is_followed(scope.get("__name__")):
            self._follow("", [vars(function).get("__wrapped__")], 0)
            return
        names = _names_in(code)
        self._names |= names
        self._record("", _Globals(scope, names))
        self._pending += [(name, scope[name], 0) for name in names & scope.keys()]
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self._pending += [(name, cell, 0) for name, cell in cells]
        own = (vars(function), function.__defaults__, function.__kwdefaults__)
        self._follow(function.__qualname__, own, 0)

    def _follow(self, name: str, values: Iterable[Any], depth: int) -> None:
        self._pending += [(name, value, depth) for value in values if type(value) not in _ATOMS]

    def _record(self, name: str, owner: Any) -> dict[Any, Any]:
        self._places.append(place := _Place(name, owner, _contents(owner)))
        return place.saved

    def _changes(self) -> list[tuple[_Place, list[Any]]]:
        changes, tensors = [], False
        for place in self._places:
            now, saved = _contents(place.owner), place.saved
            keys = [k for k in now | saved if now.get(k, _MISSING) is not saved.get(k, _MISSING)]
            traced = any(_holds_traced(now.get(key)) for key in keys)
            if traced or (keys and not isinstance(place.owner, _LRU_CACHE)):
                changes.append((place, keys))
            tensors |= traced
        return changes if tensors else []


class _Globals(NamedTuple):
    """The globals of a module that one function names."""

    scope: dict[str, Any]
    names: frozenset[str]


def _contents(owner: Any) -> dict[Any, Any]:
    """Return a shallow copy of what `owner` holds."""
    if isinstance(owner, _Globals):
        return {name: owner.scope[name] for name in owner.names if name in owner.scope}
    if isinstance(owner, CellType):
        with suppress(ValueError):
            return {"": owner.cell_contents}
        return {}
    if isinstance(owner, _LRU_CACHE):  # only the garbage collector can look inside
        parts = (p.values() if type(p) is dict else [p] for p in gc.get_referents(owner))
        return {id(item): item for part in parts for item in part}
    if isinstance(owner, list | deque):
        return dict(enumerate(owner))
    return dict(dict.items(owner) if isinstance(owner, dict) else vars(owner))


def _put_back(owner: Any, saved: Mapping[Any, Any], keys: list[Any]) -> None:
    if isinstance(owner, _LRU_CACHE):
        owner.cache_clear()
    elif isinstance(owner, list | deque):
        owner.clear()
        owner.extend(saved.values())
    else:
        owner = owner.scope if isinstance(owner, _Globals) else owner
        for key in keys:
            write, remove = _accessors(owner)
            name = "cell_contents" if isinstance(owner, CellType) else key
            if key in saved:
                write(name, saved[key])
            else:
                with suppress(KeyError, AttributeError):  # two places may cover one global
                    remove(name)


def _accessors(owner: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    if isinstance(owner, dict):
        return owner.__setitem__, owner.__delitem__
    return functools.partial(setattr, owner), functools.partial(delattr, owner)


def _joined(place: _Place, key: Any) -> str:
    return f"{place.name}.{key}".strip(".") if isinstance(key, str) else place.name


def _holds_traced(value: Any, depth: int = 0) -> bool:
    """Return whether `value` is, or holds, a tensor or a symbolic number."""
    if isinstance(value, _TRACED):
        return True
    return depth <= MAX_LEVELS and any(_holds_traced(item, depth + 1) for item in _items(value))


def _items(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from dict.values(value)
    elif isinstance(value, list | tuple | deque):
        yield from value
    elif isinstance(value, torch.nn.Module) or _has_attributes(value):
        yield vars(value)


def _has_attributes(value: Any) -> bool:
    cls = type(value)
    followed = cls is SimpleNamespace or _is_followed(cls.__module__)
    return followed and not isinstance(value, type) and hasattr(value, "__dict__")


@functools.cache
def _is_followed(module: str | None) -> bool:
    """Return whether a Python module of this name may be part of a model."""
    library = str(module).partition(".")[0]
    foreign = library in sys.stdlib_module_names or library in ("torch", "mhc_export")
    return not (foreign or _LIBRARIES.match(str(module)))


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> frozenset[str]:
    """Return the globals and attributes that `code`, or a function inside it, names."""
    inner = (_names_in(item) for item in code.co_consts if isinstance(item, CodeType))
    return frozenset(code.co_names).union(*inner)
