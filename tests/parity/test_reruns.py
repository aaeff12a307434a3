"""A model that is run in a wider precision gives what its converted copy gives."""

import pytest
import torch
from torch.nn import functional

from mhc_export.parity import reruns

PRODUCTS = {
    "linear": lambda x, w: functional.linear(x, w[0], w[1, :, 0]),
    "matmul": lambda x, w: x @ w[0].T.contiguous(),
    "batched": lambda x, w: torch.bmm(x, w.mT),
    "scaled": lambda x, w: torch.addmm(w[1, :, 0], x[0], w[0].T, beta=2, alpha=3),
}


@pytest.mark.parametrize("wide", [torch.float32, torch.float64])
@pytest.mark.parametrize("product", PRODUCTS)
def test_large_weights_are_widened_in_blocks(product, wide, monkeypatch):
    monkeypatch.setattr(reruns, "BAND", 200)
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(2, n, 30, generator=generator).bfloat16() for n in (5, 47))
    with reruns.Widened([torch.bfloat16], wide):
        got = PRODUCTS[product](x, weight)
    torch.testing.assert_close(got, PRODUCTS[product](x.to(wide), weight.to(wide)))


@pytest.mark.parametrize(("batch", "heads", "products"), [(2, 1, 2), (2, 3, 6), (1, 1, 6)])
def test_keys_that_all_heads_share_are_not_repeated(batch, heads, products):
    torch.manual_seed(0)
    queries, keys = torch.randn(2, 3, 5, 8), torch.randn(batch, heads, 7, 8).expand(-1, 3, -1, -1)
    with torch.profiler.profile(record_shapes=True) as profile, reruns.UnrepeatedKeys():
        got = torch.matmul(queries, keys.mT)
    torch.testing.assert_close(got, queries @ keys.mT)
    assert {e.input_shapes[1][0] for e in profile.events() if e.name == "aten::bmm"} == {products}
