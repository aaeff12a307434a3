"""The emulator in the place of the GPU that schedules are tuned on."""

import time

from mhc_export.codegen.cuda_candidates import Ring, Single
from mhc_export.tuning.space import Gpu
from mhc_export.tuning.target_gpu import Device
from testkit.cuda.emulator import build


class Emulated(Device):
    """Runs every check and timing on a few tokens. Its times mean nothing."""

    name = "cpu"
    gpu = Gpu("the emulator", 90, 32, 227 * 1024)  # `emulator::Settings` as they start
    timed_tokens = (2,)
    checked_tokens = (3,)
    long_tokens = 22
    cache_bytes = stream = 0
    free_bytes = 1 << 30
    patience = 120.0

    def shapes(self, spec):
        """Two small ones."""
        return [Ring(blocks=2, clustered=False), Single(blocks=2, early=True)]

    def build(self, plan, tuning):
        """With the host's compiler."""
        generated = tuple(op for op in plan.ops if op.program)
        self.library = build.library(plan.sizes, generated=generated, tuning=tuning)

    def synchronize(self):
        """Nothing is asynchronous."""

    def capture(self, work):
        """The work itself."""
        return work

    def seconds(self, replay, batch_seconds):
        """Of one run."""
        start = time.perf_counter()
        replay()
        return time.perf_counter() - start
