"""The plugins in a C++ host that calls them as TensorRT does, over the emulated kernels."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from mhc_export.spec import OPS, DType, Recipe, Size, Slot
from testkit import programs
from testkit.cuda.project import SCHEDULES
from testkit.problems import BOUNDARY, same_bits
from testkit.tensorrt import life_cycle
from testkit.tensorrt.host import build, client
from testkit.tensorrt.host.client import AUTO_TACTIC, EVERY_TACTIC, fields_of
from testkit.tensorrt.life_cycle import SIZE, faults, job
from tests import tensorrt_needs as needs

GENERATED = programs.ops_of(programs.sample("each_stream", SIZE.m, SIZE.h))


def emulated(include):
    return partial(
        client.run, build.emulated_host(include), build.emulated_library([SIZE], include, GENERATED)
    )


@pytest.fixture(scope="module")
def run():
    return emulated(needs.include())


def test_every_op_matches_the_reference(run):
    jobs = life_cycle.every_op()
    assert len(jobs) == len(OPS)
    assert faults(jobs, run(jobs)) == []


def test_every_offered_tactic_matches_the_reference(run):
    jobs = life_cycle.every_tactic()
    results = run(jobs)
    assert faults(jobs, results) == []
    for result in results:
        assert list(result.outputs) == result.offered
        assert 0 not in result.offered and len(set(result.offered)) == len(result.offered)
    assert len(results[0].offered) == 1 + len(SCHEDULES)


def test_generated_ops_match_the_reference_on_every_tactic(run):
    jobs = [job(op, tactic=EVERY_TACTIC) for op in GENERATED]
    assert faults(jobs, run(jobs)) == []


def test_a_gpu_that_cannot_run_the_library_is_refused_before_any_inference(run):
    (result,) = run([job(BOUNDARY)], EMULATED_ARCHITECTURE="75")
    assert result.refused.startswith("configurePlugin ") and "--arch" in result.refused


def test_inputs_that_show_known_faults(run):
    jobs = life_cycle.known_faults()
    assert faults(jobs, run(jobs)) == []


def test_the_check_can_fail(run):
    honest = job(BOUNDARY)
    other = replace(honest.spec, recipe=replace(honest.spec.recipe, sinkhorn_iters=2))
    jobs = [replace(honest, fields=fields_of(other))]
    assert "comb_out" in faults(jobs, run(jobs))[0]


def test_any_number_of_token_axes_and_no_tokens(run):
    jobs = [job(BOUNDARY, tokens) for tokens in [(), (1, 2, 1), (0,), (2, 0)]]
    assert faults(jobs, run(jobs)) == []


def test_a_tactic_holds_only_near_the_size_that_it_was_timed_at(run):
    (timed,) = run([job(BOUNDARY, (1,))])
    scalar = timed.offered[1 + SCHEDULES.index("scalar")]
    near, near_auto, far, far_auto = (
        next(iter(result.outputs.values()))
        for result in run(
            [job(BOUNDARY, (n,), tactic=tactic) for n in (2, 5) for tactic in (scalar, AUTO_TACTIC)]
        )
    )
    assert not same_bits(near, near_auto)
    assert same_bits(far, far_auto)


def test_an_engine_tuned_on_a_whole_gpu_runs_on_a_partition(run):
    (timed,) = run([job(BOUNDARY, (1,))])
    jobs = [job(BOUNDARY, (1,), tactic=timed.offered[1 + SCHEDULES.index("decode")])] * 2
    first, second = results = run(jobs, EMULATED_LARGEST_CLUSTER="8")
    assert faults(jobs, results) == [] and len(first.offered) < len(timed.offered)
    assert "tuned schedule, decode," in first.logged and not second.logged
    assert not run(jobs)[0].logged


def test_the_timing_id_follows_the_op_and_its_attributes(run):
    first, again, *others = run(
        [
            job("MhcPre"),
            job("MhcPre", (3,)),
            job("MhcPre", recipe=Recipe(sinkhorn_iters=2)),
            job("MhcPreNorm"),
        ]
    )
    assert first.timing_id == again.timing_id
    assert len({result.timing_id for result in (first, *others)}) == 3
    assert "sinkhorn_iters=2 " in others[0].metadata


def test_a_float_may_arrive_as_an_integer(run):
    given = job("MhcPre", recipe=Recipe(post_mult=2.0))
    fields = dict(fields_of(given.spec)) | {"post_mult": np.array([2], np.int32)}
    jobs = [replace(given, fields=list(fields.items()))]
    assert faults(jobs, run(jobs)) == []


def _with_field(name, value, dtype=np.float32):
    given = job("MhcPre")
    fields = dict(fields_of(given.spec)) | {name: np.array(value, dtype, ndmin=1)}
    return replace(given, fields=list(fields.items()))


def _with_input(slot, change):
    given = job(BOUNDARY)
    return replace(given, inputs=given.inputs | {slot: change(given.inputs[slot])})


def _refusals():
    pre, wider = job("MhcPre"), job("MhcPre", size=replace(SIZE, h=SIZE.h + 8))
    fields = fields_of(pre.spec)
    yield replace(pre, fields=fields[1:]), "createPlugin", "rms_eps is missing"
    yield replace(pre, fields=fields + fields[:1]), "createPlugin", "rms_eps is given twice"
    yield _with_field("colour", 1), "createPlugin", "no field colour"
    yield _with_field("rms_eps", [1, 2]), "createPlugin", "one number"
    yield _with_field("rms_eps", 1, np.uint8), "createPlugin", "one number"
    yield _with_field("rms_eps", np.nan), "createPlugin", "rms_eps is nan"
    yield _with_field("sinkhorn_iters", 2.5), "createPlugin", "whole number"
    yield _with_field("sinkhorn_iters", 0, np.int32), "createPlugin", "outside 1 to"
    yield _with_field("sinkhorn_iters", 1 << 40, np.int64), "createPlugin", "outside 1 to"
    yield _with_field("format", 2, np.int32), "createPlugin", "a later mhc-export"
    yield job("MhcPre", size=Size(4, 64, DType.BF16)), "getCreator", ""
    yield replace(pre, inputs=wider.inputs), "getOutputShapes", "residual has shape"
    yield replace(pre, inputs=job(BOUNDARY).inputs), "getOutputDataTypes", "4 inputs"
    yield _with_input(Slot.X, torch.Tensor.float), "getOutputDataTypes", "x must be bf16"
    yield _with_input(Slot.FN, torch.Tensor.bfloat16), "getOutputDataTypes", "fn must be fp32"
    yield _with_input(Slot.BASE, lambda t: t[1:]), "getOutputShapes", "base has shape"
    yield _with_input(Slot.X, lambda t: t[0, 0, 0]), "getOutputShapes", "x has shape"
    yield _with_input(Slot.COMB, lambda t: t[:1]), "onShapeChange", "comb has shape"
    yield job("MhcPreEqual", (1,) * 7), "getOutputShapes", "more axes"
    yield job("MhcPre", tactic=200), "setTactic", "no tactic 200"
    yield job("MhcPre", tactic=-3), "setTactic", "no tactic -3"


def test_refusals_give_the_cause(run):
    jobs, calls, causes = zip(*_refusals(), strict=True)
    for result, call, cause in zip(run(jobs), calls, causes, strict=True):
        assert result.refused.startswith(f"{call} ") and cause in result.refused
        assert not result.outputs


def test_other_versions_of_the_headers():
    folders = os.environ.get("MHC_TEST_TENSORRT_INCLUDE_DIRS")
    if not folders:
        pytest.skip("MHC_TEST_TENSORRT_INCLUDE_DIRS names no more folders of headers")
    jobs = [job(BOUNDARY, tactic=EVERY_TACTIC)]
    for folder in folders.split(os.pathsep):
        assert faults(jobs, emulated(Path(folder))(jobs)) == []


def test_the_host_compiles_for_a_gpu():
    assert build.gpu_host(needs.plugin_tools()).stat().st_size


def test_on_the_gpu():
    needs.gpu()
    needs.plugin_tools()
    runs, found = life_cycle.check_on_gpu()
    assert runs > len(OPS) and found == []
