import re
import shlex

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from examples.small_model import plain_model
from mhc_export.errors import InputError
from mhc_export.model_loader import load, trace
from mhc_export.options import LoadOptions
from mhc_export.trace.inputs.specs import InputSpec, parse_specs
from tests.checkpoint.saved_models import Function, assert_graph_matches, block


def with_specs(model, *specs, inputs=None):
    return load(model, inputs, LoadOptions(input_specs=specs))


def suggested(error):
    """The specs on each line of a message that offers --input."""
    lines = re.findall(r"^ +(--input .*)$", str(error.value), re.MULTILINE)
    return [shlex.split(line)[1::2] for line in lines]


def test_token_ids_are_drawn_from_the_whole_vocabulary():
    model = plain_model(depth=1, rounds=1, vocabulary=9)
    model.positions = nn.Embedding(3, 32)
    loaded = load(model)
    assert (loaded.input_names, loaded.axes) == (("input_ids",), (("batch", "seq"),))
    assert loaded.example_origin == "random"
    assert loaded.sample({"seq": 200})[0].unique().tolist() == list(range(9))


@settings(max_examples=6)
@given(m=st.integers(2, 5), h=st.integers(2, 9))
def test_streams_are_found_from_the_weights(m, h):
    assert load(block(m, h)).axes == (("batch", "seq", m, h),)


def expanded(self, x):
    return self.block(x.unsqueeze(-2).expand(*x.shape[:-1], 4, -1))


def flat_tokens(self, x):
    tokens, _ = x.shape
    return self.block(x.view(tokens, 4, 6))


def token_streams(self, x):
    _, _, _ = x.shape
    return self.block(x)


@pytest.mark.parametrize(
    ("function", "axes"),
    [
        (expanded, ("batch", "seq", 6)),
        (lambda self, x: self.block(x.unflatten(-1, (4, 6))), ("batch", "seq", 24)),
        (flat_tokens, ("tokens", 24)),
        (token_streams, ("tokens", 4, 6)),
    ],
)
def test_other_layouts(function, axes):
    assert load(Function(function, block=block())).axes == (axes,)


def test_the_input_takes_the_dtype_of_the_sublayers():
    model = block()
    model.linear.bfloat16()
    model.norm.bfloat16()
    assert load(model).example[0].dtype == torch.bfloat16


def test_each_offer_for_an_ambiguous_model_works():
    model = Function(lambda self, x: self.block(x.reshape(*x.shape[:2], 4, 6)), block=block())
    with pytest.raises(InputError, match="ambiguous") as error:
        load(model)
    offers = suggested(error)
    assert offers[:2] == [["x:float32[batch,seq,24]"], ["x:float32[batch,seq,4,6]"]]
    for specs in offers:
        loaded = with_specs(model, *specs)
        assert loaded.run(*loaded.example)[0].shape == (2, 19, 4, 6)


def test_a_model_without_weights_is_not_guessed_at():
    with pytest.raises(InputError, match="--input 'x:float32"):
        load(Function(lambda self, x: x * 2))


def test_a_failed_inference_shows_the_cause_and_a_guess():
    with pytest.raises(InputError, match=r"cannot be inferred[^$]*--input 'input:float32"):
        load(nn.Conv3d(3, 5, 3))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(30, 8), nn.Embedding(25, 8)

    def forward(self, input_ids, attention_mask, position_ids):
        return (self.embed(input_ids) + self.positions(position_ids)) * attention_mask[..., None]


def test_masks_and_positions_get_values_that_suit_them():
    ids, mask, positions = load(Masked()).sample({"seq": 27})
    assert 25 <= ids.max() < 30
    assert mask.eq(1).all()
    assert positions[0].tolist() == [*range(25), 0, 1]


def test_an_example_attribute_is_used_and_a_constant_one_is_not_repeated():
    model = nn.Conv3d(3, 5, 3)
    model.example_input_array = torch.zeros(1, 3, 4, 4, 4)
    loaded = load(model)
    assert loaded.example_origin == "file"
    assert loaded.sample({"batch": 2})[0].std() > 0.5


