"""Small differentiable modules for building and training multi-stream models."""

from mhc_export.nn.modules import HyperConnection, HyperHead, expand_streams

__all__ = ["HyperConnection", "HyperHead", "expand_streams"]
