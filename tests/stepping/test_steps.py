"""`--kv-cache` for models that are not from transformers: steps equal the whole forward pass."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mhc_export import export
from mhc_export.errors import InputError
from mhc_export.model_loader import load, trace
from mhc_export.options import LoadOptions, Range
from mhc_export.parity.comparison import graph_agrees
from mhc_export.stepping import entry
from testkit.gpts import Gpt

CACHED = LoadOptions(kv_cache=True)
WORDS, WIDTH, CONTEXT = 20, 16, 40
IDS = torch.arange(21).view(3, 7) % WORDS


class Tiny(nn.Module):
    """Embeddings, a mixer that is given queries, keys and values [batch, 2, seq, 8], and a head."""

    def __init__(self, mix: Callable[..., Tensor]) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.mix, self.words = mix, nn.Embedding(WORDS, WIDTH)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WORDS)
        self.table = nn.Parameter(torch.randn(CONTEXT, 8))
        self.register_buffer("band", torch.ones(CONTEXT, CONTEXT).tril().triu(-30) > 0)

    def forward(self, ids: Tensor) -> Tensor:
        q, k, v = self.qkv(self.words(ids)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return self.head(self.mix(self, q, k, v, ids.shape[1]).transpose(1, 2).flatten(2))


fused = partial(F.scaled_dot_product_attention, is_causal=True)


def masked(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, fill: float = -math.inf) -> Tensor:
    return (q @ k.mT).masked_fill(~seen, fill).softmax(-1) @ v


def lower(n: int) -> Tensor:
    return torch.ones(n, n, dtype=torch.bool).tril()


def distance(n: int) -> Tensor:
    return torch.arange(n)[:, None] - torch.arange(n)


def grouped(m, q, k, v, n):
    return fused(q * m.table[:n], k[:, :1] * m.table[:n], v[:, :1], enable_gqa=True)


def capped_in_place(m, q, k, v, n):
    scores = torch.einsum("...jd,...id->...ij", k, q).tanh() * 5
    scores += torch.full((n, n), -math.inf).triu(1)
    return torch.einsum("bhjd,bhij->bhid", v, scores.softmax(-1))


def heads_in_the_batch(m, q, k, v, n):
    q, k, v = (t.flatten(0, 1) for t in (q, k, v))
    bias = torch.where(distance(n) >= 0, 0.0, -1e9)
    return (torch.baddbmm(bias, q + m.table[:n], k.mT).softmax(-1) @ v).unflatten(0, (-1, 2))


def complex_rotary(m, q, k, v, n):
    angles = torch.outer(torch.arange(n).float(), m.table[0, :4])
    turns = torch.polar(torch.ones_like(angles), angles)
    pairs = (torch.view_as_complex(t.unflatten(-1, (4, 2)).contiguous()) for t in (q, k))
    q, k = (torch.view_as_real(t * turns).flatten(-2) for t in pairs)
    return F.scaled_dot_product_attention(q, k, v, torch.arange(n)[:, None] >= torch.arange(n))


@pytest.mark.parametrize("mix", [grouped, capped_in_place, heads_in_the_batch, complex_rotary])
def test_a_step_equals_the_whole_pass(mix) -> None:
    traced = trace(Tiny(mix), IDS, CACHED)
    assert traced.axes[2] == ("batch", 1 if mix is grouped else 2, "past", 8)
    draw = torch.Generator().manual_seed(0)
    drawn = torch.randint(1, 20, (4, 3), generator=draw).tolist()
    for batch, seq, past in [(1, 1, 0), (3, 1, 1), *drawn]:
        assert graph_agrees(traced, {"batch": batch, "seq": seq, "total": past + seq})


def on_length(m, q, k, v, n):
    return fused(q, k, v) if n < 100 or n % 2 else v


REFUSED = {
    "later ones": [
        lambda m, q, k, v, n: F.scaled_dot_product_attention(q, k, v),
        lambda m, q, k, v, n: (q @ k.mT).softmax(-1) @ v,
        lambda m, q, k, v, n: (q @ k.mT * lower(n)).softmax(-1) @ v,
        lambda m, q, k, v, n: (q @ k.mT).masked_fill(~lower(n), -1e9).tanh().softmax(-1) @ v,
        lambda m, q, k, v, n: (q @ k.mT).masked_fill(~lower(n), -1e9).softmax(-2) @ v,
    ],
    "other than the causal triangle": [
        lambda m, q, k, v, n: masked(q, k, v, lower(n).triu(-5000)),
        lambda m, q, k, v, n: masked(q, k, v, lower(n) & (distance(n) < 5000)),
        lambda m, q, k, v, n: masked(q, k, v, m.band[:n, :n]),
        lambda m, q, k, v, n: masked(q, k, v, distance(n) >= -1),
    ],
    "mixes tokens, or depends on their number": [
        lambda m, q, k, v, n: fused(q, k, v.cumsum(2)),
        lambda m, q, k, v, n: fused(q, k.roll(1, 2), v),
        lambda m, q, k, v, n: fused(q, k, F.pad(v, (0, 0, 1, -1))),
        lambda m, q, k, v, n: fused(q, k, v) - v.mean(2, keepdim=True),
        lambda m, q, k, v, n: fused(q, k, v) + v[:, :, -1:],
        lambda m, q, k, v, n: fused(q, k, v) + v[:, :, -1:].chunk(2, 1)[0],
        lambda m, q, k, v, n: fused(q, k, v) / n,
        lambda m, q, k, v, n: fused(q + m.table[-n:], k, v),
        lambda m, q, k, v, n: (q @ k.mT / n).masked_fill(~lower(n), -1e9).softmax(-1) @ v,
    ],
    "rows of a batch": [lambda m, q, k, v, n: fused(q, k, v.flip(0))],
}


@pytest.mark.parametrize(("reason", "mix"), [(r, m) for r, some in REFUSED.items() for m in some])
def test_other_mixing_is_refused_with_its_line(reason: str, mix) -> None:
    with pytest.raises(InputError, match=rf"{reason}.*\n  at .*test_steps.py:\d+: "):
        load(Tiny(mix), IDS, CACHED)


def test_a_branch_on_the_length_limits_the_whole_text() -> None:
    assert load(Tiny(on_length), IDS, CACHED).ranges["total"] == Range(1, 99)


def test_a_table_of_shifted_positions_limits_the_whole_text() -> None:
    model = Tiny(lambda m, q, k, v, n: fused(q + m.table[torch.arange(n) + 2], k, v))
    assert load(model, IDS, CACHED).ranges["total"] == Range(1, CONTEXT - 2)


def test_other_inputs_are_refused() -> None:
    with pytest.raises(InputError, match="takes only token ids"):
        load(nn.Linear(4, 4), torch.ones(2, 3, 4), CACHED)


def test_the_check_sees_a_step_that_forgets_its_position(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(
        "mhc_export.stepping.step._Step.positions",
        property(lambda self: torch.arange(self.length).expand(self.batch, -1)),
    )
    assert not graph_agrees(trace(Tiny(grouped), IDS, CACHED), {"seq": 1, "total": 9})


def test_the_check_runs_the_models_own_code() -> None:
    whole = trace(Tiny(grouped), IDS)
    step = entry.with_cache(whole)
    other = entry.with_cache(
        replace(whole, forward=lambda ids: whole.forward(ids) + (ids.shape[1] > 9))
    )
    assert not torch.allclose(step.run(*step.example)[0], other.run(*step.example)[0])


def converse(path: Path, model: nn.Module, last_only: bool) -> None:
    """Two turns of a padded batch, and single steps after each, against each row's own text."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    cache = {
        held.name: np.zeros((2, held.shape[1], 0, held.shape[3]), np.float32)
        for held in session.get_inputs()[2:]
    }
    names = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
    text, mask = torch.zeros(2, 0, dtype=torch.int64), torch.zeros(2, 0, dtype=torch.int64)
    one = [[1], [1]]
    for turn in (one, [[1] * 5, [0, 0, 1, 1, 1]], one, [[0, 0, 1], [1] * 3], one):
        new = torch.randint(WORDS, (2, len(turn[0])))
        text, mask = torch.cat((text, new), 1), torch.cat((mask, torch.tensor(turn)), 1)
        feeds = {"input_ids": new.numpy(), "attention_mask": mask.numpy(), **cache}
        logits, *present = session.run(names, feeds)
        cache = dict(zip(cache, present, strict=True))
        assert logits.shape[1] == (1 if last_only else len(turn[0]))
        for row in range(2):
            with torch.no_grad():
                expected = model.eval()(text[row][mask[row] == 1][None])
            expected = expected[0] if last_only else expected
            np.testing.assert_allclose(logits[row, -1], expected[0, -1], atol=2e-5)


