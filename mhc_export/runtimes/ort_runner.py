"""Runs an ONNX file in ONNX Runtime: stock, or with our CPU or CUDA kernels."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from mhc_export.codegen.libraries import ask_library
from mhc_export.errors import InputError, UnavailableError
from mhc_export.runtimes import Backend

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_BF16, _BF16_CODE = "tensor(bfloat16)", 16  # numpy lacks it, so it travels as 16-bit words
_FATAL_ONLY = 4  # failures reach us as exceptions
_HUGE_WEIGHT = 512 << 20
_FAILURES: tuple[type[Exception], ...] = (
    RuntimeError,
    ValueError,
    *(
        value
        for value in vars(ort_errors).values()
        if isinstance(value, type) and issubclass(value, Exception)
    ),
)


class OrtRunner:
    """A session. `lean` trades speed for memory: weights are neither copied nor folded."""

    def __init__(
        self,
        model: Path,
        backend: Backend,
        library: Path | None = None,
        threads: int | None = None,
        lean: bool = False,
    ) -> None:
        self._model, self._device = model, "cuda" if backend is Backend.CUDA else "cpu"
        if backend is Backend.PORTABLE and library:
            raise InputError(f"{library}: the portable backend takes no kernel library.")
        if backend is Backend.CUDA:
            _require_cuda()
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads or 0
        if lean:
            _make_lean(options, model)
        if backend is not Backend.PORTABLE:
            library = library or _built_library(model, backend)
        with self._reported("cannot be loaded"):
            if library:
                _check_library(library, backend)
                options.register_custom_ops_library(str(library.absolute()))
            self.session = _session(str(model.absolute()), options, backend)
        self._outputs = [output.name for output in self.session.get_outputs()]

    def run(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with self._reported("failed to run"):
            values = self.session.run_with_ort_values(self._outputs, _to_values(feeds, "cpu"))
        return {name: _to_array(value) for name, value in zip(self._outputs, values, strict=True)}

    def prepare(self, feeds: Mapping[str, np.ndarray]) -> Callable[[int], None]:
        """A function that runs the model so many times, with inputs and outputs on its device."""
        binding, values = self.session.io_binding(), _to_values(feeds, self._device)
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for name in self._outputs:
            binding.bind_output(name, self._device)
        options = ort.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        # The default. If it is unset, every call looks it up at the price of a C++ exception.
        options.add_run_config_entry("gpu_graph_id", "0")

        def repeat(count: int, _keep_alive: object = values) -> None:
            with self._reported("failed to run"):
                for _ in range(count - 1):
                    self.session.run_with_iobinding(binding, options)
                self.session.run_with_iobinding(binding)

        return repeat

    @contextmanager
    def _reported(self, what: str) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            cause = str(error).rpartition("Status Message: ")[2].strip()
            cause = cause[max(cause.find("This kernel library"), 0) :]
            lacks_kernel = isinstance(error, ort_errors.NotImplemented)
            kind = UnavailableError if lacks_kernel else InputError
            raise kind(f"{self._model}: {what} in ONNX Runtime: {cause}") from error


def _make_lean(options: ort.SessionOptions, model: Path) -> None:
    from mhc_export.onnx import storage

    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    # The arena keeps small blocks from fragmenting the heap, but holds on to huge ones.
    weights = storage.initializers(storage.load(model))
    options.enable_cpu_mem_arena = all(tensor.nbytes < _HUGE_WEIGHT for tensor in weights)


def _session(
    model: str | bytes, options: ort.SessionOptions, backend: Backend
) -> ort.InferenceSession:
    providers = [(_CUDA, {"use_tf32": "0"}), _CPU] if backend is Backend.CUDA else [_CPU]
    session = ort.InferenceSession(model, options, providers, enable_fallback=False)
    # A provider that fails to start is left out with no more than a warning.
    if backend is Backend.CUDA and _CUDA not in session.get_providers():
        raise UnavailableError(
            "ONNX Runtime could not start its CUDA provider. Install the CUDA and cuDNN libraries "
            "that onnxruntime-gpu needs, or use --backend cpu."
        )
    return session


def _require_cuda() -> None:
    if _CUDA not in ort.get_available_providers():
        raise UnavailableError("This ONNX Runtime has no CUDA provider. Install onnxruntime-gpu.")
    try:
        started = ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        started = False
    if not started:
        raise UnavailableError("No NVIDIA GPU with a working driver was found. Use --backend cpu.")
    with redirect_stdout(sys.stderr):
        ort.preload_dlls()  # finds CUDA libraries that pip installed


def _built_library(model: Path, backend: Backend) -> Path | None:
    from mhc_export.codegen import build, libraries, plan

    sizes = plan.distinct(spec.size for spec in libraries.specs_in(model))
    return build.library(plan.Plan(plan.Target(backend.value), sizes)) if sizes else None


def _check_library(library: Path, backend: Backend) -> None:
    """With another library, a session would quietly run the mHC ops some other way."""
    remedy = f"Build one with `mhc-export kernels --target {backend}`."
    has_cuda = ask_library(library, "MhcHasCuda", "ONNX Runtime", remedy)
    if backend is Backend.CUDA and not has_cuda:
        raise InputError(f"{library}: holds no CUDA kernels. {remedy}")


def _to_values(feeds: Mapping[str, np.ndarray], device: str) -> dict[str, ort.OrtValue]:
    return {name: _to_value(np.require(a, requirements="C"), device) for name, a in feeds.items()}


def _to_value(array: np.ndarray, device: str) -> ort.OrtValue:
    if array.dtype != ml_dtypes.bfloat16:
        return ort.OrtValue.ortvalue_from_numpy(array, device)
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BF16_CODE)
    if device == "cpu":
        return value
    on_device = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, _BF16_CODE, device)
    ort.copy_tensors([value], [on_device])
    return on_device


def _to_array(value: ort.OrtValue) -> np.ndarray:
    if value.data_type() != _BF16:
        return value.numpy()
    array = np.empty(value.shape(), ml_dtypes.bfloat16)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
