import pytest
import torch
from torch import nn

from mhc_export.model_loader import load, trace
from mhc_export.options import LoadOptions
from tests.checkpoint.saved_models import Function, assert_graph_matches


def with_layer(function, layer):
    model = Function(function)
    model.layer = layer
    return model


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.time = nn.Conv2d(3, 2, 3), nn.Linear(1, 2)

    def forward(self, x, t, gain=None):
        y = self.conv(x) + self.time(t.float().view(x.shape[0], 1))[..., None, None]
        return y if gain is None else y * gain[:, None, None]


class Pair(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.conv = function, nn.Conv1d(6, 4, 1)

    def forward(self, a, b):
        return self.function(self, a, b)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(6, 4, 3), (2, 6, 9)),
        (nn.Conv1d(1, 4, 3), (1, 1, 9)),
        (nn.ConvTranspose2d(6, 4, 3), (4, 6, 5, 5)),
        (nn.GroupNorm(2, 6), (2, 6, 9)),
        (nn.BatchNorm2d(6), (6, 6, 5, 5)),
        (nn.BatchNorm1d(6, affine=False), (2, 6, 9)),
    ],
)
def test_channels_are_fixed(layer, shape):
    traced = trace(nn.Sequential(layer), torch.randn(shape))
    assert traced.axes == (("batch", *shape[1:]),)
    assert_graph_matches(traced, batch=5)


@pytest.mark.parametrize("batch", [1, 2, 3, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_time_step_for_each_row_follows_the_batch(batch, dtype):
    traced = trace(Denoiser(), (torch.randn(batch, 3, 8, 8), torch.arange(batch).to(dtype)))
    assert traced.axes == (("batch", 3, 8, 8), ("batch",))
    assert_graph_matches(traced, batch=5)


def test_of_two_vectors_as_long_as_the_batch_only_one_follows_it():
    loaded = load(Denoiser(), (torch.randn(2, 3, 8, 8), torch.rand(2), torch.rand(2)))
    assert loaded.axes == (("batch", 3, 8, 8), ("batch",), (2,))


def test_a_guessed_input_follows_an_axis_that_the_user_named():
    options = LoadOptions(input_specs=["x:float32[batch,3,8,8]"])
    loaded = load(Denoiser(), (torch.randn(2, 3, 8, 8), torch.rand(2)), options)
    assert loaded.axes == (("batch", 3, 8, 8), ("batch",))


def test_an_axis_that_the_user_named_is_not_fixed():
    options = LoadOptions(input_specs=["input:float32[batch,seq,9]"])
    loaded = load(nn.Sequential(nn.Conv1d(6, 4, 3)), torch.randn(2, 6, 9), options)
    assert loaded.axes == (("batch", "seq", 9),)


def test_channels_as_many_as_the_tokens_of_another_input():
    model = Pair(lambda self, a, b: a.sum() + self.conv(b))
    loaded = load(model, (torch.arange(10, 22).view(2, 6), torch.randn(2, 6, 9)))
    assert loaded.axes == (("batch", "seq"), ("batch", 6, 9))


def test_a_length_that_another_is_a_multiple_of_stays_dynamic():
    model = Pair(lambda self, a, b: a.repeat(1, 2, 1) + b)
    loaded = load(model, (torch.randn(2, 6, 9), torch.randn(2, 12, 9)))
    assert loaded.axes == (("batch", "seq", 9), ("batch", "b_1", 9))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.layer(x),
        lambda self, x: self.layer(x).unflatten(1, (-1, 8)),
        lambda self, x: (x + self.layer.weight[: x.shape[1]]).unflatten(1, (-1, 4)),
        lambda self, x: self.layer(x[..., :3]),
    ],
    ids=["any length", "only longer", "only shorter", "the example fails"],
)
def test_a_sequence_as_long_as_a_weight_stays_dynamic(function):
    loaded = load(with_layer(function, nn.Linear(8, 8)), torch.randn(2, 8, 8))
    assert loaded.axes == (("batch", "seq", 8),)


@pytest.mark.parametrize(("shape", "runs"), [((2, 5, 8), 0), ((8, 8, 8), 1)])
def test_trials_are_few_and_leave_no_mark(shape, runs):
    calls = []

    def forward(self, x):
        calls.append(x.shape)
        self.cache = self.layer.bias.add_(torch.rand(8))
        return self.layer(x.zero_())

    model, x = with_layer(forward, nn.Linear(8, 8)), torch.ones(shape)
    bias, state = model.layer.bias.clone(), torch.get_rng_state()
    load(model, x)
    assert len(calls) == runs
    assert model.training and not hasattr(model, "cache") and x.all()
    assert model.layer.bias.equal(bias) and torch.get_rng_state().equal(state)


def test_whispers_mel_channels_are_fixed():
    transformers = pytest.importorskip("transformers")
    config = transformers.WhisperConfig(
        **{f"{part}_layers": 1 for part in ("encoder", "decoder")},
        **{f"{part}_attention_heads": 2 for part in ("encoder", "decoder")},
        **{f"{part}_ffn_dim": 32 for part in ("encoder", "decoder")},
        **{f"{kind}_token_id": 1 for kind in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=50,
        d_model=16,
        max_source_positions=10,
    )
    inputs = {"input_features": torch.randn(1, 80, 20), "decoder_input_ids": torch.tensor([[1, 2]])}
    traced = trace(transformers.WhisperForConditionalGeneration(config), inputs)
    assert traced.axes == (("batch", 80, 20), ("batch", "decoder_seq"))
    assert_graph_matches(traced, batch=3, decoder_seq=5)
