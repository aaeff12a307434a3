"""Each signal against its definition."""

import math
from dataclasses import replace
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from mhc_export import reference
from mhc_export.diagnosis.readings import SiteReading, read_mhc
from mhc_export.diagnosis.report import SiteSignals, first_collapsed
from mhc_export.diagnosis.signals import Signals
from mhc_export.parity.cases import DISTINCT_RECIPE, make_inputs
from mhc_export.spec import SINKHORN, DType, Kind, Op, Size, Slot, Spec


def measured(*readings):
    signals = Signals()
    for reading in readings:
        signals(reading)
    (site,) = signals.results()
    return site


def of(streams, **gates):
    return SiteReading("site", "kind", streams, **gates)


@given(
    m=st.integers(2, 6),
    h=st.integers(3, 40),
    cut=st.integers(1, 8),
    offset=st.sampled_from([0, 1, 300]),
    seed=st.integers(0, 99),
)
def test_likeness_does_not_depend_on_the_batches(m, h, cut, offset, seed):
    streams = torch.randn(9, m, h, generator=torch.Generator().manual_seed(seed)) + offset
    site = measured(of(streams[:cut]), of(streams[cut:]))
    exact, pairs = streams.double(), list(combinations(range(m), 2))
    cosines = [torch.cosine_similarity(exact[:, i], exact[:, j]).mean().item() for i, j in pairs]
    pearsons = torch.stack([token.corrcoef() for token in exact]).mean(0)
    assert site.pair_cosines == approx(cosines, abs=1e-4)
    assert site.pair_pearsons == approx([pearsons[pair].item() for pair in pairs], abs=1e-4)
    assert site.cosine == approx(sum(cosines) / len(cosines), abs=1e-4)
    assert (site.tokens, site.peak) == (9, approx(streams.abs().max().item()))


def test_entropies_and_distances():
    streams = torch.eye(4)[None]
    one_rules, even = torch.eye(4)[0].view(1, 4, 1), torch.full((1, 4, 1), 0.3)
    site = measured(of(streams, pre=one_rules, post=even, comb=torch.eye(4)))
    assert (site.pre_entropy, site.post_entropy) == approx((0, 1), abs=1e-6)
    assert (site.from_identity, site.from_uniform) == approx((0, math.sqrt(3)))
    assert (site.from_doubly_stochastic, site.effective_streams) == approx((0, 4))
    assert measured(of(streams, comb=torch.full((4, 4), 0.3))).from_doubly_stochastic == approx(0.2)


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("mix", SINKHORN)
def test_fewer_rounds_are_what_the_op_would_compute(mix, transposed):
    recipe = replace(DISTINCT_RECIPE, sinkhorn_iters=7, transpose_comb=transposed)
    op = Op(Kind.PRE, mix)
    inputs = make_inputs(Spec(op, Size(3, 8, DType.FP32), recipe), (5,))
    outputs = reference.run(op, recipe, inputs)
    site = measured(read_mhc(of(inputs[Slot.RESIDUAL]), op, recipe, inputs | outputs))
    assert list(site.sinkhorn_errors) == [1, 2, 3, 5]
    for rounds, error in site.sinkhorn_errors.items():
        early = reference.run(op, replace(recipe, sinkhorn_iters=rounds), inputs)[Slot.COMB_OUT]
        assert error == approx((early - outputs[Slot.COMB_OUT]).abs().max().item(), abs=1e-5)


def test_tokens_of_zeros_do_not_hide_copies():
    streams = torch.cat([torch.ones(1, 4, 8), torch.zeros(9, 4, 8)])
    site = measured(of(streams))
    assert (site.tokens, site.cosine, site.differ) == (1, 1, False)


@pytest.mark.parametrize(
    ("cosines", "first"),
    [
        ([None, None, None], 0),  # None stands for copies
        ([None, 0.99, 0.97], 1),
        ([None, 0.99, 0.5], None),
        ([None, 0.99, 0.5, 0.96, 0.99], 3),
        ([0.5, 0.96, 0.95], None),
        ([0.5, None], 1),
        ([0.99, 0.99], 0),
    ],
)
def test_where_collapse_starts(cosines, first):
    sites = [SiteSignals("", "", 4, 1, c is not None, True, c or 1.0) for c in cosines]
    assert first_collapsed(sites) == first
