"""Only attention whose heads share both keys and mask becomes `SharedKeyAttention`."""

import pytest
import torch

from mhc_export.capture.rewrite import capture
from mhc_export.fusion import shared_keys
from mhc_export.model_loader import trace
from mhc_export.translator.convert import convert
from tests.checkpoint.saved_models import Function

HEADS = 3


@pytest.mark.parametrize("change", [None, "mask", "values", "axis", "width"])
def test_any_other_attention_is_left(change):
    def forward(self, x):
        batch, tokens, width = x.shape
        queries = torch.stack([x.sin(), x.cos(), x.tanh()], 1)
        mask = (queries if change == "mask" else x[:, None]) @ x[:, None].mT
        scores = queries.reshape(batch, HEADS * tokens, width) @ x.mT
        scores = scores.view(batch, HEADS, tokens, tokens) + mask + queries[0, :, None, :, 0]
        weights = scores.softmax(2 if change == "axis" else 3).view(batch, HEADS * tokens, tokens)
        return (weights @ (-x if change == "values" else x)).view(queries.shape)

    traced = trace(Function(forward), torch.randn(2, 5, 24 if change == "width" else 32))
    assert shared_keys.fuse(convert(traced, capture(traced.program))) == (change is None)
