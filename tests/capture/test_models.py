"""Whole models: released families, habits of real code, and partial cases."""

import pytest
import torch
from torch import nn

from examples.small_model import hc_post, plain_model
from mhc_export.capture.rewrite import capture
from mhc_export.errors import InputError
from testkit import spellings as sp
from testkit.capturing import assert_equal_outputs, captured_exactly, names, traced

PLAIN = sp.Spelling()
WHOLE = ["MhcPreNorm", "MhcPostPreNorm", "MhcPostHead"]


def streams(dtype=torch.float32):
    return torch.randn(2, 5, 4, 16, generator=torch.Generator().manual_seed(1)).to(dtype)


def two_blocks(block=sp.Block, spelling=PLAIN):
    return sp.build(4, 16, [spelling] * 2, spelling, block)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_parameters_keep_their_names_and_ends_are_folded(dtype):
    model, ids = plain_model(rounds=3).to(dtype), torch.randint(50, (2, 5))
    program = traced(model, ids)
    before = str(program.graph)
    captured = capture(program)
    assert names(captured) == ["MhcPreEqualNorm", "MhcPostPreEqualNorm", "MhcPostHeadNorm"]
    assert {site.spec.size.dtype.long_name for site in captured.sites} == {str(dtype)[6:]}
    assert [site.module for site in captured.sites] == ["blocks.0", "blocks.1", ""]
    assert captured.program.state_dict.keys() == model.state_dict().keys()
    assert str(program.graph) == before
    assert_equal_outputs(captured, model, ids[:1], tolerance=8 * torch.finfo(dtype).eps)


def test_a_captured_program_is_captured_again_unchanged():
    once = capture(traced(two_blocks(), streams()))
    twice = capture(once.program)
    assert [(s.module, s.spec) for s in twice.sites] == [(s.module, s.spec) for s in once.sites]


def test_a_decomposed_program():
    model = two_blocks()
    captured = capture(traced(model, streams()).run_decompositions())
    assert names(captured) == WHOLE
    assert_equal_outputs(captured, model, streams()[:, :3])


def test_weights_at_zero():
    model = two_blocks()
    for name, parameter in model.named_parameters():
        if "norm" not in name and "linear" not in name:
            nn.init.zeros_(parameter)
    assert names(captured_exactly(model, streams())) == WHOLE


@pytest.mark.parametrize("name", ["1.scale", "1.weights.0"])
def test_a_broken_weight_is_named(name):
    model = two_blocks()
    model.get_parameter(name).data.view(-1)[0] = torch.nan
    with pytest.raises(InputError, match=f"{name} holds NaN"):
        capture(traced(model, streams()))


