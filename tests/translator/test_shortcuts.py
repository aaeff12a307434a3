"""The clean-up leaves few nodes, and the same results."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mhc_export.translator import lowering
from testkit.translating import Translated, assert_same
from tests.checkpoint.saved_models import Function

AXES = [("batch", "seq", 8)]


def kinds(function):
    """The nodes of `function` but for its guards, once it has been compared at another size."""
    file = Translated(function, [torch.randn(2, 12, 8)], AXES)
    x = torch.randn(3, 5, 8)
    assert_same(file(x), [function(x)])
    return Counter(n.op_type for n in file.model.graph if n.name.startswith("node_"))


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.sin().view(*x.shape[:2], 2, 4)[..., None].flatten(-2), "Reshape Sin"),
        (lambda x: x.sin().reshape(x.shape[0] * x.shape[1], 8), "Reshape Sin"),
        (lambda x: (x[None][:, :, None] * 1.0).sin(), "Unsqueeze Sin"),
        (lambda x: x.sin()[..., :1].expand_as(x), "Sin Slice Expand"),
        (lambda x: x.half().float().half().float(), "Cast Cast"),
        (lambda x: x[:, torch.tensor([[0, -1]])], "Gather"),
        (rms_norm, "Pow ReduceMean Add Sqrt Div"),
        (lambda x: torch.arange(x.shape[1]) + x.shape[0], "Shape Squeeze " * 2 + "Add Range"),
    ],
)
def test_what_is_left(function, expected):
    assert kinds(function) == Counter(expected.split())


def test_a_constant_made_in_forward_needs_no_second_trace(monkeypatch):
    monkeypatch.delattr(lowering, "made_functional")
    assert kinds(lambda x: x * torch.tensor(2.0)) == {"Mul": 1}


def test_a_weight_of_one_is_not_taken_for_a_constant():
    model = Function(lambda self, x: x * self.gain, gain=nn.Parameter(torch.ones(())))
    assert kinds(model) == {"Mul": 1}


STEPS = [
    lambda x: x.unsqueeze(1),
    lambda x: x.unsqueeze(-1),
    lambda x: x.flatten(0, min(1, x.ndim - 1)),
    lambda x: x.flatten(-min(2, x.ndim)),
    lambda x: x.transpose(0, -1),
    lambda x: x.transpose(-1, -min(2, x.ndim)),
    lambda x: x.reshape(-1, x.shape[-1]),
    lambda x: x[None].expand(2, *x.shape),
    lambda x: x + torch.arange(x.shape[-1] + 3 - 1)[2:],
    lambda x: x.repeat_interleave(2, -1),
]


@given(st.lists(st.sampled_from(STEPS), min_size=2, max_size=6))
def test_any_chain_of_views_keeps_its_result(steps):
    def chain(x):
        for step in steps:
            x = step(x)
        return x + 1

    kinds(chain)
