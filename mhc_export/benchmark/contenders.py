"""The ways to run a workload. Each is opened once, then prepared for each number of tokens."""

import copy
import ctypes
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FunctionType

import torch
from torch import Tensor

from mhc_export import ops
from mhc_export.benchmark import Peer, vllm_peer
from mhc_export.benchmark.timing import Repeat
from mhc_export.benchmark.whole_file import open_portable
from mhc_export.benchmark.workload import Workload
from mhc_export.compiling import reports
from mhc_export.errors import UnavailableError
from mhc_export.failures import first_line, quiet
from mhc_export.files import PLUGINS
from mhc_export.onnx import storage
from mhc_export.onnx.builder import OPSET
from mhc_export.runtimes import Backend, Runner, open_runner, torch_kernels
from mhc_export.spec import Spec
from mhc_export.tensors import to_numpy
from mhc_export.toolchain.cxx import shared_object
from mhc_export.torch_internals.module_tables import compile_error

# Takes a workload's inputs, and returns the function that is timed.
Prepare = Callable[[Mapping[str, Tensor]], Repeat]


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give torch this many threads for a block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class Contenders:
    """Opens our kernels and their peers for one workload. Files go into `scratch`."""

    workload: Workload
    backend: Backend
    threads: int
    scratch: Path

    def ours(self, library: Path | None) -> Prepare:
        """Open our kernels in the backend's runtime."""
        return _prepared(open_runner(self._saved(), self.backend, library, self.threads))

    def peer(self, peer: Peer) -> Prepare:
        """Open one peer. Raises UnavailableError if it cannot run here."""
        match peer:
            case Peer.STOCK:
                return self._stock()
            case Peer.PORTABLE:
                return _prepared(open_portable(self._saved(), self.backend, self.threads))
            case Peer.EAGER:
                return partial(self._looped, self._module())
            case Peer.COMPILE:
                return partial(self._compiled, "inductor", self._module())
            case Peer.MHC_BACKEND:
                return partial(self._compiled, "mhc", self._module())
            case Peer.VLLM:
                if self.backend is not Backend.CPU:
                    raise UnavailableError("only its CPU kernels are timed")
                function = self.workload.chained(vllm_peer.bind)
                return lambda inputs: self._looped(function, vllm_peer.adapt(inputs))
            case Peer.TORCH_OPS:
                return partial(self._torch_ops, self._module().chained(_bind_torch_op))
            case Peer.COPY:
                return partial(self._copy, self._device())
            case Peer.FMA:
                return self._fma()

    def _saved(self) -> Path:
        storage.save(self.workload.onnx(), self.scratch / "ours.onnx")
        return self.scratch / "ours.onnx"

    def _stock(self) -> Prepare:
        example, path = self.workload.inputs(5), self.scratch / "stock.onnx"
        with quiet():
            torch.onnx.export(
                self.workload.eval(),
                tuple(example.values()),
                path,
                input_names=list(example),
                dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in example),),
                opset_version=OPSET,
                verbose=False,
            )
        backend = Backend.PORTABLE if self.backend is Backend.CPU else Backend.CUDA
        return _prepared(open_runner(path, backend, threads=self.threads))

    def _device(self) -> str:
        if self.backend is Backend.CPU:
            return "cpu"
        if not torch.cuda.is_available():
            raise UnavailableError("this PyTorch cannot use the GPU")
        return "cuda"

    def _module(self) -> Workload:
        return copy.deepcopy(self.workload).to(self._device())

    def _looped(self, function: Callable[..., object], inputs: Mapping[str, Tensor]) -> Repeat:
        device = self._device()
        tensors = [tensor.to(device) for tensor in inputs.values()]

        @torch.no_grad()
        def repeat(count: int) -> None:
            for _ in range(count):
                function(*tensors)
            if device == "cuda":
                torch.cuda.synchronize()

        return repeat

    def _compiled(self, backend: str, module: Workload, inputs: Mapping[str, Tensor]) -> Repeat:
        """Compile one graph for these very shapes, which is the compiler's best case."""
        self._looped(module, self.workload.inputs(1))(1)  # Dynamo cannot fill a cached_property
        # Dynamo keeps graphs by code object. A new one leaves those of other contenders alone.
        function = FunctionType(_call.__code__.replace(), globals())
        compiled = torch.compile(function, backend=backend, dynamic=False, fullgraph=True)
        repeat = self._looped(partial(compiled, module), inputs)
        try:
            with quiet():
                repeat(1)
        except compile_error() as error:
            raise UnavailableError(f"torch.compile failed: {first_line(error)}") from error
        if backend == "mhc" and not reports[-1].sites:
            raise UnavailableError("the backend captured nothing, as with a POST by itself")
        return repeat

    def _torch_ops(self, function: Callable[..., object], inputs: Mapping[str, Tensor]) -> Repeat:
        return torch_kernels.kernels_in_use()(self._looped(function, inputs))

    def _copy(self, device: str, inputs: Mapping[str, Tensor]) -> Repeat:
        """Copy once for each op, between two buffers: the ops of a chain reuse theirs too."""
        count = len(self.workload.specs)
        floats = self.workload.bytes_moved(_tokens(inputs)) // (2 * 4 * count)
        buffers = [torch.ones(floats, device=device) for _ in range(2)]

        def copies() -> None:
            for index in range(count):
                buffers[1 - index % 2].copy_(buffers[index % 2])

        return self._looped(copies, {})

    def _fma(self) -> Prepare:
        if self.backend is not Backend.CPU:
            raise UnavailableError("it is measured on the CPU only")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        processor = torch.backends.cpu.get_cpu_capability()  # machines may share the cache
        library = shared_object(PLUGINS / "benchmark/fma.cc", flags, "the peer fma", processor)
        function = ctypes.CDLL(str(library)).multiply_add
        function.argtypes, function.restype = [ctypes.c_int64, ctypes.c_int, ctypes.c_float], None

        def prepare(inputs: Mapping[str, Tensor]) -> Repeat:
            each = self.workload.multiply_adds(_tokens(inputs))
            return lambda count: function(count * each, self.threads, 0.5)

        return prepare


def _call(module: Workload, *tensors: Tensor) -> tuple[Tensor, ...]:
    return module(*tensors)


def _bind_torch_op(spec: Spec, parameters: list[Tensor]) -> Callable[..., object]:
    target, keywords = ops.overload(spec.op), ops.keywords(spec.op, spec.recipe)
    return lambda *tensors: target(*tensors, *parameters, **keywords)


def _tokens(inputs: Mapping[str, Tensor]) -> int:
    return len(next(iter(inputs.values())))


def _prepared(runner: Runner) -> Prepare:
    return lambda inputs: runner.prepare({name: to_numpy(t) for name, t in inputs.items()})
