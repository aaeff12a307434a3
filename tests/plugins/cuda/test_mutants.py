"""The emulated tests can fail: they catch each dropped barrier, off-by-one and known fault."""

import itertools
from functools import cache, partial

import pytest

from testkit.cuda.emulator.client import CrashError, Device, emulator_for
from testkit.problems import FAULTS, Problem, failures
from tests.plugins.cuda import shapes
from tests.plugins.cuda.mutants import CANDIDATE_MUTANTS, MUTANTS, mutate
from tests.plugins.cuda.shapes import SMALL

_SMALL_STREAMS = FAULTS["one eps for another"]
_PROBLEMS = (_SMALL_STREAMS, Problem("MhcPostPreDelayed"), Problem("MhcPost"))
_mutate_standard, _mutate_candidates = (partial(mutate, m) for m in (MUTANTS, CANDIDATE_MUTANTS))


def failure(emulator, spec, inputs, schedule, device):
    try:
        return failures(spec, inputs, emulator.run(spec, inputs, schedule, device))
    except CrashError as error:
        return str(error)


def standard_failure(fault):
    emulator = emulator_for(SMALL, _mutate_standard)
    for order, problem in itertools.product(range(3), _PROBLEMS):
        spec, inputs = problem.make(SMALL, 19)
        device = Device(processors=16, order=order, fault=fault)
        for schedule in emulator.schedules(spec, device):
            if wrong := failure(emulator, spec, inputs, schedule, device):
                return wrong
    return None


@cache
def candidate_cases():
    """The shape, the number of its teams, and the call. The cheapest come first."""
    few, more = (_SMALL_STREAMS.make(SMALL, tokens) for tokens in (11, 43))
    return [
        (shapes.SINGLE, 1, *few),
        (shapes.SINGLE, 1, *shapes.cancelling(1e-4)),
        (shapes.GRID, 2, *few),
        *((shape, 1, *more) for shape in (shapes.RING, shapes.BULK, shapes.PAIRED)),
        (shapes.HEADS[1], 1, *Problem("MhcHead").make(SMALL, 3)),
        (shapes.GRID, 1, *_SMALL_STREAMS.make(SMALL, 16 * 5)),
        (shapes.RING, 1, *_SMALL_STREAMS.make(SMALL, 8 * 17)),
    ]


def candidate_failure(fault, orders=range(4)):
    emulator = emulator_for(SMALL, _mutate_candidates, tuning=shapes.TUNING)
    for order, (shape, teams, *call) in itertools.product(orders, candidate_cases()):
        device = Device(processors=teams * shape.blocks, order=order, fault=fault)
        if wrong := failure(emulator, *call, shape.name, device):
            return wrong
    return None


def numbered(mutants):
    return pytest.mark.parametrize(
        "fault", range(1, len(mutants) + 1), ids=[mutant.name for mutant in mutants]
    )


def test_the_builds_are_right_with_no_fault_switched_on():
    assert standard_failure(0) is None
    assert candidate_failure(0) is None


@numbered(MUTANTS)
def test_the_fault_is_caught(fault):
    assert standard_failure(fault)


@numbered(CANDIDATE_MUTANTS)
def test_the_candidates_fault_is_caught(fault):
    assert candidate_failure(fault)


def test_the_barriers_were_found():
    assert sum("SyncBlock" in mutant.old for mutant in MUTANTS) >= 6
    assert sum("Await" in mutant.old for mutant in CANDIDATE_MUTANTS) >= 15
