"""An emulated GPU whose times follow a script, and on which some schedules misbehave."""

import os
import time

from mhc_export.codegen.cuda_candidates import AUTO, Ring, Single
from mhc_export.tuning.workers import TaskResult
from testkit.cuda.emulator.device import Emulated

GRID, EARLY = Ring(blocks=2, clustered=False), Single(blocks=2, early=True)
PLAIN, WRONG, CRASHES = Single(blocks=2), Single(blocks=3), Single(blocks=4)

# Microseconds at 1, 4 and 16 tokens. Other schedules take 100.
_TIMES = {
    AUTO: (10, 10, 10),
    EARLY.name: (4, 11, 30),
    PLAIN.name: (6, 9.9, 30),
    GRID.name: (12, 12, 5),
    WRONG.name: (1, 1, 1),
    CRASHES.name: (1, 1, 1),
}


class Scripted(Emulated):
    timed_tokens = (1, 4, 16)

    def shapes(self, spec):
        return [GRID, EARLY, PLAIN, WRONG, CRASHES]

    def schedules(self, spec):
        # The standard schedules have their own tests, and are slow to emulate.
        return {name: n for name, n in super().schedules(spec).items() if name in _TIMES}

    def launch(self, spec, inputs, schedule, *allocate):
        if schedule == CRASHES.name:
            os._exit(1)
        outputs = super().launch(spec, inputs, schedule, *allocate)
        if schedule == WRONG.name:
            outputs[spec.op.outputs[-1]][-1, -1] += 1
        self._launched = schedule, len(outputs[spec.op.outputs[-1]])
        return outputs

    def seconds(self, replay, batch_seconds):
        self._launched = None
        replay()
        if not self._launched:
            return 0.0  # the GEMMs alone
        schedule, tokens = self._launched
        return 1e-6 * _TIMES[schedule][self.timed_tokens.index(tokens)]


def hangs(device):
    time.sleep(600)


def raises(device):
    raise RuntimeError("an illegal memory access\nwas encountered")


def process_id(device):
    return TaskResult("passed", data={"pid": os.getpid()})
