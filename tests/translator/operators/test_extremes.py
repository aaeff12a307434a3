"""Maxima, minima and sorts treat NaN as PyTorch does."""

import math

import pytest
import torch
from torch.nn import functional as F

from mhc_export.trees import tensors_in
from testkit.translating import Translated, assert_same

SHAPE = (2, 6, 20)


def extremes(x):
    groups = (torch.arange(20) // 3).expand(x.shape)
    return [
        *(x.amax(-1), x.amin((0, 2), True), x.amax(), x.max(), x.min(), x.aminmax(dim=1)),
        *(x.max(1), x.min(-1, True), x.argmax(-1), x.argmin(1, True), x.argmin(), x[0, 0, 0].max()),
        *(x.norm(math.inf, dim=-1), x.norm(-math.inf, dim=1), x.sign(), x.clamp(-0.5, 0.5)),
        *(torch.maximum(x, x.flip(1)), torch.minimum(x, x.flip(1)), x.relu()),
        *(F.max_pool1d(x, 2), F.max_pool2d(x, 3, 2, 1), F.max_pool3d(x[None], 2)),
        *(F.adaptive_max_pool1d(x, 2), F.adaptive_max_pool2d(x, 1)),
        F.max_pool2d(x, (1, 2), return_indices=True),
        *(x.sort(stable=True), x.sort(dim=1, descending=True, stable=True)),
        *(x.topk(3).values, x.topk(1, 1).values, x.topk(4, largest=False).values),
        *(torch.zeros_like(x).scatter_reduce(2, groups, x, how) for how in ("amax", "amin")),
        (x - x.max(-1, keepdim=True).values).softmax(-1),
        (x - x.amax(-1, keepdim=True)).softmax(1),
    ]


@pytest.fixture(scope="module")
def file():
    return Translated(extremes, [torch.randn(SHAPE)], [SHAPE])


@pytest.mark.parametrize("seed", range(12))
def test_nan_and_infinities_at_random_places(file, seed):
    torch.manual_seed(seed)
    x = torch.randn(SHAPE)
    for odd in (math.inf, -math.inf, math.nan):
        x[..., seed % 2 :: 2][torch.rand(2, 6, 10) < seed / 60] = odd
    assert_same(file(x), list(tensors_in(extremes(x)).values()))


def test_the_shift_of_a_softmax_is_not_searched_for_nan():
    def attention(x):
        return (x - x.max(dim=-1, keepdim=True).values).softmax(-1)

    file = Translated(attention, [torch.randn(SHAPE)], [SHAPE])
    assert "IsNaN" not in {node.op_type for node in file.model.graph}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits(dtype):
    def narrow(x):
        x = x.to(dtype)
        values = (x.amax(-1), x.min(1).values, x.topk(2).values, F.max_pool1d(x, 2))
        return [*(value.float() for value in values), x.argmin(-1)]

    x = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    file = Translated(narrow, [x], [SHAPE])
    x[0, 2, 7] = math.nan
    assert_same(file(x), narrow(x), tolerance=0)
