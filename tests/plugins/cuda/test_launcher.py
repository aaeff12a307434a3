"""Which schedule runs on which device, and what is refused."""

import pytest

from mhc_export.spec import DType, Size, Slot
from testkit.cuda.emulator import build
from testkit.cuda.emulator.client import CrashError, Device, RefusedError, emulator_for
from testkit.cuda.project import SCHEDULES
from testkit.problems import Problem, failures

(SMALL,) = build.SMALL
REAL = Size(4, 4096, DType.BF16)
HOPPER = Device(processors=132)
AMPERE = Device(architecture=80, processors=108, shared_bytes=163 * 1024)
# It has clusters, but not the shared memory that the real sizes' clusters need.
SM_120 = Device(architecture=120, processors=170, shared_bytes=99 * 1024, largest_cluster=8)


@pytest.mark.parametrize(
    ("size", "device", "tokens", "launches", "grid"),
    [
        (SMALL, HOPPER, 1, 1, [32, 16]),
        (SMALL, HOPPER, 40, 1, [128, 16]),  # one wave: 4 pairs of clusters share the 5 tiles
        (SMALL, Device(processors=16), 40, 1, [16, 16]),
        (SMALL, Device(processors=16), 136, 1, [16, 8]),
        (SMALL, AMPERE, 9, 2, [9, 1]),
        (SMALL, SM_120, 9, 1, [16, 8]),
        (REAL, SM_120, 2, 2, [2, 1]),
    ],
)
def test_the_chosen_schedule(size, device, tokens, launches, grid):
    emulator = emulator_for(size)
    spec, inputs = Problem().make(size, tokens)
    assert not failures(spec, inputs, emulator.run(spec, inputs, None, device))
    assert (emulator.launches, emulator.grid) == (launches, grid)


@pytest.mark.parametrize("schedule", [None, *SCHEDULES])
def test_no_tokens_launch_nothing(schedule):
    emulator = emulator_for(SMALL)
    outputs = emulator.run(*Problem().make(SMALL, 0), schedule)
    assert emulator.launches == 0
    assert outputs[Slot.LAYER_INPUT].shape == (0, SMALL.h)


@pytest.mark.parametrize("slot", list(Slot), ids=lambda slot: slot.value)
def test_a_tensor_aligned_only_to_its_element(slot):
    op = "MhcPostHead" if slot is Slot.HIDDEN else "MhcPostPreDelayedNorm"
    spec, inputs = Problem(op).make(SMALL, 2)
    assert slot in spec.op.inputs + spec.op.outputs
    assert not failures(spec, inputs, emulator_for(SMALL).run(spec, inputs, misaligned=[slot]))


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("MhcPre", {"schedule": "decode", "device": AMPERE}, "choose another"),
        ("MhcHead", {"schedule": "decode"}, "choose another"),
        ("MhcPre", {"schedule": "split", "misaligned": [Slot.FN]}, "aligned to 16 bytes"),
        ("MhcPre", {"device": Device(architecture=75)}, "not built for this GPU"),
        ("MhcPre", {"device": Device(architecture=0)}, "older than the CUDA 13"),
        ("MhcHeadMean", {"skipped": 2**29}, "split the batch"),
    ],
)
def test_refusals(op, arguments, message):
    emulator = emulator_for(SMALL)
    with pytest.raises(RefusedError, match=message):
        emulator.run(*Problem(op).make(SMALL, 1), **arguments)
    assert emulator.launches == 0


def test_a_library_for_another_width_is_refused():
    with pytest.raises(CrashError, match=r"built for mhc_m4_h328_bf16.*needs mhc_m4_h4096_bf16"):
        emulator_for(SMALL).run(*Problem().make(REAL, 1))
