"""The whole-model check fails on faults, and not on the ties of a correct model."""

import onnx_ir as ir
import pytest
import torch
from torch import nn

from mhc_export import export
from mhc_export.loading import trace
from mhc_export.onnx import storage
from mhc_export.options import LoadOptions
from mhc_export.parity.oracle import Oracle, Outcome
from mhc_export.parity.whole import check_whole
from tests.checkpoint.saved_models import Function

X = torch.randn(4, 25, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("dtype", "converted", "factor"),
    [(torch.float32, None, 1.001), (torch.bfloat16, None, 1.01), (torch.float32, "bf16", 1.5)],
)
def test_a_changed_weight_fails(dtype, converted, factor, tmp_path):
    torch.manual_seed(0)
    model, options = nn.Linear(8, 8).to(dtype), LoadOptions(dtype=converted)
    path = export(model, X.to(dtype), tmp_path / "model.onnx", options).path
    file = storage.load(path)
    weight = file.graph.initializers["weight"]
    values = weight.const_value.numpy()
    weight.const_value = ir.tensor((values.astype("f") * factor).astype(values.dtype))
    storage.save(file, path)
    whole = check_whole(trace(model, X.to(dtype), options), path)
    assert not whole.passed
    assert "would need a tolerance of" in whole.lines()[1]


def routed(self, x):
    return x.gather(-1, x[..., :4].argmax(-1, keepdim=True) + 4).expand_as(x)


@pytest.mark.parametrize(
    ("gap", "change", "outcome"),
    [
        (1e-6, lambda other: other, Outcome.PASSED),
        (0.1, lambda other: other, Outcome.FAILED),
        (1e-6, lambda other: torch.nan, Outcome.FAILED),
    ],
)
def test_only_a_near_tie_excuses_another_route(gap, change, outcome):
    x = X.clone()
    x[0, 0, :4] = torch.tensor([3, 3 - gap, 0, 0])
    oracle = Oracle(trace(Function(routed), x), ())
    expected = oracle.expected([x])
    got = expected[0].clone()
    got[0, 0] = change(x[0, 0, 5])
    assert oracle.judge([x], expected, [got])[0] is outcome
