"""Small differentiable modules for building and training multi-stream models."""

from mhc_export.nn.grow import grow_mhc, grow_static
from mhc_export.nn.identity import init_near_identity, stream_optimizer
from mhc_export.nn.modules import HyperConnection, HyperHead, expand_streams
from mhc_export.nn.monitor import Monitor
from mhc_export.nn.orthogonality import orthogonality_loss, record_streams
from mhc_export.nn.static import GatedFusion, StaticMix, static_layers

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
