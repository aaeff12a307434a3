"""Generated gate programs on the standard schedules, emulated and judged against fp64."""

import pytest

from mhc_export.spec import DType, Size
from testkit import programs
from testkit.cuda.emulator import build
from testkit.cuda.emulator.client import Device, emulator_for
from testkit.cuda.project import SCHEDULES
from testkit.problems import Problem, failures, same_bits

(SMALL,) = build.SMALL


def ops_of(size, name):
    diagonal = name == "layer_norm"  # as capture records it
    return programs.ops_of(programs.sample(name, size.m, size.h, diagonal))


def check(size, name, tokens, built):
    """Runs each op of a sample on each schedule, and returns the schedules of its first op."""
    ops, ran = ops_of(size, name), []
    emulator = emulator_for(size, generated=sum((ops_of(size, other) for other in built), ()))
    for order, op in enumerate(ops):
        # Without a pivot, a variance cancels in streams whose mean is far above their deviation.
        problem = Problem(op, case=programs.OFFSET) if op.program.centred else Problem(op)
        spec, inputs = problem.make(size, tokens if order == 0 else 3)
        ran.append(tuple(emulator.schedules(spec)))
        for schedule in ran[-1]:
            outputs = emulator.run(spec, inputs, schedule, Device(processors=16, order=order))
            assert not failures(spec, inputs, outputs), (op.name, schedule)
            if order == 0:
                other = emulator.run(spec, inputs, schedule, Device(order=1))
                assert same_bits(outputs, other), schedule
    return ran[0]


@pytest.mark.parametrize("name", programs.SAMPLES)
def test_each_sample_is_one_launch_on_clusters(name):
    lacking = {"decode"} if name in ("no_comb", "head") else set()
    assert set(check(SMALL, name, 11, programs.SAMPLES)) == set(SCHEDULES) - lacking


@pytest.mark.parametrize(
    ("size", "name", "schedules"),
    [
        (Size(6, 136, DType.FP32), "layer_norm", ("scalar", "split")),
        (Size(2, 2, DType.BF16), "whole_layer_norm", ("scalar",)),
    ],
    ids=str,
)
def test_other_sizes(size, name, schedules):
    assert check(size, name, 9, [name]) == schedules
