"""Replaces another library's function for a while, and fails loudly if that has changed."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from mhc_export.errors import UnavailableError

_PLAIN = (int, float, str, type(None))  # defaults that can be compared


def replaced(owner: Any, name: str, substitute: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Return a context in which `owner.name` is `substitute`, which has the same parameters.

    Raises UnavailableError if the original is gone, or its parameters or their defaults differ,
    since a substitute that ignored a new argument would compute something else without a word.
    """
    _check(owner, name, getattr(owner, name, None), substitute)
    return mock.patch.object(owner, name, substitute)


def replaced_entry(
    owner: Any, table: str, key: str, substitute: Callable[..., Any]
) -> AbstractContextManager[Any]:
    """Do as `replaced` does, for the function under `key` in the dict `owner.table`."""
    entries = getattr(owner, table, {})
    _check(owner, f"{table}[{key!r}]", entries.get(key), substitute)
    return mock.patch.dict(entries, {key: substitute})


def _check(owner: Any, name: str, original: Any, substitute: Callable[..., Any]) -> None:
    if original is None:
        raise _changed(owner, name, "is missing")
    theirs, ours = _parameters(original), _parameters(substitute)
    if list(theirs) != list(ours):
        raise _changed(owner, name, f"takes ({', '.join(theirs)}), not ({', '.join(ours)})")
    for parameter, default in ours.items():
        usual = theirs[parameter]
        if isinstance(default, _PLAIN) and isinstance(usual, _PLAIN) and default != usual:
            raise _changed(owner, name, f"has {parameter}={usual!r}, not {default!r}")


def _parameters(function: Callable[..., Any]) -> dict[str, Any]:
    """Return each parameter's default, by the parameter's name."""
    stars: dict[Any, str] = {
        inspect.Parameter.VAR_POSITIONAL: "*",
        inspect.Parameter.VAR_KEYWORD: "**",
    }
    # transformers wraps some functions in modules, whose own call takes anything.
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    return {stars.get(p.kind, p.name): p.default for p in parameters}


def _changed(owner: Any, name: str, how: str) -> UnavailableError:
    home = owner.__name__ if inspect.ismodule(owner) else owner.__module__
    library = home.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "")
    return UnavailableError(
        f"In {library} {version}, {getattr(owner, '__name__', type(owner).__name__)}.{name} {how}, "
        f"and exporting relies on it. Install a version of {library} that the README names."
    )
