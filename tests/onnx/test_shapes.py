"""At any size a file is right, or fails in the runtime."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime.capi import onnxruntime_pybind11_state as failures
from torch import nn

from mhc_export import InputError, MismatchError, UnavailableError, export, verify
from mhc_export.onnx import storage
from mhc_export.options import LoadOptions, Range
from mhc_export.sizes.contract import KEY, read_contract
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


def agrees_or_refuses(path, model, sizes):
    """The sizes that the file takes. It must be right at them, and name a guard at the others."""
    opened, taken = session(path), set()
    for shape in sizes:
        x = torch.randn(*shape, 4)
        try:
            got = first_output(opened, x)
        except REFUSED as error:
            assert "mhc-export: this file needs" in str(error)
        else:
            assert_close(got, model(x))
            taken.add(shape)
    return taken


GRID = [(batch, seq) for batch in (1, 2, 17) for seq in (1, 2, 3, 100, 101)]
# Each model, and the sizes at which it does what it does for an example of 3 × 12 tokens.
AT_ONE = {
    "one long row": (
        lambda x: x + 1 if x.shape[0] == 1 and x.shape[1] > 100 else x * 2,
        lambda batch, seq: batch > 1 or seq <= 100,
    ),
    "many single tokens": (
        lambda x: x + 1 if x.shape[1] == 1 and x.shape[0] > 16 else x * 2,
        lambda batch, seq: seq > 1 or batch <= 16,
    ),
    "both": (
        lambda x: x + 1 if x.shape[:2] == (1, 1) else x * 2,
        lambda batch, seq: (batch, seq) != (1, 1),
    ),
    "a product": (
        lambda x: x * 2 if x.shape[0] * x.shape[1] > 3 else x + 1,
        lambda batch, seq: batch * seq > 3,
    ),
    "a shortcut": (lambda x: x.cumsum(1) if x.shape[1] > 1 else x, lambda batch, seq: True),
    "a truth value": (lambda x: x * 2 if x.shape[1] - 1 else x, lambda batch, seq: seq > 1),
    "a number": (
        lambda x: x * len(range(torch.sym_min(x.shape[0], 2))),
        lambda batch, seq: batch > 1,
    ),
    "squeeze": (lambda x: x.squeeze(1).sum(1), lambda batch, seq: seq > 1),
    "first two": (lambda x: x[:, :2].flatten(1), lambda batch, seq: seq > 1),
    "a shift": (lambda x: torch.cat([x[:, :1], x[:, :-1]], 1), lambda batch, seq: True),
}


@pytest.mark.parametrize("case", AT_ONE)
def test_a_size_of_one_is_taken_exactly_where_the_graph_holds(case, tmp_path):
    function, holds = AT_ONE[case]
    model = Function(lambda self, x: function(x))
    report = export(model, torch.randn(3, 12, 4), tmp_path / "model.onnx")
    assert agrees_or_refuses(report.path, model, GRID) == {s for s in GRID if holds(*s)}
    stored = read_contract(storage.load(report.path).metadata_props)
    assert all(stored.allows({"batch": b, "seq": s}) == holds(b, s) for b, s in GRID)


def test_a_mismatch_at_a_size_of_one_is_an_error(tmp_path):
    def forward(self, x):
        return x + (0 if torch.compiler.is_exporting() else x.shape[1] == 1)

    with pytest.raises(MismatchError, match="seq=1: failed"):
        export(Function(forward), torch.randn(3, 12, 4), tmp_path / "model.onnx")


def test_an_axis_that_was_compared_at_one_size_only_does_not_pass(tmp_path):
    def forward(self, x):
        assert torch.compiler.is_exporting() or x.shape[1] == 12
        return x + 1

    with pytest.raises(UnavailableError, match=r"two sizes, but only .*seq=12 could be"):
        export(Function(forward), torch.randn(3, 12, 4), tmp_path / "model.onnx")


def test_an_axis_with_few_valid_sizes_is_compared_at_a_second(tmp_path):
    model = Function(lambda self, x: x.unflatten(1, (-1, 3000)).sum(2))
    report = export(model, torch.randn(3, 6000, 4), tmp_path / "model.onnx")
    assert len({run.sizes["seq"] for run in report.whole.runs}) > 1


def test_a_named_axis_that_the_code_fixes_is_refused_with_the_line(tmp_path):
    def forward(self, x):
        return sum(x[:, i] for i in range(x.shape[1]))

    options = LoadOptions(input_specs=("x:float32[batch,time,4]",))
    with pytest.raises(InputError, match=r"(?s)axis time of x.*test_shapes.py:\d+: return sum"):
        export(Function(forward), None, tmp_path / "model.onnx", options)


def test_verify_holds_a_file_to_the_axes_that_it_was_exported_with(tmp_path):
    model = Function(lambda self, x: x * 2 if x.shape[2] > 10 else x)
    options, x = LoadOptions(input_specs=("x:float32[n,3,width]",)), torch.randn(2, 3, 20)
    path = export(model, x, tmp_path / "model.onnx", options).path
    runs = verify(model, path, x).backends[0].whole.runs
    assert {11, 20} < {run.sizes["width"] for run in runs if run.outcome == "passed"}


def test_verify_finds_the_wrong_sizes_of_a_file_that_has_only_ranges(tmp_path):
    x, model = torch.randn(3, 12, 4), branch(lambda batch, seq: batch != 1 or seq <= 100)
    path = export(branch(lambda batch, seq: True), x, tmp_path / "model.onnx").path
    file = storage.load(path)
    del file.metadata_props[KEY]
    storage.save(file, path)
    assert not verify(model, path, x).passed
    assert verify(branch(lambda batch, seq: seq > 0), path, x).passed
