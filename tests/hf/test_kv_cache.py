"""The caches that a step of generation is checked on."""

import torch

from mhc_export.hf.cache_layout import own_cache
from mhc_export.hf.kv_cache import with_cache
from testkit import tiny_hf


def test_a_drawn_cache_resembles_the_models_own_and_repeats_no_token():
    model = tiny_hf.decoder(depth=1)
    real = own_cache(model)[0, "key"][0]
    _, mask, keys, _ = with_cache(model, {}).sample({"batch": 3, "seq": 2, "total": 42})
    assert keys.shape[2] == 40 and mask[:, 0].tolist() == [1, 0, 1]
    for row, first in zip(keys, mask.argmax(1), strict=True):
        torch.testing.assert_close(row[:, first], real[:, 0], rtol=0.5, atol=0)
        assert len(row[0].unique(dim=0)) == 40
