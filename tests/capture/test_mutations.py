"""Models that are almost mHC. Whatever is captured, the outputs stay the model's own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from examples.small_model import hc_post, hc_pre
from mhc_export.capture.rewrite import capture
from testkit import spellings as sp
from testkit.capturing import assert_equal_outputs, captured_exactly, names, traced

aten = torch.ops.aten

# Each gives the op and arguments to apply to one node's result.
MUTATIONS = {
    "scale": (aten.mul.Tensor, 1.25),
    "offset": (aten.add.Tensor, 0.125),
    "clamp": (aten.clamp.default, -0.5, 0.5),
    "far clamp": (aten.clamp.default, -1e5, 1e5),
    "abs": (aten.abs.default,),
    "tanh": (aten.tanh.default,),
    "flip first axis": (aten.flip.default, [0]),
    "flip last axis": (aten.flip.default, [-1]),
    "roll": (aten.roll.default, [1], [-1]),
    "softmax": (aten.softmax.int, -1),
    "softmax of tokens": (aten.softmax.int, 0),
}


@given(
    size=sp.sizes,
    spelling=sp.spellings,
    mutation=st.sampled_from(list(MUTATIONS)),
    place=st.floats(0, 1, exclude_max=True),
    tokens=st.sampled_from([(2, 5), (4, 4), (3,)]),
)
def test_one_changed_op_never_changes_the_result(size, spelling, mutation, place, tokens):
    x = torch.randn(*tokens, *size, generator=torch.Generator().manual_seed(1))
    program = traced(sp.build(*size, [spelling], spelling), x, dynamic=0)
    graph = program.graph
    nodes = [
        node
        for node in list(graph.nodes)[:-2]
        if node.op == "call_function" and node.users and getattr(node.meta.get("val"), "ndim", 0)
    ]
    victim = nodes[int(place * len(nodes))]
    target, *arguments = MUTATIONS[mutation]
    with graph.inserting_after(victim):
        changed = graph.call_function(target, (victim, *arguments))
    changed.meta = dict(victim.meta)
    victim.replace_all_uses_with(changed, lambda user: user is not changed)
    program.graph_module.recompile()
    source, captured = program.module(), capture(program)

    assume(source(x).isfinite().all())
    assert_equal_outputs(captured, source, x, tolerance=1e-4)
    if "clamp" in mutation and _depends_on_input(victim):
        assert any(node.target is target for node in captured.program.graph.nodes)


def _depends_on_input(node):
    found = {node}
    for earlier in reversed(node.graph.nodes):
        if earlier in found and "zeros" not in earlier.name:
            found.update(earlier.all_input_nodes)
    return any(earlier.name == "input" for earlier in found)


class ClampedLogits(sp.Block):
    def logits(self, streams):
        pre, post, comb = super().logits(streams)
        return pre, post, comb.clamp(-1e4, 1e4)


class OtherActivation(sp.Block):
    def collapse(self, logits, streams):
        return (F.softplus(logits).unsqueeze(-1) * streams).sum(-2)


class ClampedGate(sp.Block):
    def collapse(self, logits, streams):
        return (logits.sigmoid().clamp_min(1e-30).unsqueeze(-1) * streams).sum(-2)


class NormOfEachStream(sp.Block):
    def logits(self, streams):
        normed = F.rms_norm(streams, streams.shape[-1:], eps=1e-6).flatten(-2)
        return F.linear(normed, self.weights[0]).split(self.rows, -1)


class OddRound(sp.Block):
    def gates(self, logits):
        post, comb = super().gates(logits)
        comb = comb / (comb.sum(-1, keepdim=True) + 1.001e-3)
        return post, comb / (comb.sum(-2, keepdim=True) + 1e-3)


class AcrossTokens(sp.Block):
    def logits(self, streams):
        return [part - part.mean(1, keepdim=True) for part in super().logits(streams)]


class RoundedLogits(sp.Block):
    def logits(self, streams):
        return [part.bfloat16().float() for part in super().logits(streams)]


@pytest.mark.parametrize(
    ("block", "reason", "code"),
    [
        (ClampedLogits, "no clamp", "comb.clamp("),
        (OtherActivation, "no softplus", "F.softplus("),
        (ClampedGate, "no clamp_min", "clamp_min("),
        (NormOfEachStream, "another operator", "F.rms_norm("),
        (OddRound, "one eps", "comb / (comb.sum(-2"),
        (AcrossTokens, "across tokens", "part.mean("),
        (RoundedLogits, "rounds to torch.bfloat16", "bfloat16()"),
    ],
)
def test_a_near_miss_names_what_stopped_it(block, reason, code):
    model = sp.build(4, 16, [sp.Spelling()], block=block)
    captured = captured_exactly(model, torch.randn(2, 5, 4, 16))
    assert set(names(captured)) <= {"MhcPost"}
    (miss,) = captured.near_misses
    assert reason in miss.reason
    assert miss.module == "0"
    assert "test_mutations.py:" in miss.source and code in miss.source


def test_post_on_another_tensor_keeps_that_tensor():
    class Other(sp.Block):
        def post(self, x, streams, post, comb):
            return super().post(x, streams.flip(-2), post, comb)

    captured = captured_exactly(
        sp.build(4, 16, [sp.Spelling()], block=Other), torch.randn(2, 5, 4, 16)
    )
    assert names(captured) == ["MhcPreNorm", "MhcPost"]


def test_a_post_of_another_form_is_a_near_miss():
    class Other(sp.Block):
        def post(self, x, streams, post, comb):
            return post.unsqueeze(-1) * x.unsqueeze(-2) - comb.mT @ streams

    captured = captured_exactly(
        sp.build(4, 16, [sp.Spelling()], block=Other), torch.randn(2, 5, 4, 16)
    )
    assert names(captured) == ["MhcPreNorm"]
    assert "post gate" in captured.near_misses[0].reason


def test_weights_that_are_inputs_are_a_near_miss():
    class Functional(torch.nn.Module):
        def forward(self, streams, *weights):
            post, comb, x = hc_pre(streams, *weights, rounds=2)
            return hc_post(x, streams, post, comb)

    inputs = [torch.randn(shape) for shape in [(5, 4, 16), (24, 64), 3, 24]]
    captured = captured_exactly(Functional(), *inputs, dynamic=0)
    assert names(captured) == ["MhcPost"]
    assert "stored weights" in captured.near_misses[0].reason


def test_too_many_streams_are_a_near_miss():
    captured = captured_exactly(sp.build(17, 3, [sp.Spelling()]), torch.randn(2, 5, 17, 3))
    assert [miss.reason for miss in captured.near_misses] == [
        "it has 17 streams, and the most is 16"
    ]
