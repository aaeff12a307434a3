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
    "orthogonality_loss",
    "record_streams",
    "static_layers",
    "stream_optimizer",
]


def __getattr__(name: str) -> Any:
    """`Monitor` belongs to diagnosis, which builds on this package, so it is imported on use."""
    if name != "Monitor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("mhc_export.diagnosis.monitor").Monitor