def test_post_alone():
    class Post(nn.Module):
        def forward(self, x, residual, post, comb):
            return hc_post(x, residual, post, comb)

    inputs = [torch.randn(3, *shape) for shape in ([4], [4, 4], [4, 1], [4, 4])]
    assert names(captured_exactly(Post(), *inputs, dynamic=1)) == ["MhcPost"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_cast_of_layer_input_to_bf16_is_kept(dtype):
    class Casting(sp.Block):
        def forward(self, given):
            logits = self.logits(given)
            gate = logits[0].sigmoid().unsqueeze(-1)
            x = (gate * given.float()).sum(-2).to(torch.bfloat16)
            return x, self.post(x * 3, given, *self.gates(logits))

    model, x = sp.build(4, 16, [PLAIN], block=Casting), streams(dtype)
    captured = captured_exactly(model, x, tolerance=2**-7)
    assert names(captured) == ["MhcPre", "MhcPost"]
    own = "bf16" if dtype is torch.bfloat16 else "fp32"
    assert [site.spec.size.dtype for site in captured.sites] == [own, own]


class InPlace(sp.Block):
    def gates(self, logits):
        comb = logits[2].unflatten(-1, (4, 4)).exp()
        for _ in range(2):
            comb /= comb.sum(-1, keepdim=True)
            comb /= comb.sum(-2, keepdim=True)
        return logits[1].sigmoid().mul_(2), comb

    def post(self, x, streams, post, comb):
        result = torch.empty_like(streams)
        for j in range(4):
            result[:, :, j] = post[..., j, None] * x + (comb[..., j, None] * streams).sum(2)
        return result


class Wrapped(sp.Block):
    def logits(self, streams):
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            return super().logits(streams)


@pytest.mark.parametrize("block", [InPlace, Wrapped])
def test_writes_in_place_and_context_managers(block):
    captured = captured_exactly(two_blocks(block), streams())
    assert [site.spec.op.kind for site in captured.sites] == ["Pre", "PostPre", "PostHead"]


def test_streams_written_between_their_uses():
    class Overwrites(sp.Block):
        def forward(self, given):
            own = given.clone()
            logits = self.logits(own)
            own[:, :, 0] += 1
            return self.post(self.sublayer(self.collapse(logits[0], own)), own, *self.gates(logits))

    assert "MhcPreNorm" not in names(captured_exactly(two_blocks(Overwrites), streams()))


def test_a_change_between_post_and_pre_fuses_less():
    class Scaled(sp.Block):
        def forward(self, given):
            return super().forward(given).tanh()

    captured = captured_exactly(two_blocks(Scaled), streams())
    assert names(captured) == ["MhcPreNorm", "MhcPost", "MhcPreNorm", "MhcPost", "MhcHead"]
    assert not captured.near_misses


def test_values_with_other_consumers():
    class Logged(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.head = sp.Block(4, 16, PLAIN), sp.Head(4, 16, PLAIN)

        def forward(self, given):
            logits = self.block.logits(given)
            post, comb = self.block.gates(logits)
            x = self.block.collapse(logits[0], given)
            mixed = self.block.post(self.block.sublayer(x), given, post, comb)
            return self.head(mixed), mixed, x, post.sum(), comb.mT.cumsum(-1), logits[0]

    captured = captured_exactly(Logged(), streams())
    assert names(captured) == ["MhcPre", "MhcPost", "MhcHead"]
    assert not captured.near_misses


class Delayed(nn.Module):
    """DeepSeek V4.1: each collapse uses the gate of the sublayer before."""

    def __init__(self, spelling, one_hot):
        super().__init__()
        self.blocks = nn.ModuleList(sp.Block(4, 16, spelling) for _ in range(3))
        self.norm, self.one_hot = nn.RMSNorm(16), one_hot

    def forward(self, given):
        collapse, pre = sp.COLLAPSES[self.blocks[0].spelling.collapse], None
        if self.one_hot:
            pre = given.new_zeros(given.shape[:-1])
            pre[..., 0] = 1
        for block in self.blocks:
            logits = block.logits(given)
            gates = block.gates(logits)
            x = given[..., 0, :] if pre is None else collapse(pre, given)
            pre = logits[0].sigmoid() + 1e-6
            given = block.post(block.sublayer(x), given, *gates)
        return self.norm(collapse(pre, given))


@pytest.mark.parametrize(
    ("collapse", "one_hot"), [("sum", False), ("einsum", True), ("loop", False)]
)
def test_the_delayed_gate(collapse, one_hot):
    model = Delayed(sp.Spelling(collapse=collapse, rms_eps=1e-20), one_hot)
    captured = captured_exactly(model, streams())
    boundaries = ["MhcPostPreDelayedNorm"] * 2
    assert names(captured) == ["MhcPreDelayedNorm", *boundaries, "MhcPostHeadDelayedNorm"]
    assert not captured.near_misses


@pytest.mark.parametrize("dynamic", [0, 2])
def test_an_ordinary_transformer_has_nothing_to_report(dynamic):
    model = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True).eval()
    captured = captured_exactly(model, torch.randn(2, 4, 16), dynamic=dynamic)
    assert not captured.sites and not captured.near_misses
