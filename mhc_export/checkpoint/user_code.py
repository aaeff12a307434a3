"""Imports the user's own Python files, which `--code` and `--model` name."""

import builtins
import importlib.machinery
import importlib.util
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from mhc_export.checkpoint.neighbours import Neighbours, is_users
from mhc_export.errors import InputError
from mhc_export.failures import describe
from mhc_export.files import note_input, user_path
from mhc_export.progress import log

# What the latest import added. The next removes it, since its files may have the same names.
_added_modules: list[str] = []


@dataclass(frozen=True)
class UserCode:
    """The imported files of the user, whose classes and functions a pickle may name."""

    named: tuple[ModuleType, ...] = ()  # one for each file given
    siblings: tuple[ModuleType, ...] = ()  # the user's other files, which those import

    def defines(self, value: Any) -> bool:
        """Return whether a class or function was written in the user's files, not just imported."""
        home = getattr(value, "__module__", None)
        return callable(value) and any(home == m.__name__ for m in (*self.named, *self.siblings))

    def find(self, module: str, name: str) -> Any:
        """Return the user's definition of `name`, whichever module it was saved from, or None."""
        everything = (*self.named, *self.siblings)
        last = module.rpartition(".")[2]
        for candidates in (
            [m for m in everything if m.__name__ == module],
            [m for m in everything if Path(m.__file__ or "").stem == last],
            self.named,
            self.siblings,
        ):
            found = {id(v): v for m in candidates if self.defines(v := lookup(m, name))}
            if len(found) > 1:
                homes = " and ".join(value.__module__ for value in found.values())
                raise InputError(f"{name} is defined in both {homes}. Give --code only one.")
            if found:
                return found.popitem()[1]
        return None

    def spells(self, text: str) -> bool:
        """Return whether the user's files hold this string as a literal."""
        files = (Path(m.__file__ or "").read_bytes() for m in (*self.named, *self.siblings))
        return any(f"{q}{text}{q}".encode() in source for source in files for q in "'\"")


def lookup(root: Any, dotted: str) -> Any:
    """Return `root.Name` or `root.Class.name`, or None if there is no such attribute."""
    first, *rest = dotted.split(".")
    value = getattr(root, first, None)
    for part in rest:
        value = getattr(value, part, None) if isinstance(value, type) else None
    return value


def import_code(files: Sequence[Path]) -> UserCode:
    """Import each file as Python would run a script, but with its `__main__` part left out."""
    if not files:
        return UserCode()
    files = [user_path(file) for file in files]
    for name in _added_modules:
        sys.modules.pop(name, None)
    _added_modules.clear()
    importlib.invalidate_caches()

    before = set(sys.modules)
    roots = [_import_root(file) for file in files]
    neighbours = Neighbours([*roots, *(file.absolute().parent for file in files)])
    neighbours.install()
    try:
        with noting_opened_files():
            named = tuple(_import(*pair, neighbours) for pair in zip(files, roots, strict=True))
    finally:
        new = [name for name in set(sys.modules) - before if _under(sys.modules[name], roots)]
        _added_modules.extend(sorted(new))
    reached = [*named, *(sys.modules[name] for name in _added_modules)]
    for module in reached:  # grows, by the files that an API user had imported already
        for value in list(vars(module).values()):
            home = value if isinstance(value, ModuleType) else _home(value)
            if home is not None and home not in reached and _under(home, roots):
                reached.append(home)
    siblings = (m for m in dict.fromkeys(reached) if m not in named and _source(m).is_file())
    code = UserCode(named, tuple(siblings))
    note_input(*map(_source, (*code.named, *code.siblings)))
    return code


@contextmanager
def noting_opened_files() -> Iterator[None]:
    """Note each file that the block opens, such as a config, as an input of the command."""
    opened, original = [], builtins.open

    def noting(file: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(file, *args, **kwargs)
        if isinstance(file, str | os.PathLike):
            opened.append(Path(file).absolute())
        return result

    with mock.patch.object(builtins, "open", noting), mock.patch.object(io, "open", noting):
        yield
    note_input(*opened)


def _home(value: Any) -> ModuleType | None:
    return sys.modules.get(getattr(value, "__module__", "")) if callable(value) else None


def _source(module: Any) -> Path:
    """Return a module's file, or its folder if it is a package without one."""
    attributes = getattr(module, "__dict__", {})
    return Path(attributes.get("__file__") or next(iter(attributes.get("__path__", ())), ""))


def _under(module: Any, roots: Sequence[Path]) -> bool:
    imported = getattr(module, "__dict__", {}).get("__spec__")
    return bool(imported) and is_users(_source(module), roots)


def _import_root(file: Path) -> Path:
    if not file.is_file():
        raise InputError(f"{file}: no such file. Give the Python file that defines the model.")
    folder = file.absolute().parent
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        folder = folder.parent
    return folder


def _import(file: Path, root: Path, neighbours: Neighbours) -> ModuleType:
    path = file.absolute()
    parts = path.relative_to(root).with_suffix("").parts
    name = ".".join(parts).removesuffix(".__init__")
    if name in sys.modules and _source(sys.modules[name]) == path:
        return sys.modules[name]
    try:
        with _as_script(path):
            if len(parts) > 1:
                with neighbours.granting(parts[0]):
                    return importlib.import_module(name)
            if name in sys.modules or name in sys.stdlib_module_names or "." in name:
                name = f"_mhc_code_{len(sys.modules)}"
            loader = importlib.machinery.SourceFileLoader(name, str(path))
            spec = importlib.util.spec_from_loader(name, loader)
            assert spec is not None
            module = sys.modules[name] = importlib.util.module_from_spec(spec)
            loader.exec_module(module)
            return module
    except SystemExit as error:
        raise InputError(
            f"{file}: exits when imported. Put its script part under `if __name__ == '__main__':`."
        ) from error
    except Exception as error:
        raise InputError(f"{file}: cannot be imported: {describe(error)}") from error


@contextmanager
def _as_script(path: Path) -> Iterator[None]:
    """Hide our arguments from a script, and keep it from writing bytecode or saving a model."""

    def skip_save(*_: Any, **__: Any) -> None:
        log.warning("%s calls torch.save when imported. Skipped, to keep your weights.", path)

    with (
        mock.patch.multiple(sys, argv=[str(path)], dont_write_bytecode=True),
        mock.patch.object(torch, "save", skip_save),
    ):
        yield
