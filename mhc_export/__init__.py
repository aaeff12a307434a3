"""Export mHC models to ONNX, with fused kernels for ONNX Runtime and TensorRT.

Each command of `mhc-export` is the function of the same name here. They are imported on first
use, so that generating and running kernels never imports torch.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "export": "onnx.export",
    "inspect": "capture.report",
    "kernels": "codegen.kernels",
    "engine": "tensorrt.engine",
    "verify": "parity.verify",
    "bench": "benchmark.run",
    "diagnose": "diagnosis.run",
    "doctor": "environment",
    "package": "serving",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
