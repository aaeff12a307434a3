"""Lets the user's Python files, and nothing else, import the files that lie beside them.

Putting their folder on `sys.path` would not do. torch tries optional imports such as `triton` and
`tabulate`, and would run any file of such a name that came with a downloaded model.
"""

import importlib.machinery
import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mhc_export.failures import is_model_code


def is_users(source: Path, folders: Sequence[Path]) -> bool:
    """Return whether a file lies in one of the user's folders, and pip did not install it there."""
    return is_model_code(str(source)) and any(
        source.is_relative_to(folder) and "-packages" not in str(source.relative_to(folder))
        for folder in folders
    )


class Neighbours:
    """An entry of `sys.meta_path` that gives the user's files the imports of a script."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = list(dict.fromkeys(folders))
        self._earlier_path = set(sys.path)
        self._granted: str | None = None

    def install(self) -> None:
        """Put this finder in place of any earlier one. It stays, as `forward` may import too."""
        finders: list[Any] = [f for f in sys.meta_path if not isinstance(f, Neighbours)]
        finders.insert(finders.index(importlib.machinery.PathFinder), self)
        sys.meta_path[:] = finders

    @contextmanager
    def granting(self, name: str) -> Iterator[None]:
        """Let anyone import this one name, which the user gave us."""
        self._granted = name
        try:
            yield
        finally:
            self._granted = None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Find a module for the user's files. Return None to leave it to the usual finders."""
        if path is not None:
            return None
        if name == self._granted or is_users(_importer(), self._folders):
            search = [*map(str, self._folders), *sys.path]
            return importlib.machinery.PathFinder.find_spec(name, search)
        self._take_folders_off_the_path()
        return None

    def _take_folders_off_the_path(self) -> None:
        """Undo a script's adding of its own folder to `sys.path`, which its imports do not need."""
        if added := set(sys.path) - self._earlier_path:
            own = {os.path.realpath(folder) for folder in self._folders}
            unwanted = {entry for entry in added if os.path.realpath(entry) in own}
            sys.path[:] = [entry for entry in sys.path if entry not in unwanted]


def _importer() -> Path:
    """Return the file whose code asked for the import that is under way."""
    frame = inspect.currentframe()
    while frame and (
        frame.f_globals is globals()
        or str(frame.f_globals.get("__name__")).partition(".")[0] == "importlib"
    ):
        frame = frame.f_back
    return Path(frame.f_code.co_filename if frame else "")
