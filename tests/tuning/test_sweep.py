"""A sweep goes on after a bad schedule, and its rules name only good ones."""

import os
import time
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mhc_export.codegen.cuda_candidates import AUTO, Feed, Ring, Single
from mhc_export.errors import UnavailableError
from mhc_export.spec import OPS, DType, Size, Spec
from mhc_export.tuning.rules import rules_for
from mhc_export.tuning.space import H100, Gpu, shapes_for
from mhc_export.tuning.sweep import OUT_OF_TIME, Findings, Sweep, contenders, name_of
from mhc_export.tuning.workers import TaskResult, Worker
from testkit.cuda.emulator.device import Emulated
from testkit.problems import BOUNDARY, RELEASED
from tests.tuning import scripted

SPEC = Spec(OPS[BOUNDARY], RELEASED[0])
SHAPES = shapes_for(SPEC, H100)


class Standin:
    """In a worker's place: it loses the tasks that `is_lost` picks, by their keywords."""

    def __init__(self, is_lost):
        self.is_lost, self.losses = is_lost, 0

    def run(self, task, patience):
        lost = self.is_lost(task.keywords)
        self.losses += lost
        return TaskResult("lost" if lost else "passed", data={"microseconds": 1.0})


def test_a_worker_is_replaced_after_a_hang_and_after_an_error():
    with closing(Worker(Emulated())) as worker:
        first = worker.run(scripted.process_id, 60).data["pid"]
        assert worker.run(scripted.process_id, 60).data["pid"] == first
        assert "hung" in worker.run(scripted.hangs, 0.1).detail
        with pytest.raises(ProcessLookupError):
            os.kill(first, 0)
        outcome = worker.run(scripted.raises, 60)
        assert (outcome.status, outcome.detail) == (
            "lost",
            "RuntimeError: an illegal memory access",
        )
        assert worker.close() is None


def test_a_worker_that_cannot_start_is_an_error():
    with pytest.raises(UnavailableError, match="could not start"):
        Worker(Emulated(), wrapper=["false"]).run(scripted.process_id, 60)


def test_nothing_starts_after_the_deadline():
    assert Sweep(Emulated(), time.monotonic()).run(None, scripted.hangs) is OUT_OF_TIME


@pytest.mark.parametrize("word", ["feed2", "grid"])
def test_a_trait_that_always_hangs_is_given_up_and_costs_no_other(word):
    sweep, worker = Sweep(Emulated()), Standin(lambda task: word in task["schedule"])
    for shape in SHAPES:
        sweep.check(worker, SPEC, shape)
    # Ring and grid are tried apart.
    assert worker.losses == (6 if word == "feed2" else 3) < sum(word in s.name for s in SHAPES)
    assert all(sweep.findings[SPEC].passed(s.name) == (word not in s.name) for s in SHAPES)


def test_a_family_that_hangs_only_when_timed_is_given_up_and_never_chosen():
    sweep, schedules = Sweep(Emulated()), contenders(SHAPES)
    worker = Standin(lambda task: task.get("tokens") == 512 and "ring" in task["schedule"])
    for schedule in schedules:
        sweep.check(worker, SPEC, schedule)
    for tokens in (1, 512):
        sweep.time(worker, SPEC, tokens, schedules)
    found = sweep.findings[SPEC]
    assert worker.losses == 3
    assert not any(found.passed(shape.name) for shape in SHAPES if shape.family == "ring")
    assert {name.split("-")[0] for name in found.behind_gemm[512]} == {
        *(AUTO, "split", "decode", "grid", "lockstep")
    }


_FEW = [AUTO, "split", Single(blocks=8, early=True), Ring(blocks=8), Ring(blocks=4, early=True)]


@given(
    times=st.dictionaries(
        st.sampled_from([1, 4, 32, 256]),
        st.fixed_dictionaries({name_of(s): st.floats(1, 2) for s in _FEW}),
        min_size=1,
    ),
    failed=st.sets(st.sampled_from(_FEW[1:])),
    constant=st.booleans(),
)
def test_a_timed_call_gets_a_sound_schedule_near_the_fastest(times, failed, constant):
    outcomes = {name_of(s): TaskResult("failed" if s in failed else "passed") for s in _FEW}
    rules = list(rules_for(SPEC, Findings(outcomes, {}, times), _FEW))
    allowed = [s for s in _FEW if s not in failed and (constant or not getattr(s, "early", False))]
    for tokens, row in times.items():
        fitting = (r for r in rules if tokens <= (r.most_tokens or tokens))
        chosen = next(r.schedule for r in fitting if constant or "early" not in name_of(r.schedule))
        assert chosen in allowed
        assert 0.97 * row[name_of(chosen)] <= min(row[name_of(s)] for s in allowed)
    assert not any(isinstance(r.schedule, Single) and r.most_tokens is None for r in rules)


@given(
    op=st.sampled_from(list(OPS.values())),
    m=st.integers(1, 6),
    h=st.sampled_from([8, 77, 328, 1024, 2880, 4096, 7168, 16384, 131072]),
    dtype=st.sampled_from(DType),
    gpu=st.sampled_from([H100, Gpu("L40", 89, 142, 99 * 1024), Gpu("5090", 120, 170, 99 * 1024)]),
)
def test_shapes_keep_to_what_their_kernels_assert(op, m, h, dtype, gpu):
    shapes = shapes_for(Spec(op, Size(m, h, dtype)), gpu)
    assert len({shape.name for shape in shapes}) == len(shapes) <= 60
    assert not shapes or (m <= 4 and h != 77 and op.rows(m))
    for shape in shapes:
        if gpu.architecture < 90:
            assert (shape.family, shape.feed) == ("grid", Feed.LANES)
        if isinstance(shape, Ring):
            assert shape.lag % shape.relays == 0 and shape.lag < shape.stages <= 16 - shape.lag
            assert shape.loaders or shape.relays == 1
            assert shape.clustered or not shape.early
        assert not (getattr(shape, "gram", False) and dtype is DType.FP32)


def test_every_family_is_tried_for_deepseek_v4_flash():
    assert len(SHAPES) > 50
    assert {shape.family for shape in SHAPES} == {"single", "ring", "grid", "lockstep"}
