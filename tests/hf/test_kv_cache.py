"""The caches and masks that a step of generation is checked on."""

from functools import partial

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


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "hy_v4"])
def test_padding_on_the_left_is_computed_as_a_first_token(family):
    """It attends to itself. Attention over nothing would leave its numbers to rounding."""
    build = tiny_hf.FAMILIES.get(family, partial(tiny_hf.decoder, family))
    loaded = with_cache(model := build(), {})
    tokens, mask, *cache = loaded.sample({"batch": 2, "seq": 6, "total": 1})
    assert mask[1].tolist() == [0, 0, 0, 1, 1, 1]
    alone = model(tokens[1, :3, None]).logits[:, 0]
    torch.testing.assert_close(loaded.run(tokens, mask, *cache)[0][1, :3], alone)


def test_a_model_that_counts_places_by_itself_refuses_a_hole():
    loaded = with_cache(tiny_hf.decoder("mpt", depth=1), {})
    tokens, mask, *cache = loaded.sample({"batch": 3, "seq": 4, "total": 14})
    loaded.run(tokens, mask, *cache)
    mask[0, 5] = 0
    with pytest.raises(IndexError):
        loaded.run(tokens, mask, *cache)
