"""The judge fails each fault that other implementations shipped."""

from dataclasses import replace

import pytest
import torch

from mhc_export import reference
from mhc_export.parity.bounds import judge
from mhc_export.parity.cases import DISTINCT_RECIPE, make_inputs
from mhc_export.spec import OPS, DType, Size, Slot, Spec

WRONG_INPUTS = {
    "C not transposed": (Slot.COMB, lambda comb: comb.mT),
    "C in bf16": (Slot.COMB, lambda comb: comb.bfloat16().float()),
    "fn in bf16": (Slot.FN, lambda fn: fn.bfloat16().float()),
    "RMS over H": (Slot.SCALE, lambda scale: scale / 2),
    "no norm weight": (Slot.NORM_WEIGHT, torch.ones_like),
}


def _passes(spec, inputs, outputs):
    return all(verdict.passed for verdict in judge(spec, inputs, outputs))


@pytest.fixture(params=DType)
def problem(request):
    spec = Spec(OPS["MhcPostPreNorm"], Size(4, 64, request.param), DISTINCT_RECIPE)
    return spec, make_inputs(spec, (9,))


@pytest.mark.parametrize("fault", WRONG_INPUTS)
def test_a_misread_input(problem, fault):
    (spec, inputs), (slot, change) = problem, WRONG_INPUTS[fault]
    outputs = reference.run(spec.op, spec.recipe, inputs | {slot: change(inputs[slot])})
    assert not _passes(spec, inputs, outputs)


@pytest.mark.parametrize(
    "wrong", [{"sinkhorn_iters": 4}, {"pre_eps": 2e-2}, {"sinkhorn_eps": 0.0}, {"post_eps": 3e-3}]
)
def test_a_wrong_recipe(problem, wrong):
    spec, inputs = problem
    assert not _passes(spec, inputs, reference.run(spec.op, replace(spec.recipe, **wrong), inputs))


def test_one_nan_in_any_output(problem):
    spec, inputs = problem
    for slot in spec.op.outputs:
        outputs = reference.run(spec.op, spec.recipe, inputs)
        assert _passes(spec, inputs, outputs)
        outputs[slot].view(-1)[-1] = torch.nan
        assert not _passes(spec, inputs, outputs)
