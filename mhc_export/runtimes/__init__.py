"""Runs ONNX files on each backend, through numpy arrays and without torch."""

from collections.abc import Callable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from mhc_export.errors import InputError, MhcError, UnavailableError

if TYPE_CHECKING:
    import numpy as np


class RuntimeRefusal(MhcError):
    """ONNX Runtime did not load or run a file. `cause` says why, without the file's name."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


class RefusedFile(RuntimeRefusal, InputError):
    """The file, its library or its inputs are at fault."""


class UnsupportedOp(RuntimeRefusal, UnavailableError):
    """ONNX Runtime has no kernel for one of a file's standard ops, in that node's dtype."""


class Backend(StrEnum):
    """What runs a file."""

    PORTABLE = "portable"  # stock ONNX Runtime on the CPU, running the function bodies
    CPU = "cpu"  # ONNX Runtime with our CPU kernels
    CUDA = "cuda"  # ONNX Runtime's CUDA provider with our CUDA kernels
    TENSORRT = "tensorrt"  # TensorRT with our plugins


class Runner(Protocol):
    """A file that one backend has loaded."""

    def run(self, feeds: Mapping[str, "np.ndarray"]) -> dict[str, "np.ndarray"]:
        """Return all outputs by name, in the model's order. bf16 is `ml_dtypes.bfloat16`."""
        ...

    def prepare(self, feeds: Mapping[str, "np.ndarray"]) -> Callable[[int], None]:
        """Put the feeds on the device, and return a function that runs n times, for timing."""
        ...


def open_runner(
    model: Path,
    backend: Backend,
    library: Path | None = None,
    threads: int | None = None,
    lean: bool = False,
) -> Runner:
    """Load `model`. With no `library`, the kernels that it needs are built or taken from the cache.

    `lean` trades speed for memory: ONNX Runtime then makes no copies of the weights.
    Raises UnavailableError if the backend cannot run here, UnsupportedOp if it cannot run one of
    the model's standard ops, and InputError if the file or the library is at fault.
    """
    if backend is Backend.TENSORRT:
        from mhc_export.runtimes.tensorrt_runner import TensorRtRunner

        return TensorRtRunner(model, library)
    from mhc_export.runtimes.ort_runner import OrtRunner

    return OrtRunner(model, backend, library, threads, lean)