def test_a_gpt_with_hyper_connections(tmp_path: Path) -> None:
    torch.manual_seed(0)
    model = Gpt(fused=False)
    report = export(model, None, tmp_path / "gpt.onnx", CACHED, strict=True)
    assert [site.module for site in report.sites] == ["blocks.0", "blocks.1", "reduce"]
    assert report.whole.passed
    assert report.ranges["total"] == Range(1, 48)
    converse(report.path, model, last_only=True)


def test_x_transformers_with_rotary_positions_and_grouped_heads(tmp_path: Path) -> None:
    from x_transformers import Decoder, TransformerWrapper

    torch.manual_seed(0)
    layers = Decoder(dim=32, depth=1, heads=4, attn_kv_heads=2, rotary_pos_emb=True)
    model = TransformerWrapper(num_tokens=WORDS, max_seq_len=CONTEXT, attn_layers=layers)
    report = export(model, IDS, tmp_path / "x.onnx", CACHED)
    assert report.whole.passed
    converse(report.path, model, last_only=False)


def test_a_rounded_cache_is_compared(tmp_path: Path) -> None:
    report = export(Tiny(grouped), IDS, tmp_path / "m.onnx", replace(CACHED, dtype="bf16"))
    assert report.conditions == ("total >= seq",)
    assert report.whole.passed
