"""Finding the tensors that pass 2³¹ elements."""

import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mhc_export.onnx.volumes import LIMIT, Volumes


def volumes(**shapes):
    return Volumes(ir.val(name, ir.DataType.FLOAT, shape) for name, shape in shapes.items())


@given(st.integers(1, 64), st.integers(1, 200_000), st.integers(1, 128))
def test_the_longest_length_is_the_last_one_that_fits(batch, words, heads):
    found = volumes(logits=["batch", "seq", words], scores=["batch", heads, "seq", "(seq + 3)//4"])
    n = found.longest(lambda seq: {"batch": batch, "seq": seq}, 1 << 20)
    fits = [batch * seq * max(words, heads * -(-seq // 4)) < LIMIT for seq in (n, n + 1)]
    assert fits == [True, False]


@pytest.mark.parametrize("axis", [None, "unknown", "9**9**9**9", "(" * 5000, "n//0", "not an axis"])
def test_an_axis_that_cannot_be_evaluated_counts_as_one(axis):
    assert volumes(x=[axis, LIMIT - 1]).too_large({"n": 5}) is None
    assert "'x'" in volumes(x=[axis, LIMIT]).too_large({"n": 5})
