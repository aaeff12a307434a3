"""The schedules that only `--tune` may choose, run thread by thread and judged against fp64."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mhc_export.codegen.cuda_candidates import Feed, Ring, Single
from mhc_export.spec import OPS, DType, Size, Slot
from testkit import programs
from testkit.cuda.emulator.client import Device, RefusedError, emulator_for
from testkit.cuda.project import SCHEDULES
from testkit.problems import BOUNDARY, FAULTS, Problem, failures, same_bits
from tests.plugins.cuda.shapes import (
    BOUNDARIES,
    GRID,
    HEADS,
    SINGLE,
    SMALL,
    TUNING,
    cancelling,
    offering,
)

SHAPES = [(BOUNDARY, shape) for shape in BOUNDARIES] + [("MhcHead", shape) for shape in HEADS]
each_shape = pytest.mark.parametrize(("op", "shape"), SHAPES, ids=lambda x: getattr(x, "name", x))


@pytest.fixture(scope="module")
def emulator():
    return emulator_for(SMALL, tuning=TUNING)


def check(emulator, spec, inputs, shape, teams=1, **device):
    outputs = emulator.run(
        spec, inputs, shape.name, Device(processors=teams * shape.blocks, **device)
    )
    assert not failures(spec, inputs, outputs), (spec.op.name, shape.name)
    assert emulator.launches == 1
    return outputs


@each_shape
def test_thread_order_and_teams_change_no_bit(emulator, op, shape):
    spec, inputs = replace(FAULTS["races in reductions"], op=op).make(SMALL, 51)
    first = check(emulator, spec, inputs, shape)
    assert same_bits(first, check(emulator, spec, inputs, shape, order=1))
    assert same_bits(first, check(emulator, spec, inputs, shape, teams=2, order=2))


@pytest.mark.parametrize("fault", FAULTS)
def test_known_faults(emulator, fault):
    for shape in BOUNDARIES:
        check(emulator, *FAULTS[fault].make(SMALL, 9), shape)


def test_every_op_that_a_kernel_serves(emulator):
    served = []
    for order, op in enumerate(OPS):
        spec, inputs = Problem(op).make(SMALL, 3)
        names = emulator.schedules(spec)
        if shapes := [shape for _, shape in SHAPES if shape.name in names]:
            check(emulator, spec, inputs, shapes[len(served) % len(shapes)], order=order)
            served.append(op)
    assert {"MhcPostPreLogDelayedEqualNorm", "MhcHeadNorm"} <= set(served)
    assert not {"MhcPost", "MhcPre", "MhcPostHead", "MhcPostPreIdentity"} & set(served)


@given(
    choice=st.sampled_from(SHAPES),
    word=st.sampled_from(["", "Norm"]),
    tokens=st.integers(1, 70),
    teams=st.integers(1, 2),
    order=st.integers(0, 1000),
)
def test_any_call(emulator, choice, word, tokens, teams, order):
    op, shape = choice
    spec, inputs = Problem(op.removesuffix("Norm") + word).make(SMALL, tokens, seed=order)
    check(emulator, spec, inputs, shape, teams, order=order)


def test_a_run_that_uses_every_barrier_and_queue_again(emulator):
    check(emulator, *Problem().make(SMALL, 16 * 19 + 1), GRID, order=1)


@each_shape
def test_a_token_does_not_depend_on_its_batch(emulator, op, shape):
    spec, inputs = Problem(op).make(SMALL, 15)
    inputs[Slot.RESIDUAL][12, 1, 5] = torch.nan
    inputs[Slot.RESIDUAL][14] = torch.inf
    batch = emulator.run(spec, inputs, shape.name)
    alone = {slot: t if slot.is_parameter else t[13:14].clone() for slot, t in inputs.items()}
    assert same_bits({s: t[13:14] for s, t in batch.items()}, emulator.run(spec, alone, shape.name))
    assert batch[spec.op.outputs[-1]][12].isnan().all()


@pytest.mark.parametrize("rest", [1.0, 0.3, 1e-2, 1e-4])
def test_the_norm_of_streams_that_cancel(emulator, rest):
    """The Gram matrix gives the norm only while little cancels; then a second exchange does."""
    check(emulator, *cancelling(rest), SINGLE)


def test_sm_80_has_only_the_grid_with_plain_copies(emulator):
    spec, inputs = Problem().make(SMALL, 20)
    assert emulator.schedules(spec, Device(architecture=80)) == ["scalar", "split", GRID.name]
    check(emulator, spec, inputs, GRID, architecture=80)


def test_refusals(emulator):
    spec, inputs = Problem().make(SMALL, 1)
    with pytest.raises(RefusedError, match="aligned to 16 bytes"):
        emulator.run(spec, inputs, GRID.name, misaligned=[Slot.X])
    assert GRID.name not in emulator.schedules(spec, Device(processors=2))


@pytest.mark.parametrize(
    ("size", "op"),
    [
        (Size(3, 204, DType.FP32), "MhcPostPreIdentityDelayedNorm"),
        (Size(2, 520, DType.FP16), programs.ops_of(programs.sample("each_stream", 2, 520))[0]),
    ],
    ids=["fp32", "a program in fp16"],
)
def test_other_sizes_and_gates(size, op):
    shapes = [
        Ring(blocks=4, vectors=2, held=3, feed=Feed.BULK_BOTH, loaders=0),
        Single(blocks=4, held=3, gram=size.dtype is DType.FP16, apart=op not in OPS),
    ]
    generated = () if op in OPS else (op,)
    emulator = emulator_for(size, generated=generated, tuning=offering(size, {op: shapes}))
    spec, inputs = Problem(op).make(size, 35)
    assert emulator.schedules(spec)[-2:] == [shape.name for shape in shapes]
    assert set(emulator.schedules(spec)[:-2]) <= set(SCHEDULES)
    for order, shape in enumerate(shapes):
        check(emulator, spec, inputs, shape, order=order)