def test_a_causal_mask_never_loses_a_whole_row():
    class Attend(nn.Module):
        def forward(self, x, mask):
            return (x @ x.mT + mask).softmax(-1) @ x

    causal = torch.full((5, 5), -torch.inf).triu(1)
    loaded = load(Attend(), (torch.randn(2, 5, 3), causal))
    assert loaded.axes[1] == ("seq", "seq")
    assert loaded.run(*loaded.sample({"seq": 13}))[0].isfinite().all()


def test_specs_follow_the_models_order_and_may_nest():
    class Nested(nn.Module):
        def forward(self, batch, *rest):
            return batch["a"] + batch["pair"][1] + rest[0]

    names = ("rest.0", "batch.a", "batch.pair.0", "batch.pair.1")
    loaded = with_specs(Nested(), *(f"{name}: FP16 [n, 3]" for name in names))
    assert loaded.input_names == (*names[1:], names[0])
    assert loaded.run(*loaded.example)[0].dtype == torch.float16


def test_each_none_is_an_axis_of_its_own():
    class Pair(nn.Module):
        def forward(self, ids, mask, other):
            return (ids * mask).sum(1) + other.sum()

    names = ("ids", "mask", "other")
    traced = trace(Pair(), None, LoadOptions(input_specs=[f"{n}:float32[None,?]" for n in names]))
    assert traced.axes == (("batch", "seq"), ("batch", "seq"), ("other_0", "other_1"))
    assert_graph_matches(traced, batch=3, seq=8, other_0=5, other_1=4)


def test_a_lone_spec_takes_the_models_name():
    assert with_specs(nn.Linear(3, 3), "x:float32[2,3]").input_names == ("input",)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["x:float32"], "not understood"),
        (["x:float32[batch,-1]"], "not understood"),
        (["x:float99[3]"], "dtype must be one of"),
        (["x:float32[99999,99999]"], "at most"),
        (["x:int64[4096,32768]"], "at most"),
        (["x:float32[n=4096,32768]"], "at most"),
        (["x:float32[n=0,9999999999]"], "at most"),
        (["x:float32[None=3]"], "not understood"),
        (["x:float32[3]", "x.a:float32[3]"], "twice"),
        (["x:float32[3]", "x:float32[3]"], "twice"),
        (["a:float32[3]", "b:float32[3]"], r"do not fit forward\(input\)"),
    ],
)
def test_bad_specs(specs, message):
    with pytest.raises(InputError, match=message):
        with_specs(nn.Linear(3, 3), *specs)


def test_a_spec_must_fit_the_example():
    x = torch.ones(2, 3)
    assert with_specs(nn.Linear(3, 3), "input:float32[2,3]", inputs=x).axes == ((2, 3),)
    with pytest.raises(InputError, match=r"not input:float32\[n,4\]"):
        with_specs(nn.Linear(3, 3), "input:float32[n,4]", inputs=x)


@given(
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
    axes=st.lists(st.integers(0, 99) | st.sampled_from(["batch", "seq", "länge"]), max_size=4),
)
def test_a_printed_spec_reads_back(dtype, axes):
    spec = InputSpec("batch.ids", dtype, tuple(axes))
    assert parse_specs([str(spec)]) == (spec,)


SAVERS = {
    "a.pt": torch.save,
    "b.pt": lambda tensors, path: torch.save(tuple(tensors.values()), path),
    "c.safetensors": safetensors.torch.save_file,
    "d.npz": lambda tensors, path: np.savez_compressed(path, **tensors),
    "e.npz": lambda tensors, path: np.savez(path, *tensors.values()),
}


@pytest.mark.parametrize("name", SAVERS)
def test_sample_inputs_from_a_file(tmp_path, name):
    tensors = {
        "input_ids": torch.tensor([[3, 4, 9]]),
        "attention_mask": torch.tensor([[1, 1, 0]]),
        "position_ids": torch.tensor([[0, 1, 2]]),
    }
    SAVERS[name](tensors, tmp_path / name)
    loaded = load(Masked(), options=LoadOptions(sample_inputs=tmp_path / name))
    assert loaded.example_origin == "file"
    torch.testing.assert_close(dict(zip(loaded.input_names, loaded.example, strict=True)), tensors)


def test_a_numpy_file_may_not_hold_objects(tmp_path):
    np.save(tmp_path / "x.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(InputError, match=r"x\.npy: cannot be read"):
        load(Masked(), options=LoadOptions(sample_inputs=tmp_path / "x.npy"))
