"""Hyper-connections other than DeepSeek's: published forms, and other projects' own code."""

import pytest
import torch
from torch import nn

from testkit import spellings as sp
from testkit.capturing import captured_exactly, names
from testkit.forms import FORMS, PACKAGES

SITE_OPS = {"expand", "sym_size", "reshape", "to"}
SUBLAYER_OPS = {"linear", "tanh", "add", "cat"}


def words(captured):
    return [name.partition("_")[0] for name in names(captured)]


def aten_ops(captured):
    targets = (str(node.target) for node in captured.program.graph.nodes)
    return {target.split(".")[1] for target in targets if target.startswith("aten.")}


@pytest.mark.parametrize("name", [*FORMS, *PACKAGES])
def test_every_site_is_captured_and_fused(name):
    if name in PACKAGES:
        pytest.importorskip(name.split()[0])
    # So wide that nothing of the width can pass for a set of gates.
    model, whole_layers = (
        (FORMS | PACKAGES)[name](4, 400, 4 if name == "x_transformers" else 3),
        name == "x_transformers",
    )
    # einx fixes the sizes of x-transformers under plain torch.export, which this test uses.
    captured = captured_exactly(model, torch.randn(2, 5, 400), dynamic=0 if whole_layers else 2)
    assert not captured.near_misses
    kinds = [site.spec.op.kind for site in captured.sites]
    assert kinds == ["Pre", *["PostPre"] * (2 + whole_layers), "PostHead"]
    first, second = (site.spec.op.program for site in captured.sites[:2])
    assert first and first == second
    assert whole_layers or aten_ops(captured) <= SITE_OPS | SUBLAYER_OPS


def test_the_number_of_rounds_does_not_lengthen_a_program():
    model = PACKAGES["hyper_connections mHC"](3, 8, 1, sinkhorn_iters=50)
    program = captured_exactly(model, torch.randn(2, 5, 8)).sites[0].spec.op.program
    assert program.rounds == (50,) and len(program.steps) < 50


def test_a_layer_norm_of_streams_whose_mean_is_far_above_their_deviation():
    model = FORMS["Original"](4, 512, 1).connections
    streams = 300 + torch.randn(7, 4, 512)
    captured = captured_exactly(model, streams, dynamic=0, tolerance=1e-4)
    assert captured.sites[0].spec.op.program.centred
    assert captured.sites[0].spec.op.program.diagonal


def test_streams_in_the_batch_axis_keep_that_layout_for_other_users():
    model = PACKAGES["hyper_connections"](4, 24, 2)[:-1]
    assert words(captured_exactly(model, torch.randn(2, 5, 24)))[-1] == "MhcPost"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_collapse_that_goes_straight_into_post(dtype):
    class Bare(sp.Block):
        def sublayer(self, x):
            return x

    model, streams = sp.build(4, 16, [sp.Spelling()], block=Bare), torch.randn(5, 4, 16).to(dtype)
    captured = captured_exactly(model, streams, dynamic=0, tolerance=8 * torch.finfo(dtype).eps)
    assert names(captured) == ["MhcPre", "MhcPost"]
    assert len({site.spec.size for site in captured.sites}) == 1


def test_two_posts_with_the_same_gates():
    class Twice(sp.Block):
        def post(self, x, *rest):
            return super().post(x, *rest) * super().post(x.cos(), *rest)

    model = sp.build(4, 16, [sp.Spelling()], block=Twice)
    captured = captured_exactly(model, torch.randn(5, 4, 16), dynamic=0)
    assert names(captured) == ["MhcPreNorm", "MhcPost", "MhcPost"]


def test_16_bit_streams():
    model = PACKAGES["hyper_connections mHC"](4, 24, 2, sinkhorn_iters=3).bfloat16()
    captured = captured_exactly(model, torch.randn(2, 5, 24).bfloat16(), tolerance=2**-5)
    assert [site.spec.size.dtype for site in captured.sites] == ["bf16"] * 3


@pytest.mark.parametrize("spelling", [sp.Spelling(joined=True), sp.Spelling(bias=True)])
def test_other_spellings_of_mhc_stay_named_ops(spelling):
    model = sp.build(4, 16, [spelling] * 2, spelling)
    captured = captured_exactly(model, torch.randn(2, 5, 4, 16))
    assert names(captured) == ["MhcPreNorm", "MhcPostPreNorm", "MhcPostHead"]


@pytest.mark.parametrize(
    ("sinkhorn", "name"),
    [
        ("paper", "MhcPreExpNorm"),
        ("log_softmax", "MhcPreLogNorm"),
        ("softmax, same axis", "MhcPreSoftRowsNorm"),
        ("softmax, other axis", "MhcPreSoftColumnsNorm"),
        (None, "MhcPreIdentityNorm"),
    ],
)
def test_each_named_variant_is_recognised(sinkhorn, name):
    model = sp.build(3, 8, [sp.Spelling(sinkhorn=sinkhorn, axes=(-2, -1))])
    assert names(captured_exactly(model, torch.randn(5, 3, 8), dynamic=0))[0] == name


class OnlyPre(sp.Block):
    """Returns its gates, as the PRE of a serving engine does."""

    def forward(self, streams, *given):
        logits = self.logits(streams)
        post, comb = self.gates(logits)
        if self.spelling.collapse == "sum":
            return post, comb, self.collapse(logits[0], streams)
        x = sp.COLLAPSES["matmul"](*given, streams) if given else streams[:, 0]
        return post.unsqueeze(-1), comb, x, self.activation(logits[0])


@pytest.mark.parametrize("sigmoid", ["sigmoid", "tanh"])
@pytest.mark.parametrize("collapse", ["sum", "stream 0", "given"])
def test_a_pre_with_no_post_in_the_graph(collapse, sigmoid):
    model = OnlyPre(4, 16, sp.Spelling(collapse=collapse, sigmoid=sigmoid))
    inputs = [torch.randn(5, 4, 16), torch.rand(5, 4)][: 1 + (collapse == "given")]
    captured = captured_exactly(model, *inputs, dynamic=1)
    assert words(captured) == ["MhcPre" if collapse == "sum" else "MhcPreDelayed"]
    assert bool(captured.sites[0].spec.op.program) == (sigmoid == "tanh")
    assert not captured.near_misses


@pytest.mark.parametrize(
    ("head", "name"),
    [
        (lambda r: r.sum(-2) / 4, "MhcPostHeadMeanNorm"),
        (lambda r: sum(r.unbind(-2)), "MhcPostHeadDelayedNorm"),
        (lambda r: torch.tensor([0.1, 0.2, 0.3, 0.4]) @ r, "MhcPostHeadDelayedNorm"),
    ],
)
def test_a_fixed_sum_is_a_head(head, name):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.norm = sp.Block(4, 16, sp.Spelling()), nn.RMSNorm(16)

        def forward(self, streams):
            return self.norm(head(self.block(streams)))

    assert names(captured_exactly(Model(), torch.randn(2, 5, 4, 16))) == ["MhcPreNorm", name]
