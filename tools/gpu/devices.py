"""What the tasks run on: a GPU, or the emulator in its place."""

import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from mhc_export import ops
from mhc_export.errors import UnavailableError
from mhc_export.runtimes.native import AUTO_SCHEDULE, NativeLibrary
from mhc_export.spec import DType, Size, Slot, Spec
from mhc_export.toolchain.gpu import OLDEST_ARCH
from mhc_export.toolchain.nvcc import find_nvcc
from testkit.cuda import project
from testkit.cuda.emulator import build as emulator
from testkit.problems import OTHER_SIZES, RELEASED

AUTO = "auto"
Tensors = Mapping[Slot, Tensor]
Work = Callable[[], object]


class Gpu:
    name = "cuda"
    sizes = (*RELEASED, Size(4, 4096, DType.FP16), Size(4, 4096, DType.FP32), *OTHER_SIZES)
    checked_tokens: tuple[int, ...] = (0, 1, 35, 1061)
    timed_sizes: tuple[Size, ...] = (RELEASED[0], RELEASED[1], RELEASED[3])
    # Close together where the schedules take over from each other.
    timed_tokens: tuple[int, ...] = (1, 4, 32, 64, 112, 113, 256, 768, 896, 897, 2048, 16384)
    compiled_tokens: tuple[int, ...] = (1, 4, 32, 256, 768, 2048, 16384)
    compiler = "inductor"

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def describe(self) -> dict[str, str]:
        if not torch.cuda.is_available():
            raise UnavailableError(
                f"PyTorch {torch.__version__} sees no GPU. Set PYTHON to an interpreter with a "
                "CUDA build of it, or pass --emulate."
            )
        if self.arch < OLDEST_ARCH:
            raise UnavailableError(f"The GPU is sm_{self.arch}, older than sm_{OLDEST_ARCH}.")
        nvcc = ".".join(map(str, find_nvcc().version))
        return {"device": torch.cuda.get_device_name(), "arch": f"sm_{self.arch}", "nvcc": nvcc}

    def build(self) -> None:
        """With nvcc alone, so that neither CMake nor ONNX Runtime's headers are needed."""
        project.write(project.sources(self.sizes), self.folder)
        nvcc = find_nvcc().path
        flags = ["-O2", f"-arch=sm_{self.arch}", "-lineinfo", "-shared", "-Xcompiler=-fPIC"]
        flags += [f"-L{nvcc.resolve().parents[1] / 'lib'}", "-o", "libmhc_c.so"]
        command = [str(nvcc), *project.FLAGS, *flags, project.KERNELS, *project.INTERFACE]
        subprocess.run(command, cwd=self.folder, check=True)

    @cached_property
    def native(self) -> NativeLibrary:
        return NativeLibrary(self.folder / "libmhc_c.so")

    @property
    def arch(self) -> int:
        major, minor = torch.cuda.get_device_capability()
        return 10 * major + minor

    @property
    def cache_bytes(self) -> int:
        return torch.cuda.get_device_properties(0).L2_cache_size

    @property
    def large_elements(self) -> int:
        """Past unsigned 32-bit offsets where that fits in memory, and else past signed ones."""
        return 2**32 if torch.cuda.mem_get_info()[0] > 32 << 30 else 2**31

    @property
    def stream(self) -> int:
        return torch.cuda.current_stream().cuda_stream

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def capture(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay

    def seconds(self, replay: Work) -> float:
        """The median of five batches of replays, each of about 5 ms."""

        def batch(count: int) -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            replay()  # keeps the GPU busy while the rest is enqueued
            start.record()
            for _ in range(count):
                replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000 / count

        count = max(1, round(0.005 / batch(1)))
        return statistics.median(batch(count) for _ in range(5))

    def schedules(self, spec: Spec) -> dict[str, int]:
        return {AUTO: AUTO_SCHEDULE} | self.native.schedules(spec, "cuda")

    def launch(
        self,
        spec: Spec,
        inputs: Tensors,
        schedule: str,
        allocate: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> dict[Slot, Tensor]:
        """The outputs. `allocate` may first replace each of them, and the workspace."""
        outputs = {s: allocate(t) for s, t in ops.allocate_outputs(spec.op, inputs).items()}
        tokens = len(inputs[Slot.RESIDUAL])
        needed = self.native.workspace_bytes(spec, tokens)
        workspace = allocate(torch.empty(needed, dtype=torch.uint8, device=self.name))
        addresses = {slot: tensor.data_ptr() for slot, tensor in {**inputs, **outputs}.items()}
        number = self.schedules(spec)[schedule]
        self.native.launch(
            spec, "cuda", tokens, addresses, number, 1, workspace.data_ptr(), self.stream
        )
        return outputs


class Emulated(Gpu):
    """Runs every task at a small size, so that they keep working where there is no GPU."""

    name = "cpu"
    sizes = timed_sizes = emulator.SMALL
    checked_tokens = (0, 3)
    timed_tokens = compiled_tokens = (2,)
    compiler = "eager"
    cache_bytes = stream = 0
    large_elements = 2**14

    def describe(self) -> dict[str, str]:
        return {"device": "the emulator: no GPU ran, and the times mean nothing"}

    def build(self) -> None:
        (self.folder / "libmhc_c.so").write_bytes(emulator.library(self.sizes).read_bytes())

    def synchronize(self) -> None:
        pass

    def capture(self, work: Work) -> Work:
        return work

    def seconds(self, replay: Work) -> float:
        start = time.perf_counter()
        replay()
        return time.perf_counter() - start


DEVICES = {device.name: device for device in (Gpu, Emulated)}
