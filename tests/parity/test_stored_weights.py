"""A weight must equal the model's bit for bit. A result computed from weights may round apart."""

import pytest
import torch
from torch import nn

from mhc_export.capture.rewrite import capture
from mhc_export.model_loader import trace
from mhc_export.parity.stored_weights import check_weights
from mhc_export.translator.convert import convert
from mhc_export.weights.weight_layout import origin
from tests.parity import spoiling as spoil


class Inverting(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.bias = nn.Parameter(torch.randn(8, 8) / 3), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x @ torch.linalg.matrix_exp(-self.w) + self.bias


@pytest.fixture(scope="module")
def captured():
    torch.manual_seed(0)
    traced = trace(Inverting(), torch.randn(3, 8))
    return traced, capture(traced.program)


@pytest.mark.parametrize(
    ("weight", "change", "passes"),
    [("w.folded_0", 1e-6, True), ("w.folded_0", 1e-3, False), ("bias", 1e-6, False)],
)
def test_only_a_folded_result_may_differ_by_rounding(captured, weight, change, passes):
    file, fresh = convert(*captured), convert(*captured)
    spoil.weight(weight, factor=1 + change)(file)
    check = check_weights(file, fresh, captured[1])
    assert [origin(name)[0] for name in check.recomputed] == [weight] * passes
    assert (check.failure is None) is passes
