"""From whatever a user has to a model that runs (`load`) and its graph (`trace`).

Names are imported on first use, so that the command line can declare options without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mhc_export.load.options import LoadOptions, Range

if TYPE_CHECKING:
    from mhc_export.load.entry import Model, load, trace
    from mhc_export.load.loaded import Loaded
    from mhc_export.load.tracing import Traced

_HOMES = {
    "Model": "entry",
    "load": "entry",
    "trace": "entry",
    "Loaded": "loaded",
    "Traced": "tracing",
}

__all__ = ["LoadOptions", "Loaded", "Model", "Range", "Traced", "load", "trace"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
