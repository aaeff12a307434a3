"""Operators that onnxscript gets wrong or ties to one size. tools/check_operators has the rest."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

from mhc_export.errors import InputError
from mhc_export.options import Range
from mhc_export.trees import tensors_in
from testkit.translating import SizeRefused, Translated, assert_same

TABLE = torch.randn(1, 4, 14, generator=torch.Generator().manual_seed(0))
LENGTHS = (*range(1, 70), 149, 150, 151, 200)


def padded(x):
    seq = x.shape[1]
    return F.pad(x, (0, 0, 0, -seq % 8)).unflatten(1, (-1, 8)).cumsum(2).flatten(1, 2)[:, :seq]


def resized(x, mode, **settings):
    return F.interpolate(x.mT[:, None], mode=mode, **settings)


def large_integers(x):
    a = (x * 1000).long() * 1_000_003
    return a.div(7, rounding_mode="floor"), a.div(-7, rounding_mode="trunc"), a // 5, (a % 9) ** 19


def tenths(x):
    whole = (x * 5).round()
    return whole // 0.1, whole % 0.1, whole.div(-0.3, rounding_mode="floor")


def means_by_group(x):
    groups = (torch.arange(x.shape[1]) % 3)[:, None].expand_as(x)
    return x.new_ones(x.shape[0], 4, 4).scatter_reduce(1, groups, x, "mean", include_self=False)


def filled(x):
    y = x.clone()
    y.copy_(x[0, 0])
    return y


def normed(layer):
    layer = weight_norm(layer)
    for weight in layer.parameters():
        nn.init.normal_(weight)
    return layer


FUNCTIONS = {
    "nearest": lambda x: F.interpolate(TABLE, size=x.shape[1]),
    "nearest-exact": lambda x: F.interpolate(TABLE, size=x.shape[1], mode="nearest-exact"),
    "nearest by factor": partial(resized, mode="nearest", scale_factor=(1.5, 0.7)),
    "bilinear": partial(resized, mode="bilinear", size=(1, 9)),
    "bilinear by factor": partial(resized, mode="bilinear", scale_factor=(1.1, 0.7)),
    "bilinear doubled": partial(resized, mode="bilinear", scale_factor=2, align_corners=True),
    "bicubic by factor": partial(resized, mode="bicubic", scale_factor=(1.3, 0.7)),
    "padded to 8": padded,
    "circular pad": lambda x: F.pad(x.mT, (2, 1), "circular"),
    "last 150": lambda x: x + x[:, -150:].mean(1, keepdim=True),
    "last 5, projected": lambda x: F.linear(x[:, -5:], TABLE[0].T).flatten(0, 1),
    "first 20": lambda x: x[:, :20].reshape(-1, 4) * 2,
    "max pool": lambda x: F.max_pool1d(x.mT, 2),
    "max pool, rounded up": lambda x: F.max_pool1d(x.mT, 3, 2, 1, ceil_mode=True),
    "adaptive pool": lambda x: F.adaptive_avg_pool1d(x.mT, 5),
    "adaptive pool, fixed": lambda x: (
        F.adaptive_avg_pool1d(x, 3) + F.adaptive_avg_pool1d(x, 2)[..., :1]
    ),
    "divisor": lambda x: F.avg_pool2d(x, 2, divisor_override=3),
    "batch statistics": lambda x: F.batch_norm(x.mT, torch.zeros(4), torch.ones(4), training=True),
    "large integers": large_integers,
    "rounded to fp8": lambda x: x.to(torch.float8_e4m3fn).float(),
    "tenths": tenths,
    "atan2": lambda x: torch.atan2(x.round(), x.flip(1).round()),
    "logcumsumexp": lambda x: (x * 200).masked_fill(x > 1, -math.inf).logcumsumexp(1),
    "cumprod": lambda x: x.tanh().cumprod(1),
    "scattered mean": means_by_group,
    "broadcast copy": filled,
    "rolled by half": lambda x: x.roll(x.shape[1] // 2, 1),
    "sampled frames": lambda x: torch.linspace(0, x.shape[1] - 1, 7, dtype=torch.int64),
}
LAYERS = {
    "LSTM": lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True),
    "GRU": lambda: nn.GRU(4, 6, bias=False),
    "RNN": lambda: nn.RNN(4, 6, nonlinearity="relu", batch_first=True),
    "1-D weight norm": lambda: normed(nn.LayerNorm(4)),
    "2-D weight norm": lambda: normed(nn.Linear(4, 3)),
}


def translated(function):
    return Translated(function, [torch.randn(2, 12, 4)], [("batch", "seq", 4)])


@pytest.mark.parametrize("name", [*FUNCTIONS, *LAYERS])
def test_right_at_every_length(name):
    torch.manual_seed(0)
    function = FUNCTIONS.get(name) or LAYERS[name]().eval()
    file = translated(function)
    needs_two = name in ("circular pad", "max pool", "divisor")  # PyTorch fails on one token
    assert file.ranges["seq"] == Range(3 if "by factor" in name else 2 if needs_two else 1)
    for seq in filter(file.ranges["seq"].holds, LENGTHS):
        x = torch.randn(3, seq, 4)
        assert_same(file(x), list(tensors_in(function(x)).values()))


def test_an_lstm_with_projections_is_unrolled():
    layer = nn.LSTM(4, 6, proj_size=3, batch_first=True).eval()
    x = torch.randn(3, 4, 4)
    file = Translated(layer, [x[:2]], [("batch", "seq", 4)])
    assert_same(file(x), list(tensors_in(layer(x)).values()))


@pytest.mark.parametrize("name", ["padded to 8", "last 150", "max pool, rounded up"])
def test_conditions_that_always_hold_are_not_shown(name):
    assert translated(FUNCTIONS[name]).conditions == []


@pytest.mark.parametrize(
    ("function", "valid"),
    [
        (lambda x: x[:, ::4].squeeze(1), lambda seq: seq > 4),
        (lambda x: x[:, ::16] + x, lambda seq: seq <= 16),
        (lambda x: x[:, -5:].reshape(x.shape[0], 20), lambda seq: seq >= 5),
        (lambda x: x * 2 if x[:, -20:].shape[1] < 20 else x, lambda seq: seq < 20),
        (
            partial(resized, mode="bilinear", scale_factor=0.5, antialias=True),
            lambda n: n % 2 == 0 and n > 2,
        ),
    ],
)
def test_a_size_that_changes_the_result_is_still_guarded(function, valid):
    file = translated(function)
    for seq in range(2, 30):
        x = torch.randn(2, seq, 4)
        if valid(seq):
            assert_same(file(x), [function(x)])
        else:
            with pytest.raises(SizeRefused):
                file(x)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.special.log_ndtr, "special_log_ndtr"),
        (lambda x: F.avg_pool2d(x, 3, ceil_mode=True, divisor_override=2), "avg_pool2d"),
        (lambda x: x.histc(), "histc"),
        (torch.lgamma, "lgamma"),
    ],
)
def test_what_has_no_right_form_is_refused_by_name(function, name):
    with pytest.raises(InputError, match=name):
        translated(function)
