"""Decoders exported for the CPU: the fused file against PyTorch, and what must not be fused."""

import copy
from functools import cache, partial

import numpy as np
import onnx_ir as ir
import pytest
import torch

from mhc_export import InputError, LoadOptions, export, verify
from mhc_export.capture.rewrite import capture
from mhc_export.fusion import fuse
from mhc_export.generation.steps import Cache, Stepper
from mhc_export.model_loader import trace
from mhc_export.options import Target
from mhc_export.runtimes import Backend, open_runner
from mhc_export.translator.convert import convert
from testkit import tiny_hf

CACHED = LoadOptions(kv_cache=True)
tiny = partial(tiny_hf.decoder, depth=1, h=64)
WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}
# Each with its counts of fused attention, rotary and norms.
MODELS = {
    # Biases, shared key heads and a window, in bf16 as most checkpoints are.
    "qwen2": (partial(tiny, "qwen2", dtype=torch.bfloat16, **WINDOW), (1, 1, 2)),
    # One projection that is split, and a table of positions.
    "gpt2": (partial(tiny, "gpt2", n_positions=700), (1, 0, 0)),
}


@pytest.fixture(scope="module", params=MODELS)
def fused(request, tmp_path_factory):
    build, counts = MODELS[request.param]
    model, path = build(), tmp_path_factory.mktemp("fused") / "model.onnx"
    report = export(model, None, path, CACHED, check=False, target="cpu")
    assert (report.fused.attention, report.fused.rotary, report.fused.norms) == counts
    assert report.fused.in_place
    return model, Stepper(path)


@pytest.mark.parametrize("seed", range(4))
def test_any_mask_in_any_steps_gives_the_models_logits(fused, seed):
    """Each row is as it is alone. The first one's padding is longer than a kernel's block."""
    (model, stepper), random = fused, np.random.default_rng(seed)
    turns = [*[600] * (seed == 0), *random.choice([1, 1, 2, 9, 30], 7)[: 3 if seed == 0 else 7]]
    ids, _ = tiny_hf.tokens(3, sum(turns), seed=seed)
    mask = torch.from_numpy(random.random(ids.shape) < 0.7).long()
    mask[0, : turns[0] + turns[1] - seed % 2], mask[:, -1] = 0, 1
    cache, got, wide = Cache(), [], copy.deepcopy(model).float()
    for part in ids.split(turns, 1):
        got.append(
            stepper.step(part.numpy(), mask[:, : cache.length + part.shape[1]].numpy(), cache)
        )
    for logits, row, real in zip(np.concatenate(got, 1), ids, mask > 0, strict=True):
        expected = wide(row[real][None]).logits[0].detach()
        np.testing.assert_allclose(logits[real.numpy()], expected, atol=1e-4)
        assert np.isfinite(logits).all()


def test_a_step_writes_into_the_buffers(fused):
    stepper, cache = fused[1], Cache()
    stepper.step(np.array([[3, 4]]), None, cache)
    keys = cache.tensors["past_key_values.0.key"]
    assert not keys[:, :, 2].any()
    stepper.step(np.array([[5]]), None, cache)
    assert cache.tensors["past_key_values.0.key"] is keys and keys[:, :, 2].all()


@pytest.mark.parametrize(("batch", "past"), [(1, 7), (2, 8)])
def test_a_cache_that_is_too_short_or_of_another_batch_is_refused(fused, batch, past):
    stepper, cache = fused[1], Cache()
    stepper.step(np.ones((batch, past), np.int64), None, cache)
    feeds = {name: buffer[:, :, :past] for name, buffer in cache.tensors.items()}
    feeds |= {"input_ids": np.ones((1, 1), np.int64), "attention_mask": np.ones((1, 9), np.int64)}
    with pytest.raises(InputError, match="past_key"):
        open_runner(stepper.path, Backend.CPU).run(feeds)


@pytest.mark.parametrize("fused", ["qwen2"], indirect=True)
def test_verify_compares_the_joined_weights(fused):
    model, stepper = fused
    report = verify(model, stepper.path)
    assert report.passed and not report.weights.absent and report.weights.equal >= 10
    assert sum(name.endswith(".joined") for name in ir.load(stepper.path).graph.initializers) == 2


@cache
def unfused():
    traced = trace(tiny(), None, CACHED)
    return convert(traced, capture(traced.program), Target.CPU)


def first(model, kind):
    return next(node for node in model.graph if node.op_type == kind)


def sees_the_future(model):
    first(model, "LessOrEqual").op_type = "GreaterOrEqual"


def hides_padding_from_itself(model):
    first(model, "Or").op_type = "And"


def reads_the_cache(model):
    node = ir.node("Shape", [model.graph.inputs[-1]])
    model.graph.append(node)
    model.graph.outputs.append(node.outputs[0])


def has_other_halves(model):
    twice = first(model, "Cos").inputs[0].producer()
    twice.prepend(other := ir.node("Abs", twice.inputs[:1]))
    twice.replace_input_with(1, other.outputs[0])


def takes_another_mean(model):
    for node in [node for node in model.graph if node.op_type == "ReduceMean"]:
        node.replace_input_with(1, ir.val("axes", const_value=ir.tensor([1])))


@pytest.mark.parametrize(
    ("change", "counts"),
    [
        (lambda model: None, (1, 1, 2)),
        (sees_the_future, (0, 0, 2)),
        (hides_padding_from_itself, (0, 0, 2)),
        (reads_the_cache, (0, 0, 2)),
        (has_other_halves, (1, 0, 2)),
        (takes_another_mean, (1, 1, 0)),
    ],
)
def test_what_only_resembles_a_fused_op_is_left(change, counts):
    change(model := unfused().clone())
    result = fuse(model, Target.CPU)
    assert (result.attention, result.rotary, result.norms) == counts
    assert bool(result.unfused) == (not result.attention) == (not result.in_place)
