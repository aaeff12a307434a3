"""Export mHC models to ONNX, with fused kernels for ONNX Runtime and TensorRT.

Each command of `mhc-export` is the function of the same name here. They are imported on first
use, so that generating and running kernels never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mhc_export.errors import InputError, MhcError, MismatchError, UnavailableError

if TYPE_CHECKING:
    from mhc_export.benchmark.run import bench
    from mhc_export.capture.report import inspect
    from mhc_export.codegen.kernels import kernels
    from mhc_export.diagnosis.run import diagnose
    from mhc_export.environment import doctor
    from mhc_export.load.options import LoadOptions
    from mhc_export.onnx.export import export
    from mhc_export.parity.verify import verify
    from mhc_export.serving import package
    from mhc_export.tensorrt.engine import engine
    from mhc_export.torch_kernels import use_kernels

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
    "LoadOptions": "load.options",
    "use_kernels": "torch_kernels",
}

__all__ = [
    "InputError",
    "LoadOptions",
    "MhcError",
    "MismatchError",
    "UnavailableError",
    "bench",
    "diagnose",
    "doctor",
    "engine",
    "export",
    "inspect",
    "kernels",
    "package",
    "use_kernels",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
