"""Export mHC models to ONNX, with fused kernels for ONNX Runtime and TensorRT.

Each command of `mhc-export` is the function of the same name here. They are imported on first
use, so that generating and running kernels never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mhc_export.errors import (
    InputError,
    MhcError,
    MismatchError,
    UnavailableError,
    needing_transformers,
)

if TYPE_CHECKING:
    from mhc_export.benchmark.bench import bench
    from mhc_export.commands.doctor import doctor
    from mhc_export.commands.engine import engine
    from mhc_export.commands.export import export
    from mhc_export.commands.generate import generate
    from mhc_export.commands.inspect import inspect
    from mhc_export.commands.kernels import kernels
    from mhc_export.commands.package import package
    from mhc_export.commands.quantize import quantize
    from mhc_export.commands.verify import verify
    from mhc_export.diagnosis.diagnose import diagnose
    from mhc_export.generation.decoder import OnnxDecoder as OnnxDecoder
    from mhc_export.options import LoadOptions
    from mhc_export.runtimes.torch_kernels import use_kernels

_HOMES = {
    "export": "commands.export",
    "generate": "commands.generate",
    "inspect": "commands.inspect",
    "kernels": "commands.kernels",
    "engine": "commands.engine",
    "verify": "commands.verify",
    "bench": "benchmark.bench",
    "diagnose": "diagnosis.diagnose",
    "doctor": "commands.doctor",
    "package": "commands.package",
    "quantize": "commands.quantize",
    "LoadOptions": "options",
    "OnnxDecoder": "generation.decoder",
    "use_kernels": "runtimes.torch_kernels",
}

# OnnxDecoder is left out, so that `import *` works without transformers.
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
    "generate",
    "inspect",
    "kernels",
    "package",
    "quantize",
    "use_kernels",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needing_transformers(name):
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
