"""`doctor`: what is installed, what works here, and how to get the rest. It uses no network."""

import os
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from mhc_export.errors import MhcError, UnavailableError
from mhc_export.files import cache_dir
from mhc_export.tensorrt import bindings
from mhc_export.tensorrt.bindings import Edition
from mhc_export.toolchain import cxx, gpu, ort_headers, tensorrt_headers
from mhc_export.toolchain.nvcc import find_nvcc


@dataclass(frozen=True)
class Requirement:
    """One thing that some command needs."""

    name: str
    found: bool
    detail: str  # what was found, or else how to get it
    on_demand: bool = False  # it is not here, and the first command that needs it downloads it


@dataclass(frozen=True)
class CommandState:
    """A command, and whether this machine has all that it needs."""

    command: str
    works: bool
    missing: tuple[str, ...]  # names of parts, those that would be downloaded included


@dataclass(frozen=True)
class DoctorReport:
    """What this machine has, and which commands work on it."""

    parts: tuple[Requirement, ...]
    tasks: tuple[CommandState, ...]


class _NotDownloaded(UnavailableError):
    """A requirement would be downloaded, which may or may not work from this machine."""


def doctor() -> DoctorReport:
    """Examine the compilers, GPU, runtimes and headers of this machine.

    It takes no arguments and uses no network. What is missing is reported, and never raised.
    """
    parts = tuple(_examined(name, find) for name, find in _FINDERS.items())
    absent = {part.name for part in parts if not part.found}
    lacks = {
        task: tuple(p for p in _FINDERS if p in absent & needs) for task, needs in _TASKS.items()
    }
    return DoctorReport(
        parts, tuple(CommandState(task, not lack, lack) for task, lack in lacks.items())
    )


def _examined(name: str, find: Callable[[], str]) -> Requirement:
    try:
        return Requirement(name, True, find())
    except MhcError as error:
        return Requirement(name, False, str(error), isinstance(error, _NotDownloaded))
    except (ImportError, OSError) as error:
        return Requirement(name, False, f"{error}. Install it again.")


def _package(name: str, requirement: str) -> Callable[[], str]:
    def find() -> str:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError as error:
            raise UnavailableError(f"Run `pip install {requirement}`.") from error

    return find


def _cache() -> str:
    folder = cache_dir().absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UnavailableError(f"{folder} cannot be written. Set MHC_EXPORT_CACHE to a folder.")
    return str(folder)


def _compiler() -> str:
    command = cxx.compiler()
    result = subprocess.run([*command, "--version"], capture_output=True, errors="replace")
    version = result.stdout.partition("\n")[0]
    return f"{command[0]}: {version}"


def _nvcc() -> str:
    nvcc = find_nvcc()
    return f"{nvcc.path}: {'.'.join(map(str, nvcc.version))}"


def _gpu() -> str:
    archs = gpu.gpu_archs()
    names = ", ".join(f"sm_{arch}" for arch in archs)
    if not archs or max(archs) < gpu.OLDEST_ARCH:
        raise UnavailableError(
            f"{f'Only {names}' if archs else 'No NVIDIA GPU or driver'} was found, and the kernels "
            f"need sm_{gpu.OLDEST_ARCH} or later. Check `nvidia-smi`, or build with --arch."
        )
    return names


def _driver() -> str:
    if not (version := gpu.driver_version()):
        raise UnavailableError("No NVIDIA driver answers. Check `nvidia-smi`.")
    try:
        nvcc = find_nvcc()
    except UnavailableError:
        return f"for CUDA {version[0]}.{version[1]}"
    gpu.check_driver_for_nvcc(nvcc.version[0])
    return f"for CUDA {version[0]}.{version[1]}, which runs what this nvcc builds"


def _onnxruntime() -> str:
    import onnxruntime as ort

    return f"{ort.__version__}, with {', '.join(ort.get_available_providers())}"


def _cuda_provider() -> str:
    """Start the CUDA provider, since the runtime lists it even when its libraries are missing."""
    import onnx_ir as ir

    from mhc_export.onnx.builder import IR_VERSION, OPSET
    from mhc_export.runtimes import Backend, providers

    given = ir.val("given", ir.DataType.FLOAT, [1])
    node = ir.node("Neg", [given], outputs=[ir.val("result", ir.DataType.FLOAT, [1])])
    graph = ir.Graph([given], node.outputs, nodes=[node], opset_imports={"": OPSET}, name="trial")
    providers.check_loading(ir.Model(graph, ir_version=IR_VERSION), Path("A trial"), Backend.CUDA)
    return "starts"


def _onnxruntime_headers() -> str:
    if folder := ort_headers.find():
        return str(folder)
    raise _NotDownloaded(
        "The first build downloads them from conda-forge. With no network, set "
        "ONNXRUNTIME_INCLUDE_DIR."
    )


def _tensorrt_headers() -> str:
    if folder := tensorrt_headers.find():
        return f"{folder}: {tensorrt_headers.version_in(folder)}"
    raise _NotDownloaded(
        f"The first build downloads those of {tensorrt_headers.downloadable()} from NVIDIA's "
        "repository. With no network, set TENSORRT_INCLUDE_DIR."
    )


_FINDERS: Mapping[str, Callable[[], str]] = {
    "PyTorch": _package("torch", "torch"),
    "transformers": _package("transformers", "'mhc-export[transformers]'"),
    "cache": _cache,
    "C++ compiler": _compiler,
    "CMake": _package("cmake", "cmake"),
    "Ninja": _package("ninja", "ninja"),
    "nvcc": _nvcc,
    "GPU": _gpu,
    "driver": _driver,
    "ONNX Runtime": _onnxruntime,
    "ONNX Runtime's CUDA provider": _cuda_provider,
    "ONNX Runtime's headers": _onnxruntime_headers,
    "TensorRT": lambda: str(bindings.installed(Edition.STANDARD)),
    "TensorRT's headers": _tensorrt_headers,
    "TensorRT-RTX": lambda: str(bindings.installed(Edition.RTX)),
    "cuda-bindings": _package("cuda-bindings", "'mhc-export[tensorrt]'"),
}

_EXPORT = {"PyTorch", "ONNX Runtime"}
_GPU = {"GPU", "driver"}
_BUILD = {"cache", "C++ compiler", "CMake", "Ninja"}
_CPU = _BUILD | {"ONNX Runtime's headers"}
_CUDA = _CPU | {"nvcc"}
_PLUGINS = _BUILD | {"nvcc", "TensorRT's headers"}
_ENGINE = _PLUGINS | _GPU | {"TensorRT"}
_TASKS: Mapping[str, set[str]] = {
    "export, inspect, diagnose": _EXPORT,
    "export of transformers models": _EXPORT | {"transformers"},
    "kernels --target cpu": _CPU,
    "kernels --target cuda --arch ARCH": _CUDA,
    "kernels --target tensorrt --arch ARCH": _PLUGINS,
    "verify, bench --backend cpu": _EXPORT | _CPU,
    "verify, bench --backend cuda": _EXPORT | _CUDA | _GPU | {"ONNX Runtime's CUDA provider"},
    "verify, bench --backend tensorrt": _EXPORT | _ENGINE | {"cuda-bindings"},
    "engine": _ENGINE,
    "engine --portable --arch ARCH": {"TensorRT-RTX"},
}
