"""The training tools of `mhc_export.nn`."""

import math
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch import nn
from torch.testing import assert_close

from examples import train_streams
from mhc_export import diagnose, export
from mhc_export import nn as mhc
from mhc_export.nn.orthogonality import overlap
from mhc_export.runtimes import Backend, open_runner
from tests.diagnosis import built
from tests.diagnosis.built import WIDTH


@pytest.mark.parametrize("shared", [False, True])
def test_static_mixing_follows_its_formula(shared):
    torch.manual_seed(0)
    block, x = mhc.StaticMix(lambda: nn.Linear(8, 8), 3, 8, shared), torch.randn(5, 3, 8)
    sublayers = list(block.sublayers) * (3 if shared else 1)
    assert len(sublayers) == 3
    for i in range(3):
        mixed = sum(block.matrix[i, j] * sublayers[j](x[:, j]) for j in range(3))
        assert_close(block(x)[:, i], block.norm(x[:, i] + mixed))


def test_gated_fusion_follows_its_formula():
    torch.manual_seed(0)
    fusion, x = mhc.GatedFusion(3, 8), torch.randn(5, 3, 8)
    shares = nn.functional.linear(x.flatten(1), fusion.gate.weight, fusion.gate.bias).softmax(-1)
    assert_close(fusion(x), torch.einsum("ti,tih->th", shares, x))
    entropy = torch.distributions.Categorical(shares).entropy().mean()
    assert_close(fusion.entropy_loss(x, 2), 2 * (math.log(3) - entropy))


def test_static_mixing_and_fusion_export(tmp_path):
    torch.manual_seed(0)
    model, tokens = built.Static(depth=2, shared=1).eval(), built.tokens(3, 9)
    export(model, built.tokens(), tmp_path / "model.onnx")
    runner = open_runner(tmp_path / "model.onnx", Backend.PORTABLE)
    (output,) = runner.run({"input_ids": tokens.numpy()}).values()
    assert_close(torch.from_numpy(output), model(tokens))


@given(m=st.integers(2, 8), seed=st.integers(0, 99))
def test_the_matrix_itself_starts_near_the_identity(m, seed):
    torch.manual_seed(seed)
    connection, block = mhc.HyperConnection(m, 8), mhc.StaticMix(nn.Identity, m, 8)
    mhc.init_near_identity(nn.ModuleList([connection, block]))
    for matrix in (connection(torch.randn(5, m, 8))[1], block.matrix):
        off = (matrix - torch.eye(m)).abs()
        assert 0.001 < off.mean() < 0.03 and off.max() < 0.015 * max(m, 4)


def mixers():
    torch.manual_seed(0)
    return nn.ModuleList([mhc.HyperConnection(4, 8), mhc.StaticMix(nn.Identity, 4, 8)])


def test_only_the_mixing_learns_slower():
    connection, block = model = mixers()
    optimizer = mhc.stream_optimizer(model, 0.1, pull=0, optimizer=torch.optim.SGD)
    before = {weight: weight.detach().clone() for weight in model.parameters()}
    sum(weight.sum() for weight in before).backward()
    optimizer.step()
    moved = {weight: old - weight.detach() for weight, old in before.items()}
    slow = [moved[block.matrix], moved[connection.fn][8:], moved[connection.base][8:]]
    full = [moved[block.norm.weight], moved[connection.fn][:8], moved[connection.scale][:2]]
    for rate, steps in ((0.02, slow), (0.1, full)):
        for step in steps:
            assert_close(step, torch.full_like(step, rate))


def test_the_pull_leads_to_the_identity():
    connection, block = model = mixers()
    optimizer = mhc.stream_optimizer(model, 1.0, pull=1.0)
    for _ in range(40):
        optimizer.step()
    assert_close(block.matrix, torch.eye(4), atol=1e-3, rtol=0)
    assert_close(connection(torch.randn(4, 8))[1], torch.eye(4), atol=0.04, rtol=0)


@given(m=st.integers(2, 5), depth=st.integers(1, 7), seed=st.integers(0, 99))
def test_the_orthogonality_loss_follows_its_formula(m, depth, seed):
    torch.manual_seed(seed)
    layers = [torch.randn(2, 5, m, 8, requires_grad=True) for _ in range(depth)]

    def overlap(x):
        pairs = combinations(x.unbind(-2), 2)
        return torch.stack(
            [torch.cosine_similarity(a, b, -1).mean().abs() for a, b in pairs]
        ).mean()

    depths = range(depth // 3 + 1, depth + 1)
    expected = sum(d * overlap(layers[d - 1]) for d in depths) / sum(depths)
    assert_close(mhc.orthogonality_loss(layers), 0.05 * expected)


@pytest.mark.parametrize("kind", ["static", "mhc"])
def test_the_loss_drives_streams_apart(kind):
    model, inputs = built.static(depth=3), built.tokens()
    if kind == "mhc":
        model, inputs = built.grown()[0], built.features()
    optimizer, losses = mhc.stream_optimizer(model, 0.05), []
    for _ in range(25):
        with mhc.record_streams(model) as layers:
            model(inputs)
        assert len(layers) == 3
        losses.append(mhc.orthogonality_loss(layers))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


def test_a_loss_that_could_do_nothing_is_refused():
    with pytest.raises(ValueError, match="no gradient"):
        mhc.orthogonality_loss([torch.ones(2, 4, 8)])


def test_growing_mhc_keeps_the_function_and_parts_the_streams():
    model, before = built.grown()
    with mhc.record_streams(model) as layers:
        assert (model(built.features()) - before).norm() < 0.02 * before.norm()
    assert layers[-1].shape[-2:] == (4, WIDTH)
    assert 1e-3 < layers[-1].std(-2).mean() < 0.1


@pytest.mark.parametrize("streams", [2, 3, 4])
def test_a_spread_parts_the_streams_and_keeps_the_function(streams):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(built.Residual() for _ in range(6))), built.features()
    before = model(x)
    mhc.grow_mhc(model, streams, WIDTH, noise=0, spread=0.9)
    with mhc.record_streams(model) as layers:
        assert_close(model(x), before, atol=1e-3, rtol=0)
    assert overlap(layers[-1]) < 0.8
    with pytest.raises(ValueError, match="grown already"):
        mhc.grow_mhc(model, streams, WIDTH)


def test_the_gates_can_have_a_rate_of_their_own():
    connection, block = model = mixers()
    optimizer = mhc.stream_optimizer(model, 0.01, gate_lr=1, pull=0, optimizer=torch.optim.SGD)
    before = connection.base.detach().clone()
    sum(weight.sum() for weight in model.parameters()).backward()
    optimizer.step()
    assert_close(before - connection.base, torch.tensor([1.0] * 8 + [0.2] * 16))
    assert_close(block.norm.weight, torch.full((8,), 0.99))


def test_growing_a_static_model_keeps_the_function_and_parts_the_streams():
    single, model, tokens = built.static(streams=1), built.Static(shared=1), built.tokens()
    mhc.grow_static(single, model)
    assert (model(tokens) - single(tokens)).norm() < 0.05 * single(tokens).norm()
    last = diagnose(model, tokens, ablations="none").sites[-1]
    assert last.differ and last.cosine == approx(1, abs=0.01)


def test_the_example(tmp_path, capsys):
    options = ["--steps", "2", "--depth", "2", "--streams", "2", "--ways", "plain", "orthogonal"]
    threads = torch.get_num_threads()
    train_streams.main(["--out", str(tmp_path), *options])
    torch.set_num_threads(threads)
    assert "final cosine" in capsys.readouterr().out
    assert (tmp_path / "index.html").read_text().count("Red is above") == 2
