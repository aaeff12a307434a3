"""The kernels' own source, run thread by thread under AddressSanitizer and judged against fp64.

Outputs, workspace and shared memory start as NaN, and every tensor is its own allocation.
"""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mhc_export.parity.cases import DISTINCT_RECIPE
from mhc_export.spec import OPS, DType, Size, Slot
from testkit.cuda.emulator import build
from testkit.cuda.emulator.client import Device, emulator_for
from testkit.cuda.project import SCHEDULES
from testkit.problems import (
    BOUNDARY,
    FAMILIES,
    FAULTS,
    OTHER_SIZES,
    Problem,
    failures,
    same_bits,
    subnormal_column,
)

(SMALL,) = build.SMALL


def check(size, problem, tokens, schedules=None, seed=0, **device):
    """Runs the given schedules, or all that support the op, and returns their outputs."""
    emulator, device = emulator_for(size), Device(**device)
    spec, inputs = problem.make(size, tokens, seed)
    results = {}
    for schedule in schedules or emulator.schedules(spec, device):
        results[schedule] = emulator.run(spec, inputs, schedule, device)
        assert not failures(spec, inputs, results[schedule]), (spec.op.name, schedule)
    assert results
    return results


@pytest.mark.parametrize("op", FAMILIES)
def test_each_family_on_each_schedule(op):
    check(SMALL, Problem(op), 35)


def test_every_op():
    emulator = emulator_for(SMALL)
    for index, op in enumerate(OPS):
        supported = emulator.schedules(Problem(op).make(SMALL, 0)[0])
        check(SMALL, Problem(op), 3, [supported[index % len(supported)]], order=index)


@pytest.mark.parametrize("fault", FAULTS)
def test_known_faults(fault):
    assert tuple(check(SMALL, FAULTS[fault], 11)) == SCHEDULES


@pytest.mark.parametrize("op", ["MhcPre", "MhcPreExp", "MhcPreSoftRows", "MhcPreSoftColumns"])
def test_sinkhorn_divides_by_a_subnormal_sum(op):
    spec, inputs = subnormal_column(op, SMALL)
    assert not failures(spec, inputs, emulator_for(SMALL).run(spec, inputs, None))


@pytest.mark.parametrize("op", [BOUNDARY, "MhcPostPreDelayed"])
def test_thread_order_changes_no_bit(op):
    problem = replace(FAULTS["races in reductions"], op=op)
    first, *others = (check(SMALL, problem, 37, order=order, processors=16) for order in range(4))
    for other in others:
        assert all(same_bits(first[schedule], other[schedule]) for schedule in SCHEDULES)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_token_does_not_depend_on_its_batch(schedule):
    emulator = emulator_for(SMALL)
    spec, inputs = Problem().make(SMALL, 21)
    inputs[Slot.RESIDUAL][12, 1, 5] = torch.nan
    inputs[Slot.X][14] = torch.inf
    batch = emulator.run(spec, inputs, schedule)
    alone = {slot: t if slot.is_parameter else t[13:14].clone() for slot, t in inputs.items()}
    assert same_bits({s: t[13:14] for s, t in batch.items()}, emulator.run(spec, alone, schedule))
    for slot in (Slot.POST_OUT, Slot.COMB_OUT, Slot.LAYER_INPUT):
        assert batch[slot][12].isnan().all()


@given(
    op=st.sampled_from(list(OPS)),
    tokens=st.integers(1, 70),
    choice=st.integers(0, 59),
    order=st.integers(0, 1000),
    processors=st.sampled_from([16, 32, 132]),
    rounds=st.integers(1, 20),
    transposed=st.integers(0, 1),
)
def test_any_call(op, tokens, choice, order, processors, rounds, transposed):
    problem = Problem(
        op, replace(DISTINCT_RECIPE, sinkhorn_iters=rounds, transpose_comb=transposed)
    )
    options = [None, *emulator_for(SMALL).schedules(problem.make(SMALL, 0)[0])]
    schedule = options[choice % len(options)]
    check(SMALL, problem, tokens, [schedule], seed=order, order=order, processors=processors)


def test_a_run_longer_than_its_cluster_has_threads():
    """Sinkhorn takes a thread for each token, and here goes round a second time."""
    check(SMALL, Problem("MhcPre"), 8 * 32 + 9, ["prefill16"], processors=16)


@pytest.mark.parametrize("size", OTHER_SIZES, ids=str)
def test_other_sizes(size):
    assert tuple(check(size, FAULTS["fn or gates in bf16"], 19)) == OTHER_SIZES[size]
    for order, op in enumerate(["MhcPost", "MhcPreLogDelayedEqual", "MhcPostHeadIdentityNorm"], 1):
        check(size, Problem(op), 9, order=order)
    check(size, FAULTS["rms_eps 1e-20"], 2)


@pytest.mark.parametrize("h", [2048, 4096, 5120, 7168])
def test_real_sizes(h):
    size = Size(4, h, DType.BF16)
    ran = check(size, FAULTS["fn or gates in bf16"], 19, order=h)
    assert tuple(ran) == (SCHEDULES if h <= 4096 else SCHEDULES[:-1])
    for tokens in (1, 19):
        check(size, Problem("MhcPostHeadNorm"), tokens, [None], order=1)
        assert emulator_for(size).launches == 1


@pytest.mark.parametrize(
    ("op", "schedule", "edge"),
    [
        (BOUNDARY, "scalar", 96),
        (BOUNDARY, "split", 32),
        (BOUNDARY, "decode", 2),
        (BOUNDARY, "prefill16", 1),
        (BOUNDARY, "prefill8", 1),
        ("MhcPost", "split", 12),
        ("MhcPostHead", "split", 32),
    ],
)
def test_offsets_past_32_bits(op, schedule, edge):
    """Only the blocks at the grid's two ends are run, and memory between them is never touched."""
    size = Size(4, 4096, DType.BF16)
    spec, inputs = Problem(op).make(size, 3)
    device = Device(processors=1 << 24, edge_clusters=edge)
    skipped = 2**32 // (size.m * size.h) + 8
    outputs = emulator_for(size).run(spec, inputs, schedule, device, skipped=skipped)
    assert not failures(spec, inputs, outputs)
