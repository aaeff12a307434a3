"""Runs an ONNX file in ONNX Runtime: stock, or with our CPU or CUDA kernels."""

import ctypes
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from mhc_export.codegen import build
from mhc_export.codegen.libraries import plan_in
from mhc_export.errors import InputError, UnavailableError
from mhc_export.onnx import storage
from mhc_export.options import Target
from mhc_export.progress import log
from mhc_export.runtimes import Backend, RefusedFile, ort_session
from mhc_export.runtimes.ort_session import reported

Feeds = Mapping[str, np.ndarray]

_BF16, _BF16_CODE = "tensor(bfloat16)", 16  # numpy lacks it, so it travels as 16-bit words
_HUGE_WEIGHT = 512 << 20
_NO_GRAPH = -1  # the id of a run that is neither captured nor replayed


class OrtRunner:
    """An ONNX Runtime session. With `lean` it is slower, and makes no packed copies of weights."""

    def __init__(
        self,
        model: Path,
        backend: Backend,
        library: Path | None = None,
        threads: int | None = None,
        lean: bool = False,
    ) -> None:
        self._model, self._backend = model, backend
        if backend is Backend.PORTABLE and library:
            raise InputError(f"{library}: the portable backend takes no kernel library.")
        if backend is Backend.CUDA:
            ort_session.require_cuda()
        options = ort_session.new_options(threads)
        self._graph_ids = itertools.count(1)
        self._graph_refusal: str | None = None  # why the provider allows no CUDA graph
        if lean or backend is not Backend.PORTABLE:
            with reported(model, "cannot be loaded"):
                self._fit(options, storage.load(model), library, lean)
        self.session = self._start(options)
        self._outputs = [output.name for output in self.session.get_outputs()]

    def run(self, feeds: Feeds) -> dict[str, np.ndarray]:
        """Run the model, and return all outputs by name."""
        self._check_sizes(feeds)
        values = {name: _to_value(array) for name, array in feeds.items()}
        options = _run_options(_NO_GRAPH)
        with reported(self._model, "failed to run"):
            results = self.session.run_with_ort_values(self._outputs, values, options)
        return {name: _to_array(value) for name, value in zip(self._outputs, results, strict=True)}

    def prepare(self, feeds: Feeds) -> Callable[[int], None]:
        """Return a function that runs the model n times, with inputs and outputs on its device.

        On a GPU the runs are replays of a CUDA graph, if the provider allows one.
        """
        self._check_sizes(feeds)
        device = "cuda" if self._backend is Backend.CUDA else "cpu"
        if self._graph_refusal:
            log.warning(
                "%s: times include launches, as it is no CUDA graph: %s",
                self._model,
                self._graph_refusal,
            )
        session, binding, held = self.session, self.session.io_binding(), []
        with reported(self._model, "failed to run"):
            held += [_bind(binding, name, array, device) for name, array in feeds.items()]
            for name in self._outputs:
                binding.bind_output(name, device)
            if device == "cuda":  # a graph holds addresses, so the outputs must exist before it
                session.run_with_iobinding(binding, _run_options(_NO_GRAPH))
        graph = next(self._graph_ids)
        last, earlier = _run_options(graph), _run_options(graph)
        earlier.add_run_config_entry("disable_synchronize_execution_providers", "1")

        def repeat(count: int, _keep_alive: object = held) -> None:
            with reported(self._model, "failed to run"):
                for _ in range(count - 1):
                    session.run_with_iobinding(binding, earlier)
                session.run_with_iobinding(binding, last)

        return repeat

    def _fit(
        self, options: ort.SessionOptions, model: ir.Model, library: Path | None, lean: bool
    ) -> None:
        if lean:
            _make_lean(options, model)
        if self._backend is Backend.CUDA:
            self._volumes = ort_session.indexed_in_32_bits(model)
            self._shapes = {value.name: value.shape or () for value in model.graph.inputs}
            self._check_sizes({})
        if library is None and self._backend is not Backend.PORTABLE:
            plan = plan_in(model, Target(self._backend.value))
            library = build.library(plan) if plan else None
        if library:
            ort_session.add_library(options, library, self._backend, model)

    def _check_sizes(self, feeds: Feeds) -> None:
        if self._backend is not Backend.CUDA:
            return
        sizes = {
            str(axis): size
            for name, array in feeds.items()
            for axis, size in zip(self._shapes.get(name, ()), array.shape, strict=False)
        }
        if found := self._volumes.too_large(sizes):
            raise UnavailableError(
                f"{self._model}: {found}, on which ONNX Runtime's CUDA kernels crash or give wrong "
                f"results. Use {'smaller inputs' if feeds else 'a later version'}, or TensorRT."
            )

    def _start(self, options: ort.SessionOptions) -> ort.InferenceSession:
        if self._backend is Backend.CUDA:
            try:
                with reported(self._model, "cannot be loaded"):
                    return ort_session.start(self._model, options, self._backend, cuda_graph=True)
            except RefusedFile as error:
                self._graph_refusal = error.cause.rpartition("as requested by the user as ")[2]
        with reported(self._model, "cannot be loaded"):
            return ort_session.start(self._model, options, self._backend)


def _make_lean(options: ort.SessionOptions, model: ir.Model) -> None:
    """Set options that save memory. The optimiser stays on, as in a user's default session."""
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = False
    options.enable_mem_reuse = False  # or a freed buffer waits for another of its shape
    options.add_session_config_entry("session.disable_prepacking", "1")
    # The arena keeps small blocks from fragmenting the heap, but holds on to huge ones.
    weights = storage.initializers(model)
    options.enable_cpu_mem_arena = all(tensor.nbytes < _HUGE_WEIGHT for tensor in weights)


def _run_options(graph: int) -> ort.RunOptions:
    options = ort.RunOptions()
    # Set even where there are no graphs: looking up a missing entry costs a C++ exception.
    options.add_run_config_entry("gpu_graph_id", str(graph))
    return options


def _bind(binding: ort.IOBinding, name: str, array: np.ndarray, device: str) -> ort.OrtValue:
    """Put an input on the device. The binding is valid while the result lives."""
    packed, is_bf16 = np.require(array, requirements="C"), array.dtype == ml_dtypes.bfloat16
    value = ort.OrtValue.ortvalue_from_numpy(packed.view(np.uint16) if is_bf16 else packed, device)
    if is_bf16:  # the runtime cannot copy one to a GPU, so the words are bound by their address
        binding.bind_input(name, device, 0, _BF16_CODE, array.shape, value.data_ptr())
    else:
        binding.bind_ortvalue_input(name, value)
    return value


def _to_value(array: np.ndarray) -> ort.OrtValue:
    array = np.require(array, requirements="C")
    if array.dtype != ml_dtypes.bfloat16:
        return ort.OrtValue.ortvalue_from_numpy(array)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BF16_CODE)


def _to_array(value: ort.OrtValue) -> np.ndarray:
    if value.data_type() != _BF16:
        return value.numpy()
    array = np.empty(value.shape(), ml_dtypes.bfloat16)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
