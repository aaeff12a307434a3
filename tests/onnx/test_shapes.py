"""At any size a file is right, or fails in the runtime."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime.capi import onnxruntime_pybind11_state as failures
from torch import nn

from mhc_export import export
from mhc_export.options import Range
from tests.checkpoint.saved_models import Function
from tests.onnx.running import assert_close, first_output, session

REFUSED = (failures.Fail, failures.RuntimeException, failures.InvalidArgument)


def masked(self, x):
    length = x.shape[1]
    scores = (x @ x.mT).masked_fill(self.mask[:length, :length] == 0, -torch.inf)
    return scores.softmax(-1) @ x


def positions(self, x):
    return x + self.table(torch.arange(x.shape[1]))


def chunked(self, x):
    return torch.cat([chunk.cumsum(1) for chunk in x.split(8, 1)], 1)


def branch(condition):
    return Function(lambda self, x: x * 2 if condition(*x.shape[:2]) else x + 1)


def with_mask(length):
    model = Function(masked)
    model.register_buffer("mask", torch.ones(length, length).tril())
    return model


# For an example of 3 × 12 tokens: the model, its range of seq, and the other conditions.
CASES = {
    "longer mask": (with_mask(20), Range(1, 20), []),
    "full mask": (with_mask(12), Range(1, 12), []),
    "positions": (Function(positions, table=nn.Embedding(17, 4)), Range(1, 17), []),
    "chunks": (Function(chunked), Range(10, 16), []),
    "threshold": (branch(lambda batch, seq: seq > 10), Range(11), []),
    "decode step": (branch(lambda batch, seq: seq == 1), Range(2), []),
    "one size": (branch(lambda batch, seq: seq == 9), Range(1), ["seq != 9"]),
    "multiple": (branch(lambda batch, seq: seq % 3 == 0), Range(3), ["Mod(seq, 3) == 0"]),
    "two axes": (branch(lambda batch, seq: batch < seq), Range(3), ["batch < seq"]),
}


@pytest.mark.parametrize("case", CASES)
def test_right_inside_the_printed_limits_and_refused_outside(case, tmp_path):
    model, valid, conditions = CASES[case]
    report = export(model, torch.randn(3, 12, 4), tmp_path / "model.onnx")
    assert (report.ranges["seq"], list(report.conditions)) == (valid, conditions)
    assert f"seq {valid}" in "\n".join(report.lines())
    opened = session(report.path)

    for batch in (1, 4):
        for seq in range(1, 23):
            x, names = torch.randn(batch, seq, 4), {"batch": batch, "seq": seq, "Mod": int.__mod__}
            if valid.holds(seq) and all(eval(condition, names) for condition in conditions):
                assert_close(first_output(opened, x), model(x))
            else:
                with pytest.raises(REFUSED, match="mhc-export: this file needs"):
                    first_output(opened, x)


@pytest.fixture(scope="module")
def two_inputs(tmp_path_factory):
    class Model(nn.Module):
        def forward(self, x, y):
            return x + y

    path = tmp_path_factory.mktemp("two") / "model.onnx"
    return session(export(Model(), tuple(torch.randn(2, 3, 12, 4)), path).path)


@given(st.integers(1, 3), st.integers(1, 3))
def test_axes_of_one_name_must_agree(two_inputs, first, second):
    x, y = torch.randn(2, first, 4), torch.randn(2, second, 4)
    if first == second:
        assert_close(first_output(two_inputs, x, y), x + y)
    else:
        with pytest.raises(REFUSED, match="axis 1 of y to equal seq of x"):
            first_output(two_inputs, x, y)
