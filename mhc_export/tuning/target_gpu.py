"""The GPU that schedules are checked and timed on, through torch and the kernels' C interface."""

import statistics
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import Tensor

from mhc_export import ops
from mhc_export.codegen.build import build
from mhc_export.codegen.cuda_candidates import AUTO, Shape, Tuning
from mhc_export.codegen.parts.cuda import with_tuning
from mhc_export.codegen.plan import Plan
from mhc_export.codegen.render import parts_of, render
from mhc_export.errors import UnavailableError
from mhc_export.runtimes.native import AUTO_SCHEDULE, NativeLibrary
from mhc_export.spec import Slot, Spec
from mhc_export.toolchain.gpu import OLDEST_ARCH
from mhc_export.tuning.space import Gpu, shapes_for

Tensors = Mapping[Slot, Tensor]
Work = Callable[[], object]
load = cache(NativeLibrary)


class Device:
    """The current CUDA device. It is sent to worker processes, which alone launch kernels."""

    name = "cuda"  # torch's
    # Close together where schedules take over from each other.
    timed_tokens: tuple[int, ...] = (1, 4, 16, 32, 64, 128, 256, 512, 1024, 2048, 8192, 16384)
    checked_tokens: tuple[int, ...] = (1, 35, 1061)
    # Enough for each team of blocks to use all of its buffers and barriers again.
    long_tokens = 9000
    # The seconds of silence after which a kernel counts as hung.
    patience = 20.0

    def __init__(self, library: Path | None = None) -> None:
        self.library = library
        self._schedules: dict[Spec, dict[str, int]] = {}

    @cached_property
    def gpu(self) -> Gpu:
        """Describe the GPU. Raises UnavailableError if there is none that the kernels run on."""
        if not torch.cuda.is_available():
            raise UnavailableError(
                f"PyTorch {torch.__version__} sees no GPU, and schedules can only be checked and "
                "timed on one. Run this on the machine that will serve, with a CUDA build of torch."
            )
        facts = torch.cuda.get_device_properties(None)
        architecture = 10 * facts.major + facts.minor
        if architecture < OLDEST_ARCH:
            raise UnavailableError(f"The GPU is sm_{architecture}, older than sm_{OLDEST_ARCH}.")
        shared_bytes = facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return Gpu(facts.name, architecture, facts.multi_processor_count, shared_bytes)

    def shapes(self, spec: Spec) -> list[Shape]:
        """Return the candidates to try for an op."""
        return shapes_for(spec, self.gpu)

    def build(self, plan: Plan, tuning: Tuning) -> None:
        """Build the library to launch from, which must have the C interface."""
        parts = with_tuning(plan, parts_of(plan), tuning)
        self.library = build(plan, parts, render(plan, parts))

    def warm_up(self) -> None:
        """Start what is slow to start, so that it is not mistaken for a hang."""
        for dtype in (torch.float64, torch.bfloat16):
            square = torch.ones(8, 8, dtype=dtype, device=self.name)
            (square @ square).sum().item()

    def native(self, spec: Spec) -> NativeLibrary:
        """Return the library that has this op."""
        assert self.library
        return load(self.library)

    @property
    def cache_bytes(self) -> int:
        """Return the size of L2."""
        return torch.cuda.get_device_properties(None).L2_cache_size

    @property
    def free_bytes(self) -> int:
        """Return the memory that this process could still use, with what torch has cached."""
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached

    @property
    def stream(self) -> int:
        """Return torch's current stream, as a cudaStream_t."""
        return torch.cuda.current_stream().cuda_stream

    def synchronize(self) -> None:
        """Wait for all work, and raise if a kernel has faulted."""
        torch.cuda.synchronize()

    def capture(self, work: Work) -> Work:
        """Capture `work` as a CUDA graph, and return the function that replays it."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay

    def seconds(self, replay: Work, batch_seconds: float) -> float:
        """Time one replay, as the median of five batches of about `batch_seconds` each."""

        def batch(count: int) -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            replay()  # keeps the GPU busy while the rest is enqueued
            start.record()
            for _ in range(count):
                replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000 / count

        count = max(1, round(batch_seconds / batch(1)))
        return statistics.median(batch(count) for _ in range(5))

    def schedules(self, spec: Spec) -> dict[str, int]:
        """Return the numbers of the schedules that run this op here, by name."""
        if spec not in self._schedules:
            self._schedules[spec] = {AUTO: AUTO_SCHEDULE} | self.native(spec).schedules(
                spec, "cuda"
            )
        return self._schedules[spec]

    def launch(
        self,
        spec: Spec,
        inputs: Tensors,
        schedule: str,
        allocate: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> dict[Slot, Tensor]:
        """Run a schedule and return its outputs. `allocate` may replace each, and the workspace.

        An early schedule reads the weights at once, so no work that writes them may be under way.
        """
        outputs = {s: allocate(t) for s, t in ops.allocate_outputs(spec.op, inputs).items()}
        tokens = len(inputs[Slot.RESIDUAL])
        needed = self.native(spec).workspace_bytes(spec, tokens)
        workspace = allocate(torch.empty(needed, dtype=torch.uint8, device=self.name))
        addresses = {slot: tensor.data_ptr() for slot, tensor in {**inputs, **outputs}.items()}
        number = self.schedules(spec)[schedule]
        self.native(spec).launch(
            spec, "cuda", tokens, addresses, number, 1, workspace.data_ptr(), self.stream
        )
        return outputs
