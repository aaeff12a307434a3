"""Replaces another library's function for a while, and fails loudly if that has changed."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from mhc_export.errors import UnavailableError


def replaced(owner: Any, name: str, substitute: Callable[..., Any]) -> AbstractContextManager[Any]:
    """A context in which `owner.name` is `substitute`, which must declare the same parameters.

    Raises UnavailableError if the original is gone or its parameters differ, since a substitute
    that ignored a new argument would compute something else without a word.
    """
    original = getattr(owner, name, None)
    if original is None:
        raise _changed(owner, name, "is missing")
    theirs, ours = _parameters(original), _parameters(substitute)
    if theirs != ours:
        raise _changed(owner, name, f"takes ({', '.join(theirs)}), not ({', '.join(ours)})")
    return mock.patch.object(owner, name, substitute)


def _parameters(function: Callable[..., Any]) -> list[str]:
    stars: dict[Any, str] = {
        inspect.Parameter.VAR_POSITIONAL: "*",
        inspect.Parameter.VAR_KEYWORD: "**",
    }
    return [stars.get(p.kind, p.name) for p in inspect.signature(function).parameters.values()]


def _changed(owner: Any, name: str, how: str) -> UnavailableError:
    home = owner.__name__ if inspect.ismodule(owner) else owner.__module__
    library = home.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "")
    return UnavailableError(
        f"In {library} {version}, {getattr(owner, '__name__', type(owner).__name__)}.{name} {how}, "
        f"and exporting relies on it. Install a version of {library} that the README names."
    )
