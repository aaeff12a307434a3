"""The caches and masks that a step of generation is checked on."""

import pytest
import torch

from mhc_export.hf.cache_layout import layout, own_cache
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


@pytest.mark.parametrize("family", tiny_hf.FAMILIES)
def test_each_family_gets_its_own_states_and_masks_with_holes(family):
    model = tiny_hf.FAMILIES[family](hc_sinkhorn_iters=1)
    own = own_cache(model)
    _, mask, *cache = with_cache(model, {}).sample({"batch": 3, "seq": 4, "total": 44})
    assert [row.diff().eq(-1).any().item() and row.diff().eq(1).any().item() for row in mask] == [
        False,
        True,
        True,
    ]
    for entry, drawn in zip(layout(model, own), cache, strict=True):
        width = drawn.shape[-1]
        rows, real = drawn.reshape(-1, 1, width), own[entry.layer, entry.part].reshape(-1, width)
        near = ((rows - real).abs() <= 0.6 * real.abs()).all(-1).any(-1)
        assert drawn.any() and (near | ~rows.flatten(1).any(1)).all(), entry.name


def test_a_model_that_counts_places_by_itself_refuses_a_hole():
    loaded = with_cache(tiny_hf.decoder("mpt", depth=1), {})
    tokens, mask, *cache = loaded.sample({"batch": 3, "seq": 4, "total": 14})
    loaded.run(tokens, mask, *cache)
    mask[0, 5] = 0
    with pytest.raises(IndexError):
        loaded.run(tokens, mask, *cache)
