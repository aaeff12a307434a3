"""The emulated tests can fail: they catch each dropped barrier, off-by-one and known fault."""

import itertools

import pytest

from testkit.cuda.emulator import build
from testkit.cuda.emulator.client import CrashError, Device, emulator_for
from testkit.problems import FAULTS, Problem, failures
from tests.plugins.cuda.mutants import MUTANTS, mutate

(SMALL,) = build.SMALL
_PROBLEMS = (FAULTS["one eps for another"], Problem("MhcPostPreDelayed"), Problem("MhcPost"))


def first_failure(fault):
    emulator = emulator_for(SMALL, mutate)
    for order, problem in itertools.product(range(3), _PROBLEMS):
        spec, inputs = problem.make(SMALL, 19)
        device = Device(processors=16, order=order, fault=fault)
        for schedule in emulator.schedules(spec, device):
            try:
                if wrong := failures(spec, inputs, emulator.run(spec, inputs, schedule, device)):
                    return wrong
            except CrashError as error:
                return str(error)
    return None


def test_the_build_is_right_with_no_fault_switched_on():
    assert first_failure(0) is None


@pytest.mark.parametrize("fault", range(1, len(MUTANTS) + 1), ids=[m.name for m in MUTANTS])
def test_the_fault_is_caught(fault):
    assert first_failure(fault)


def test_the_barriers_were_found():
    assert sum("SyncBlock" in mutant.old for mutant in MUTANTS) >= 6
