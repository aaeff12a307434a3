"""Models that are almost mHC. Whatever is captured, the outputs stay the model's own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from examples.small_model import hc_post, hc_pre
from mhc_export.capture.rewrite import capture
from mhc_export.gates.program import Code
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
    spelling=sp.spellings | sp.formulas,
    mutation=st.sampled_from(list(MUTATIONS)),
    place=st.floats(0, 1, exclude_max=True),
    tokens=st.sampled_from([(2, 5), (4, 4), (3,)]),
)
def test_one_changed_op_never_changes_the_result(size, spelling, mutation, place, tokens):
    x = torch.randn(*tokens, *size, generator=torch.Generator().manual_seed(1))
    program = traced(sp.build(*size, [spelling], spelling), x, dynamic=0)
    graph = program.graph
    graph.eliminate_dead_code()
    live = _sources(graph.output_node())  # assertions keep some unused nodes in the graph
    nodes = [
        node
        for node in list(graph.nodes)[:-2]
        if node.op == "call_function" and node in live and getattr(node.meta.get("val"), "ndim", 0)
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
        programs = filter(None, (site.spec.op.program for site in captured.sites))
        steps = [step for program in programs for step in program.steps]
        bounds = {number for step in steps if step.code is Code.NUMBERS for number in step.data}
        kept = any(node.target is target for node in captured.program.graph.nodes)
        assert kept or bounds >= set(arguments)


def _sources(node):
    found = {node}
    for earlier in reversed(node.graph.nodes):
        if earlier in found:
            found.update(earlier.all_input_nodes)
    return found


def _depends_on_input(node):
    found = {node}
    for earlier in reversed(node.graph.nodes):
        if earlier in found and "zeros" not in earlier.name:
            found.update(earlier.all_input_nodes)
    return any(earlier.name == "input" for earlier in found)


class Sorted(sp.Block):
    def logits(self, streams):
        pre, post, comb = super().logits(streams)
        return pre, post, torch.sort(comb, -1).values


class Shrunk(sp.Block):
    def collapse(self, logits, streams):
        return super().collapse(F.hardshrink(logits), streams)


class FunctionOfTheStreams(sp.Block):
    def logits(self, streams):
        return super().logits(F.gelu(streams))


class NormOfTheirMean(sp.Block):
    def logits(self, streams):
        inverse = streams.mean(-2).square().mean(-1, keepdim=True).rsqrt()
        return (F.linear(streams.flatten(-2), self.weights[0]) * inverse).split(self.rows, -1)


class HalfCentred(sp.Block):
    def logits(self, streams):
        normed = streams / streams.std(-1, keepdim=True)
        return F.linear(normed.flatten(-2), self.weights[0]).split(self.rows, -1)


class AfterAnUnknownOp(sp.Block):
    """What comes before the streams is no cause."""

    def forward(self, given):
        return super().forward(torch.sort(given, -1).values)

    def logits(self, streams):
        return [part.floor() for part in super().logits(streams)]


class AcrossTokens(sp.Block):
    def logits(self, streams):
        return [part - part.mean(1, keepdim=True) for part in super().logits(streams)]


class RoundedLogits(sp.Block):
    def logits(self, streams):
        return [part.bfloat16().float() for part in super().logits(streams)]


@pytest.mark.parametrize(
    ("block", "reason", "code"),
    [
        (Sorted, "no `sort`", "torch.sort(comb"),
        (Shrunk, "no `hardshrink`", "F.hardshrink("),
        (FunctionOfTheStreams, "each element of the streams", "F.gelu("),
        (NormOfTheirMean, "different streams", "streams.mean(-2)"),
        (HalfCentred, "with and without their mean", '"sum": lambda'),
        (AfterAnUnknownOp, "no `floor`", "part.floor()"),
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
    assert ".py:" in miss.source and code in miss.source


def test_post_on_another_tensor_keeps_that_tensor():
    class Other(sp.Block):
        def post(self, x, streams, post, comb):
            return super().post(x, streams.tanh(), post, comb)

    captured = captured_exactly(
        sp.build(4, 16, [sp.Spelling()], block=Other), torch.randn(2, 5, 4, 16)
    )
    assert names(captured) == ["MhcPreNorm", "MhcPost"]
    assert not captured.near_misses


def test_a_post_of_another_form_is_a_near_miss():
    class Other(sp.Block):
        def post(self, x, streams, post, comb):
            return (post.unsqueeze(-1) * x.unsqueeze(-2)).tanh() + comb.mT @ streams

    captured = captured_exactly(
        sp.build(4, 16, [sp.Spelling()], block=Other), torch.randn(2, 5, 4, 16)
    )
    assert names(captured) == ["MhcPreNorm"]
    assert "post gate" in captured.near_misses[0].reason


@pytest.mark.parametrize("dynamic", [0, 2])
def test_one_stream_is_a_near_miss(dynamic):
    model = sp.build(1, 16, [sp.Spelling()])
    captured = captured_exactly(model, torch.randn(2, 5, 1, 16), dynamic=dynamic)
    (miss,) = captured.near_misses
    assert "only one stream" in miss.reason and '"sum": lambda' in miss.source


def test_several_inputs_of_a_sublayer_are_a_near_miss():
    class Two(sp.Block):
        def collapse(self, logits, streams):
            first = super().collapse(logits, streams)
            return first.tanh() * (logits.cos().unsqueeze(-1) * streams).sum(-2)

    captured = captured_exactly(
        sp.build(4, 16, [sp.Spelling()], block=Two), torch.randn(2, 5, 4, 16)
    )
    assert names(captured) == ["MhcPre", "MhcPost"]
    (miss,) = captured.near_misses
    assert "several inputs" in miss.reason and "logits.cos()" in miss.source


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
