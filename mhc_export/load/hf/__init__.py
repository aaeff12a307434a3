"""Everything specific to transformers, which is imported only when `load` or `prepare` is used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mhc_export.load.hf.entry import load, prepare

__all__ = ["load", "prepare"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.entry"), name)
