"""Each exportable form against the code of transformers that it stands in for."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek
from transformers.models.glm5_next import modeling_glm5_next as glm
from transformers.models.hy_v4 import modeling_hy_v4 as hy

from mhc_export.errors import UnavailableError
from mhc_export.hf import experts, linear_attention, patches, rotary, selection, shared_keys
from mhc_export.hf.patches import exportable
from testkit import tiny_hf

SEEDS = st.integers(0, 1000)


def counts_of(seed, total):
    """Seeds torch too. Padding falls anywhere."""
    torch.manual_seed(seed)
    return torch.nn.functional.pad((torch.rand(3, total) > 0.3).cumsum(1), (1, 0))


@given(SEEDS, st.integers(0, 9), st.integers(1, 14), st.integers(1, 5), st.integers(0, 1))
def test_compression_groups(seed, past, length, rate, overlap):
    counts, states = counts_of(seed, past + length), torch.randn(3, length, 2)
    tail = torch.randn(3, (1 + overlap) * rate, 2) if past else None
    torch.testing.assert_close(
        selection.prepare_compression_groups(states, counts, rate, overlap, tail),
        deepseek.prepare_compression_groups(states, counts, rate, overlap, tail),
    )
    torch.testing.assert_close(
        selection.prepare_indexer_keys(states, counts), hy.prepare_indexer_keys(states, counts)
    )


@given(SEEDS, st.integers(0, 9), st.integers(1, 14), st.integers(1, 4), st.booleans())
def test_selected_tokens(seed, past, length, rate, with_tail):
    total, budget = past + length, 2 * rate
    counts = counts_of(seed, total)
    scores = torch.randn(3, length, -(-total // rate))
    if rate == 1:
        stock = hy.select_indexer_tokens(scores, counts, budget)
        ours = selection.select_indexer_tokens(scores, counts, budget)
    else:
        stock = glm.select_compression_indices(scores, counts, budget, rate, with_tail)
        ours = selection.select_compression_indices(scores, counts, budget, rate, with_tail)
    assert torch.equal(
        selection.build_selection_mask(ours, total), deepseek.build_selection_mask(stock, total)
    )


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("length", [1, 64, 65, 130])
def test_linear_attention(length, normed):
    torch.manual_seed(length)
    query, key, value, decay = torch.randn(4, 2, length, 3, 4)
    given = (query, key / 4, value, -decay.sigmoid(), torch.rand(2, length, 3))
    options = {
        "initial_state": torch.randn(2, 3, 4, 4) if length % 2 else None,
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": normed,
    }
    torch.testing.assert_close(
        linear_attention.delta_attention(*given, **options),
        glm.chunk_kimi_delta_attention(*given, **options),
    )


@given(SEEDS, st.integers(1, 5), st.integers(1, 9))
def test_attention_with_sinks(seed, length, total):
    torch.manual_seed(seed)
    module = SimpleNamespace(sinks=torch.randn(3), num_key_value_groups=3, training=False)
    mask = (torch.rand(2, 1, length, total) < 0.5) * torch.finfo().min  # hides whole rows too
    given = (module, torch.randn(2, 3, length, 4), *torch.randn(2, 2, 1, total, 4), mask, 0.4)
    torch.testing.assert_close(
        shared_keys.attention(*given), deepseek.eager_attention_forward(*given)
    )


def test_rotated_pairs():
    x = torch.randn(2, 3, 8)
    assert torch.equal(rotary.rotate_pairs(x), deepseek.rotate_half(x))


def test_experts_with_biases_and_transposed_weights():
    torch.manual_seed(0)
    config = transformers.GptOssConfig(
        hidden_size=8, intermediate_size=6, num_local_experts=5, experts_implementation="eager"
    )
    module = transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts(config)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    weights, chosen = torch.rand(7, 5).topk(2)
    given = (torch.randn(7, 8), chosen, weights)
    torch.testing.assert_close(experts.mixture(module, *given), module(*given))


def test_nothing_stays_patched_after_a_failure():
    model = tiny_hf.hy_v4()
    before = (dict(vars(hy)), hy.HYV4Attention.expand_kv)
    with pytest.raises(KeyboardInterrupt), exportable(model):
        assert hy.select_indexer_tokens is selection.select_indexer_tokens
        raise KeyboardInterrupt
    assert (vars(hy), hy.HYV4Attention.expand_kv) == before
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("name", patches.FUNCTIONS)
def test_every_substitute_fits_the_installed_transformers(name):
    home = import_module(f"transformers.models.{name}.modeling_{name}")
    before = dict(vars(home))
    with exportable(type("Part", (torch.nn.Module,), {"__module__": home.__name__})()):
        assert vars(home) != before


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda scores, budget, deterministic=False, smallest=False: 0, "takes .*smallest"),
        (lambda scores, budget, deterministic=True: 0, "has deterministic=True"),
        (None, "is missing"),
    ],
)
def test_a_changed_function_stops_the_export(changed, message, monkeypatch):
    model = tiny_hf.deepseek_v4(1)
    monkeypatch.setattr(deepseek, "select_topk_indices", changed)
    with pytest.raises(UnavailableError, match=f"select_topk_indices {message}"), exportable(model):
        pass
