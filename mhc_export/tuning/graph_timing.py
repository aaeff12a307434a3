"""Times an op by graph replay, with cold caches.

A graph walks over copies of all tensors, weights and outputs too, which together are twice the
size of L2. So each launch finds its data in DRAM, as it does after a large sublayer.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial

import torch

from mhc_export.parity.cases import make_inputs
from mhc_export.spec import Slot, Spec
from mhc_export.tuning.target_gpu import Device, Tensors, Work
from mhc_export.tuning.workers import SkipError, TaskResult

_MOST_COPIES = 256
# The GEMM that stands for a sublayer is short, so that subtracting its time adds little noise.
_GEMM_DEPTH = 128
_QUICK_BATCH, _CAREFUL_BATCH = 0.002, 0.005  # seconds


class TimedOp:
    """The tensors for timing one op at one length. Raises SkipError if they do not fit."""

    def __init__(self, device: Device, spec: Spec, tokens: int) -> None:
        self.device, self.spec, self.tokens = device, spec, tokens
        slots = spec.op.inputs + spec.op.outputs
        sizes = {s: math.prod(spec.shape(s, (tokens,))) * spec.dtype(s).itemsize for s in slots}
        # What the op must move, and so what a copy moves that it is compared with.
        self.floor_bytes = sum(count for slot, count in sizes.items() if slot.is_stream)
        # Inputs are drawn in fp32, and a graph keeps outputs of its own.
        if 4 * sum(sizes.values()) > device.free_bytes:
            raise SkipError("the GPU has too little free memory")
        self.inputs = make_inputs(spec, (tokens,), device=device.name)
        copies = min(2 * device.cache_bytes // sum(sizes.values()) + 1, _MOST_COPIES)
        clones = ({s: t.clone() for s, t in self.inputs.items()} for _ in range(1, copies))
        self._sets = [self.inputs, *clones]

    def time(self, prepare: Callable[[Tensors], Work], behind_gemm: bool = False) -> TaskResult:
        """Time the work that `prepare` makes for a set of inputs, in microseconds.

        Launches back to back overlap as they never do in a model. With `behind_gemm`, each follows
        a GEMM that writes its `x`, and the GEMMs' own time is taken off.
        """
        works = [prepare(inputs) for inputs in self._sets]
        if behind_gemm:
            pairs = [work for pair in zip(self._gemms, works, strict=True) for work in pair]
            seconds = self._seconds(pairs, _CAREFUL_BATCH) - self._gemm_seconds
        else:
            seconds = self._seconds(works, _QUICK_BATCH)
        return TaskResult("passed", data={"microseconds": 1e6 * seconds / len(works)})

    @cached_property
    def _gemms(self) -> list[Work]:
        like = self.inputs[Slot.RESIDUAL]
        left = like.new_empty(self.tokens, _GEMM_DEPTH).normal_()
        right = like.new_empty(_GEMM_DEPTH, self.spec.size.h).normal_(std=_GEMM_DEPTH**-0.5)
        unread = left @ right
        return [partial(torch.mm, left, right, out=s.get(Slot.X, unread)) for s in self._sets]

    @cached_property
    def _gemm_seconds(self) -> float:
        return self._seconds(self._gemms, _CAREFUL_BATCH)

    def _seconds(self, works: list[Work], batch_seconds: float) -> float:
        # What a first call loads or compiles stays out of the graph.
        for work in works[:2]:
            work()
        # The list keeps each output until the capture ends, so none takes another's memory.
        replay = self.device.capture(lambda: [work() for work in works])
        return self.device.seconds(replay, batch_seconds)


_latest: dict[tuple[Device, Spec, int], TimedOp] = {}


def timed_op(device: Device, spec: Spec, tokens: int) -> TimedOp:
    """Return the op's tensors. The latest are kept, so that all contenders get the same ones."""
    if (key := (device, spec, tokens)) not in _latest:
        _latest.clear()
        _latest[key] = TimedOp(device, spec, tokens)
    return _latest[key]


def time_schedule(
    device: Device, spec: Spec, tokens: int, schedule: str, behind_gemm: bool = False
) -> TaskResult:
    """Time one of our schedules."""
    cell = timed_op(device, spec, tokens)
    return cell.time(lambda inputs: partial(device.launch, spec, inputs, schedule), behind_gemm)
