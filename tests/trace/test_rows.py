"""The proof that the rows of a batch are independent."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from mhc_export.model_loader import trace
from mhc_export.trace.rows.proof import first_mixing
from tests.checkpoint.saved_models import Function

W = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))


def capped(x):
    """Each expert takes at most 256 tokens of a batch."""
    hits = functional.one_hot(x.flatten(0, 1).argmax(-1), 8)
    return x * ((hits.cumsum(0) * hits).sum(-1) <= 256).view(*x.shape[:2], 1)


def written(x):
    y = x + 0
    y[0] += 1
    return y


def picked(x):
    return x[torch.arange(x.shape[0])[:, None], x.sum(-1).argsort(-1)]


def numbers(x):
    return torch.arange(x.shape[0])


def zeroed(x, *indices, value=0.0):
    y = x.clone()
    y[indices] = value
    return y


def best(x):
    return x[:, :, 0].argmax(1)


def marked_in_shared_memory(x):
    marks = torch.zeros(8).expand(x.shape[0], 8)
    marks[numbers(x), x[:, 0].argmax(-1)] = 1.0
    return x * marks[:, None]


def on_the_diagonal(x):
    torch._check(x.shape[0] <= 8)
    return x + x.diagonal(0, 0, 2).T[..., None]


# Each takes and gives [batch, seq, 8].
APART = {
    "linear": lambda x: functional.gelu(x @ W),
    "attention": lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
    "flat tokens": lambda x: x.flatten(0, 1).softmax(-1).view(x.shape),
    "sequence first": lambda x: (
        x.transpose(0, 1).cumsum(0).reshape(-1, 8).view(-1, x.shape[0], 8).transpose(0, 1)
    ),
    "streams in the batch": lambda x: x.repeat_interleave(4, 0).unflatten(0, (-1, 4)).sum(1),
    "einsum": lambda x: torch.einsum("bsd,btd,bte->bse", x, x, x),
    "convolution": lambda x: functional.conv1d(x.mT, W[..., None]).mT,
    "its own row": picked,
    "a write to its own row": lambda x: zeroed(x, numbers(x), best(x)),
    "a write through a mask": lambda x: zeroed(x, x[..., 0] > 0),
    "a diagonal of features": lambda x: (x[..., None] * W).diagonal(0, 2, 3),
    "filled": lambda x: torch.cat([x.new_ones(x.shape[0], 1, 8), x], 1)[:, :-1] + x.new_ones(8),
    "in place": lambda x: (x + 0).clamp_(0, 1),
}
MIXED = {
    "a cap on experts": capped,
    "a mean": lambda x: x - x.mean(0),
    "one scale": lambda x: x / x.abs().max(),
    "softmax": lambda x: x.softmax(0),
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1),
    "shifted": lambda x: torch.cat([x[1:], x[:1]]),
    "its size": lambda x: x / x.shape[0],
    "its size, filled": lambda x: x + torch.full((x.shape[0], 1, 1), x.shape[0]),
    "its place": lambda x: x + torch.arange(x.shape[0])[:, None, None],
    "a table by place": lambda x: x + W[torch.arange(x.shape[0]) % 8][:, None],
    "regrouped": lambda x: x.transpose(0, 1).reshape(x.shape),
    "another's row": lambda x: x[(x[:, 0, 0] > 0).long()],
    "another's row, by lookup": lambda x: (
        x + functional.embedding((x[:, 0, 0] > 0).long(), x[:, 0])[:, None]
    ),
    "attention over rows": lambda x: APART["attention"](x.transpose(0, 1)).transpose(0, 1),
    "summed in einsum": lambda x: torch.einsum("bsd,csd->bsd", x, x),
    "batch statistics": lambda x: functional.batch_norm(x.mT, None, None, training=True).mT,
    "a convolution over rows": lambda x: functional.conv1d(
        x.permute(1, 2, 0), W[..., None].repeat(1, 1, 3), padding=1
    ).permute(2, 0, 1),
    "a write to one row": written,
    "a write at every row's index": lambda x: zeroed(x, numbers(x)[:, None], best(x)),
    "a write to shared memory": marked_in_shared_memory,
    "flat tokens, by the row's number": lambda x: x.flatten(0, 1)[
        numbers(x)[:, None].expand(x.shape[:2]).flatten()
    ].view(x.shape),
    "its place, indexed": lambda x: x + numbers(x)[:, None, None][:, [0]],
    "its place, written": lambda x: zeroed(
        x.long(), slice(None), [0], value=numbers(x)[:, None, None]
    ).float(),
    "its place, as a mask": lambda x: zeroed(x, numbers(x).bool()),
    "its place, rounded": lambda x: x[numbers(x).bool().long()],
    "regrouped as bytes": lambda x: (
        x + x.sum((1, 2)).view(torch.uint8).view(4, -1).sum(0)[:, None, None]
    ),
    "its place, on a diagonal": on_the_diagonal,
}


def is_proven(*steps):
    def forward(self, x):
        for step in steps:
            x = step(x)
        return x

    traced = trace(Function(forward), torch.randn(3, 5, 8))
    assert traced.axes == (("batch", "seq", 8),)
    return first_mixing(traced.program, traced.axes) is None


@pytest.mark.parametrize("name", APART | MIXED)
def test_one_step(name):
    assert is_proven((APART | MIXED)[name]) == (name in APART)


@pytest.mark.filterwarnings("ignore:Use of index_put_ on expanded")
@pytest.mark.parametrize("name", APART | MIXED)
def test_the_steps_are_labelled_rightly(name):
    step = (APART | MIXED)[name]
    rows, length = (8, 600) if step is capped else (5, 6)
    x = torch.randn(rows, length, 8, generator=torch.Generator().manual_seed(0))
    together = step(x)
    try:
        same = torch.allclose(together, torch.cat([step(row) for row in x.split(1)]), atol=1e-4)
    except IndexError:  # it asks for a row that a lone one does not have
        same = False
    assert same == (name in APART)


@settings(max_examples=10)
@given(st.lists(st.sampled_from(sorted(APART) * 3 + sorted(MIXED)), min_size=2, max_size=4))
def test_a_chain_is_proven_if_all_its_steps_are(names):
    assert is_proven(*((APART | MIXED)[name] for name in names)) == (set(names) <= set(APART))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("layer", [nn.TransformerEncoderLayer, nn.GRU])
def test_torchs_own_layers(layer, batch_first):
    made = layer(8, 2, batch_first=batch_first).eval()
    model = Function(lambda self, x: self.layer(x)[0], layer=made) if layer is nn.GRU else made
    traced = trace(model, torch.randn(3, 5, 8))
    assert (first_mixing(traced.program, traced.axes) is None) == batch_first


def test_an_input_with_no_axes_has_no_rows():
    class Scaled(nn.Module):
        def forward(self, x, gain):
            return x * gain

    traced = trace(Scaled(), (torch.randn(3, 5, 8), torch.tensor(2.0)))
    assert first_mixing(traced.program, traced.axes) is not None
