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
class Part:
    name: str
    found: bool
    detail: str  # what was found, or else how to get it


@dataclass(frozen=True)
class Task:
    command: str
    works: bool
    missing: tuple[str, ...]  # names of parts


@dataclass(frozen=True)
class DoctorReport:
    parts: tuple[Part, ...]
    tasks: tuple[Task, ...]


def doctor() -> DoctorReport:
    parts = tuple(_examined(name, probe) for name, probe in _PROBES.items())
    absent = {part.name for part in parts if not part.found}
    lacks = {
        task: tuple(p for p in _PROBES if p in absent & needs) for task, needs in _TASKS.items()
    }
    return DoctorReport(parts, tuple(Task(task, not lack, lack) for task, lack in lacks.items()))


def _examined(name: str, probe: Callable[[], str]) -> Part:
    try:
        return Part(name, True, probe())
    except MhcError as error:
        return Part(name, False, str(error))
    except (ImportError, OSError) as error:
        return Part(name, False, f"{error}. Install it again.")


def _package(name: str, requirement: str) -> Callable[[], str]:
    def probe() -> str:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError as error:
            raise UnavailableError(f"Run `pip install {requirement}`.") from error

    return probe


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


def _onnxruntime() -> str:
    import onnxruntime as ort

    return f"{ort.__version__}, with {', '.join(ort.get_available_providers())}"


def _cuda_provider() -> str:
    """A provider is listed even when its libraries are missing, so one is started."""
    import tempfile

    import onnx_ir as ir

    from mhc_export.onnx.builder import IR_VERSION, OPSET
    from mhc_export.runtimes import Backend, open_runner

    given = ir.val("given", ir.DataType.FLOAT, [1])
    node = ir.node("Neg", [given], outputs=[ir.val("result", ir.DataType.FLOAT, [1])])
    graph = ir.Graph([given], node.outputs, nodes=[node], opset_imports={"": OPSET}, name="probe")
    with tempfile.TemporaryDirectory() as folder:
        ir.save(ir.Model(graph, ir_version=IR_VERSION), Path(folder, "probe.onnx"))
        open_runner(Path(folder, "probe.onnx"), Backend.CUDA)
    return "starts"


def _onnxruntime_headers() -> str:
    if os.environ.get("ONNXRUNTIME_INCLUDE_DIR"):
        return str(ort_headers.include_dir())
    return "fetched from conda-forge into the cache on first use"


def _tensorrt_headers() -> str:
    if folder := tensorrt_headers.find():
        return f"{folder}: {tensorrt_headers.version_in(folder)}"
    return f"{tensorrt_headers.downloadable()}, downloaded from NVIDIA's repository on first use"


_PROBES: Mapping[str, Callable[[], str]] = {
    "PyTorch": _package("torch", "torch"),
    "transformers": _package("transformers", "'mhc-export[transformers]'"),
    "cache": _cache,
    "C++ compiler": _compiler,
    "CMake": _package("cmake", "cmake"),
    "Ninja": _package("ninja", "ninja"),
    "nvcc": _nvcc,
    "GPU": _gpu,
    "ONNX Runtime": _onnxruntime,
    "ONNX Runtime's CUDA provider": _cuda_provider,
    "ONNX Runtime's headers": _onnxruntime_headers,
    "TensorRT": lambda: str(bindings.installed(Edition.STANDARD)),
    "TensorRT's headers": _tensorrt_headers,
    "TensorRT-RTX": lambda: str(bindings.installed(Edition.RTX)),
    "cuda-bindings": _package("cuda-bindings", "'mhc-export[tensorrt]'"),
}

_EXPORT = {"PyTorch", "ONNX Runtime"}
_BUILD = {"cache", "C++ compiler", "CMake", "Ninja"}
_CPU = _BUILD | {"ONNX Runtime's headers"}
_CUDA = _CPU | {"nvcc"}
_PLUGINS = _BUILD | {"nvcc", "TensorRT's headers"}
_ENGINE = _PLUGINS | {"GPU", "TensorRT"}
_TASKS: Mapping[str, set[str]] = {
    "export, inspect, diagnose": _EXPORT,
    "export of transformers models": _EXPORT | {"transformers"},
    "kernels --target cpu": _CPU,
    "kernels --target cuda --arch ARCH": _CUDA,
    "kernels --target tensorrt --arch ARCH": _PLUGINS,
    "verify, bench --backend cpu": _EXPORT | _CPU,
    "verify, bench --backend cuda": _EXPORT | _CUDA | {"GPU", "ONNX Runtime's CUDA provider"},
    "verify, bench --backend tensorrt": _EXPORT | _ENGINE | {"cuda-bindings"},
    "engine": _ENGINE,
    "engine --portable --arch ARCH": {"TensorRT-RTX"},
}
