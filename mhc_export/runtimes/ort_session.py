"""Starts ONNX Runtime sessions, and turns the runtime's failures into ours."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from mhc_export.codegen.libraries import ask_library, loader_name, require_ops
from mhc_export.errors import InputError, UnavailableError
from mhc_export.onnx import guards, nodes
from mhc_export.onnx.volumes import Volumes, on_cuda
from mhc_export.runtimes import Backend, RefusedFile, UnsupportedOp
from mhc_export.spec import DOMAIN
from mhc_export.toolchain import gpu

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4  # failures reach us as exceptions
_FAILURES: tuple[type[Exception], ...] = (
    RuntimeError,
    ValueError,
    *(
        value
        for value in vars(ort_errors).values()
        if isinstance(value, type) and issubclass(value, Exception)
    ),
)
# The runtime words a missing kernel in two ways, by the pass that first meets the node.
_NO_KERNEL = re.compile(
    r"(?:Could not find an implementation|Provider type) for (\w+)\S* node with name '(.*?)'"
)
_NO_BODY = re.compile(rf"{DOMAIN}:(\w+)\(-?[0-9]+\) is not a registered function")
_GUARD = re.compile(rf"Name:'{re.escape(guards.MARK)} (.*?)' Status Message")
_WIDE_GATHER = (1, 26)  # from here on, Gather reads a table of any size


def new_options(threads: int | None = None) -> ort.SessionOptions:
    """Return the options of a session that prints nothing."""
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or 0
    return options


def add_library(
    options: ort.SessionOptions, library: Path, backend: Backend, model: ir.Model
) -> None:
    """Register our kernels. A library that would leave some mHC node to another path is refused."""
    remedy = f"Build one with `mhc-export kernels --target {backend}`."
    has_cuda = ask_library(library, "MhcHasCuda", "ONNX Runtime", remedy)
    if backend is Backend.CUDA and not has_cuda:
        raise InputError(f"{library}: holds no CUDA kernels. {remedy}")
    require_ops(library, [nodes.spec_of(node) for node in nodes.mhc_nodes(model)])
    options.register_custom_ops_library(loader_name(library))


def start(
    model: Path | bytes, options: ort.SessionOptions, backend: Backend, cuda_graph: bool = False
) -> ort.InferenceSession:
    """Start a session on the backend's provider. Call this under `reported`."""
    settings = {"use_tf32": "0", "enable_cuda_graph": str(int(cuda_graph))}
    providers = [(_CUDA, settings), _CPU] if backend is Backend.CUDA else [_CPU]
    source = str(model.absolute()) if isinstance(model, Path) else model
    session = ort.InferenceSession(source, options, providers, enable_fallback=False)
    # A provider that fails to start is left out with no more than a warning.
    if backend is Backend.CUDA and _CUDA not in session.get_providers():
        raise UnavailableError(
            "ONNX Runtime could not start its CUDA provider. Install the CUDA and cuDNN libraries "
            "that onnxruntime-gpu needs, or use --backend cpu."
        )
    return session


def require_cuda() -> None:
    """Raise UnavailableError unless there is a CUDA provider, and a GPU and driver for it."""
    if _CUDA not in ort.get_available_providers():
        raise UnavailableError("This ONNX Runtime has no CUDA provider. Install onnxruntime-gpu.")
    if not gpu.gpu_archs():
        raise UnavailableError("No NVIDIA GPU with a working driver was found. Use --backend cpu.")
    if built_with := getattr(ort, "cuda_version", ""):
        older = "install an onnxruntime-gpu for an older CUDA"
        gpu.check_driver(int(built_with.partition(".")[0]), "ONNX Runtime", older)
    with redirect_stdout(sys.stderr):
        ort.preload_dlls()  # finds CUDA libraries that pip installed


def indexed_in_32_bits(model: ir.Model) -> Volumes:
    """Find the tensors on which the CUDA provider would crash, or be wrong, past 2³¹ elements."""
    return on_cuda(model, tuple(map(int, ort.__version__.split(".")[:2])) >= _WIDE_GATHER)


@contextmanager
def reported(model: Path, what: str) -> Iterator[None]:
    """Raise the runtime's failures as a RuntimeRefusal that says `what`, as in "failed to run"."""
    try:
        yield
    except _FAILURES as error:
        cause = str(error).rpartition("Status Message: ")[2].strip()
        cause = cause[max(cause.find("This kernel library"), 0) :]
        lacks_kernel = isinstance(error, ort_errors.NotImplemented)
        if found := _NO_KERNEL.search(cause):
            lacks_kernel = True
            cause = f"it has no kernel for {found[1]} in the dtype of the node {found[2]!r}."
        elif found := _NO_BODY.search(cause):
            cause = f"the file has lost the body of {found[1]}, so it runs only with its kernels."
        elif found := _GUARD.search(str(error)):
            cause = f"this file needs {found[1]}."
        kind = UnsupportedOp if lacks_kernel else RefusedFile
        raise kind(f"{model}: {what} in ONNX Runtime: {cause}", cause) from error
