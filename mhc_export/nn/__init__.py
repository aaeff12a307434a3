"""Small differentiable modules for building and training multi-stream models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mhc_export.nn.grow import grow_mhc, grow_static
from mhc_export.nn.identity import init_near_identity, stream_optimizer
from mhc_export.nn.modules import HyperConnection, HyperHead, expand_streams
from mhc_export.nn.orthogonality import orthogonality_loss, record_streams
from mhc_export.nn.static import GatedFusion, StaticMix, static_layers

if TYPE_CHECKING:
    from mhc_export.diagnosis.monitor import Monitor
    from mhc_export.hf.load_grown import load_grown

# These build on this package, so they live above it and are imported on use.
_HOMES = {"Monitor": "diagnosis.monitor", "load_grown": "hf.load_grown"}

__all__ = [
    "GatedFusion",
    "HyperConnection",
    "HyperHead",
    "Monitor",
    "StaticMix",
    "expand_streams",
    "grow_mhc",
    "grow_static",
    "init_near_identity",
    "load_grown",
    "orthogonality_loss",
    "record_streams",
    "static_layers",
    "stream_optimizer",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"mhc_export.{_HOMES[name]}"), name)
