"""Bools, ints and floats that a model returns are outputs of its file."""

import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim

from mhc_export import LoadOptions, export, verify
from tests.onnx.running import session

X = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))


class Counts(nn.Module):
    def __init__(self, version=3):
        super().__init__()
        self.gain, self.version = nn.Parameter(torch.full((8,), 2.0)), version

    def forward(self, x):
        seq = x.shape[1]
        numbers = {"n": seq, "long": seq > 20, "half": seq / 2, "version": self.version}
        return numbers | {"y": x * self.gain, "note": None, "on": True, "top": x.max().item()}


@pytest.mark.parametrize("saved", [False, True])
def test_numbers_follow_the_tensors_at_any_size(saved, tmp_path):
    model, path = Counts(), tmp_path / "m.onnx"
    if saved:
        model = torch.export.export(model, (X,), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    assert export(model, X, path).whole.passed
    opened = session(path)
    names = [output.name for output in opened.get_outputs()]
    assert names == ["y", "n", "long", "half", "version", "on", "top"]
    for x in (X, torch.randn(3, 21, 8)):
        expected = Counts()(x)
        for name, got in zip(names[1:], opened.run(names[1:], {"x": x.numpy()}), strict=True):
            assert (got.item(), type(got.item())) == (expected[name], type(expected[name]))


def assert_verifies_without_numbers(path):
    file = onnx.load(path)
    del file.graph.output[1:]
    onnx.save(file, path)
    assert verify(Counts(), path, X).passed


def test_verify_compares_numbers_and_takes_a_file_from_before_them(tmp_path):
    path = tmp_path / "m.onnx"
    export(Counts(), X, path)
    assert not verify(Counts(version=4), path, X).passed
    assert_verifies_without_numbers(path)


def test_numbers_in_a_converted_model(tmp_path):
    assert export(Counts(), X, tmp_path / "m.onnx", LoadOptions(dtype="bf16")).whole.passed
    assert_verifies_without_numbers(tmp_path / "m.onnx")
