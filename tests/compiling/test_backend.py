"""`torch.compile(backend="mhc")`. For speed, most tests run the graph without Inductor."""

import logging

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from mhc_export.capture import aten
from mhc_export.compiling import backend, reports
from mhc_export.nn import HyperConnection
from mhc_export.spec import Recipe
from testkit import forms, spellings, tiny_hf
from testkit.pieces import Pieces
from testkit.spellings import Spelling
from tests.compiling.conftest import run_graphs_as_they_are

M, H = 2, 8
WHOLE = ["MhcPreNorm", "MhcPostPreNorm", "MhcPostHead"]


def _model(spelling=Spelling(), block=spellings.Block):  # noqa: B008
    return spellings.build(M, H, [spelling] * 2, spelling, block)


def _captured():
    return [site.spec.op.name for report in reports for site in report.sites]


def _assert_equal(compiled, model, tokens=(3, 5)):
    streams = torch.randn(*tokens, M, H, dtype=model[0].scale.dtype)
    tolerance = 1e-4 if streams.dtype is torch.float32 else 0.1
    torch.testing.assert_close(compiled(streams), model(streams), rtol=0, atol=tolerance)


def _change_weights(model):
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.mul_(0.5 + torch.rand(tensor.shape))  # through .data, which nothing can notice


def test_inductor_calls_the_kernels(caplog):
    model = _model()
    compiled = torch.compile(model, backend="mhc", dynamic=True, options={"size_asserts": True})
    with caplog.at_level(logging.INFO, "mhc_export"):
        _assert_equal(compiled, model)
    assert _captured() == WHOLE
    assert "3 mHC ops run on the kernels: MhcPreNorm, MhcPostPreNorm" in caplog.text
    _change_weights(model)
    with torch.profiler.profile() as profile, torch.compiler.set_stance("fail_on_recompile"):
        _assert_equal(compiled, model, (4, 7))
    assert "mhc_kernels::post_pre_norm" in {event.name for event in profile.events()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_token_and_then_others(no_inductor, dtype):
    model = _model(block=CastWeight).to(dtype)
    for block in model:  # as in released models, the projections stay in fp32
        block.weights.float()
    compiled = torch.compile(model, backend="mhc")
    for tokens in [(1, 1), (3, 5), (4, 7)]:
        _assert_equal(compiled, model, tokens)
    assert _captured() == WHOLE * len(reports) and not reports[0].near_misses


@settings(max_examples=4)
@given(spellings.spellings, st.booleans())
def test_any_spelling_stays_right_when_its_weights_change(spelling, dynamic):
    torch.compiler.reset()
    reports.clear()
    model = spellings.build(M, H, [spelling])
    with pytest.MonkeyPatch.context() as patch:
        run_graphs_as_they_are(patch)
        compiled = torch.compile(model, backend="mhc", dynamic=dynamic)
        for _ in range(2):
            _assert_equal(compiled, model)
            _change_weights(model)
    assert [site.spec.op.kind for site in reports[0].sites] == ["Pre", "Post"]


class Broken(spellings.Block):
    def forward(self, streams):
        result = super().forward(streams)
        torch._dynamo.graph_break()
        return result


def test_layers_that_share_a_graph_keep_their_own_weights(no_inductor):
    model = _model(block=Broken)
    _assert_equal(torch.compile(model, backend="mhc"), model)
    assert _captured() == ["MhcPreNorm", "MhcPost", "MhcHead"]  # one graph serves both blocks


class InPlace(spellings.Block):
    def post(self, x, streams, post, comb):
        mixed = comb.mT @ streams
        mixed += post.unsqueeze(-1) * x.unsqueeze(-2)
        return mixed


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_post_that_writes_in_place(no_inductor, dynamic):
    model = _model(block=InPlace)
    _assert_equal(torch.compile(model, backend="mhc", dynamic=dynamic), model)
    assert _captured() == WHOLE


def test_parameters_that_are_stored_whole_go_straight_to_the_op(monkeypatch, no_inductor):
    seen = []
    monkeypatch.setattr(backend, "inductor", lambda module, *_: seen.append(module.graph) or module)
    connection = HyperConnection(M, H, Recipe(sinkhorn_iters=2))
    torch.compile(connection, backend="mhc")(torch.randn(3, M, H))
    names = {aten.name(node) for node in seen[0].nodes}
    assert names - aten.RESHAPES - aten.PERMUTES - {
        "",
        "getitem",
        "_enter_autocast",
        "_exit_autocast",
    } == {"mhc::pre"}


@pytest.mark.parametrize(("folded", "tokens"), [(True, 1), (True, 16), (False, 1)])
def test_a_large_fn_is_not_folded_for_one_token(no_inductor, caplog, folded, tokens):
    model = spellings.build(4, 1024, [Spelling(norm_weight=folded, rounds=1)])
    streams = torch.randn(tokens, 4, 1024)
    torch.testing.assert_close(
        torch.compile(model, backend="mhc")(streams), model(streams), rtol=0, atol=1e-4
    )
    left = folded and tokens == 1
    assert bool(_captured()) != left and ("so few tokens" in caplog.text) == left


def test_generated_gates(no_inductor):
    model, x = forms.FORMS["EpsOutside"](M, H, 1).eval(), torch.randn(3, 5, H)
    compiled = torch.compile(model, backend="mhc")
    for _ in range(2):
        torch.testing.assert_close(compiled(x), model(x))
        _change_weights(model)
    assert reports[0].sites[0].spec.op.program


def test_frozen_weights_are_reported(no_inductor):
    model = _model()
    with torch._inductor.config.patch(freezing=True):
        _assert_equal(torch.compile(model, backend="mhc"), model)
    assert "freezing" in reports[0].skipped


class StoredEps(spellings.Block):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.register_buffer("eps", torch.tensor(0.1))

    def collapse(self, logits, streams):
        return ((logits.sigmoid() + self.eps).unsqueeze(-1) * streams).sum(-2)


@pytest.mark.parametrize(
    "model", [lambda: _model(block=StoredEps), lambda: _model(Spelling(norm_weight=True))]
)
def test_what_is_computed_from_weights_is_not_frozen(no_inductor, model):
    model = model()
    compiled = torch.compile(model, backend="mhc")
    for _ in range(2):
        _assert_equal(compiled, model)
        _change_weights(model)
    assert [name.partition("_")[0] for name in _captured()] == WHOLE


class Bounded(spellings.Block):
    def sublayer(self, x):
        return self.linear(nn.functional.rms_norm(x, [H], self.norm.weight.clamp(-4, 4), 1e-5))


def test_a_clamp_of_a_weight_is_kept(no_inductor):
    model = _model(block=Bounded)
    for block in model[:2]:
        block.norm.weight *= 5
    _assert_equal(torch.compile(model, backend="mhc"), model)
    assert _captured() == WHOLE


class CastWeight(spellings.Block):
    def sublayer(self, x):
        return self.linear(nn.functional.rms_norm(x, [H], self.norm.weight.to(x.dtype), 1e-5))


class OnePlusNorm(spellings.Block):
    def sublayer(self, x):
        return self.linear(nn.functional.rms_norm(x, [H], eps=1e-5) * (1 + self.norm.weight))


def test_a_computed_norm_weight_does_not_cost_the_site(no_inductor):
    model = _model(block=OnePlusNorm)
    compiled = torch.compile(model, backend="mhc")
    for _ in range(2):
        _assert_equal(compiled, model)
        _change_weights(model)
    assert _captured() == WHOLE and not reports[0].near_misses


class EpsAttribute(spellings.Block):
    eps = 0.1
    collapse = StoredEps.collapse


def test_an_eps_that_dynamo_made_an_input_is_guarded(no_inductor):
    model = _model(block=EpsAttribute)
    compiled = torch.compile(model, backend="mhc", dynamic=True)
    for eps in (0.2, 0.3):
        model[0].eps = eps
        _assert_equal(compiled, model)
    assert _captured() == WHOLE * 2


def test_training_gets_the_graph_of_plain_torch_compile(monkeypatch, caplog):
    seen = []
    monkeypatch.setattr(backend, "inductor", lambda module, *_: seen.append(module.code) or module)
    model, streams = _model(), torch.randn(3, M, H)
    with torch.enable_grad():
        for chosen in ("mhc", backend.inductor):
            torch.compile(model, backend=chosen)(streams).sum().backward()
    assert seen[0] == seen[1]
    assert "needs gradients" in reports[0].skipped and "torch.no_grad()" in caplog.text


def _equal_and_whole(model, *inputs, tolerance=1e-5):
    expected = model(*inputs)
    got = torch.compile(model, backend="mhc")(*inputs)
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance)
    assert [site.spec.op.kind for site in reports[-1].sites] == ["Pre", "Post"], reports
    assert not reports[-1].near_misses
    return got


TABLE = torch.tensor([0.5, 2.0])
REGION = torch.compiler.nested_compile_region(lambda s, r: s.site(r))


def _with_a_global(s, r):
    pre, post, comb = s.gates(r)
    return s.mix(r, pre * TABLE, post, comb)


@pytest.mark.parametrize(
    "step",
    [
        lambda s, r: checkpoint(s.site, r, use_reentrant=False),
        lambda s, r: s.site(r) * s.layer.bias.data,
        lambda s, r: REGION(s, r),
        _with_a_global,
    ],
    ids=["checkpoint", ".data", "region", "global"],
)
def test_sites_among_other_features_of_torch_compile(no_inductor, step):
    _equal_and_whole(Pieces(M, H, step), torch.randn(3, 5, M, H))


STREAMS = torch.randn(3, 5, M, H)


def test_streams_that_are_a_global_are_not_taken_for_a_weight(no_inductor):
    model = Pieces(M, H, Pieces.site)
    _equal_and_whole(lambda: model(STREAMS))


def test_a_model_that_switches_gradients_off_itself(no_inductor):
    model = Pieces(M, H, torch.no_grad()(lambda s, r: s.site(r)))
    with torch.enable_grad():
        assert not _equal_and_whole(model, torch.randn(3, 5, M, H)).requires_grad
        assert torch.is_grad_enabled()


@pytest.mark.parametrize("in_place", [True, False])
def test_a_parameter_that_forward_writes(no_inductor, in_place):
    def step(s, r):
        if in_place:
            s.base.mul_(2)
        else:
            s.base.data = s.base.data * 2
        return s.site(r)

    model, eager, streams = Pieces(M, H, step), Pieces(M, H, step), torch.randn(3, 5, M, H)
    compiled = torch.compile(model, backend="mhc")
    for _ in range(2):
        torch.testing.assert_close(compiled(streams), eager(streams))
    assert len(reports[0].sites) == 2 if in_place else "`.data`" in reports[0].skipped


def test_a_site_in_fp32_under_autocast(no_inductor):
    def step(s, r):
        post, comb, x = s.connection(r)
        return s.connection.mix(s.layer(x), r, post, comb)

    model = Pieces(M, H, step)
    model.connection = HyperConnection(M, H, Recipe(sinkhorn_iters=2))
    with torch.autocast("cpu"):
        _equal_and_whole(model, torch.randn(3, 5, M, H))


def test_a_site_that_autocast_rounds_is_a_near_miss(no_inductor):
    model, streams = Pieces(M, H, Pieces.site), torch.randn(3, 5, M, H)
    with torch.autocast("cpu"):
        got, expected = torch.compile(model, backend="mhc")(streams), model(streams)
    # Its POST is an op on bf16 streams, which rounds once where the model rounds twice.
    torch.testing.assert_close(got, expected, rtol=0, atol=2**-7 * expected.abs().max())
    assert [miss.reason for miss in reports[0].near_misses] == ["it rounds to torch.bfloat16"]


@pytest.mark.parametrize("stage", ["capture_live", "call_kernels", "inductor"])
def test_a_failed_rewrite_leaves_the_untouched_graph(no_inductor, monkeypatch, caplog, stage):
    def inductor(module, *_):
        if "ops.mhc" in module.code:
            raise KeyError("trouble")
        return module.forward

    monkeypatch.setattr(backend, "inductor", inductor)
    if stage != "inductor":
        monkeypatch.setattr(backend, stage, lambda *_: {}["trouble"])
    model = _model()
    _assert_equal(torch.compile(model, backend="mhc"), model)
    assert not _captured() and "its rewrite failed (KeyError: 'trouble')" in caplog.text


@pytest.mark.parametrize("name", ["Original", "Static", "hyper_connections"])
def test_published_forms_whose_weights_need_folding(no_inductor, name):
    model, x = (forms.FORMS | forms.PACKAGES)[name](M, H, 2), torch.randn(3, 7, H)
    compiled = torch.compile(model, backend="mhc")
    for _ in range(2):
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
        _change_weights(model)
    assert [s.spec.op.kind for s in reports[-1].sites] == ["Pre", "PostPre", "PostHead"]


@pytest.mark.parametrize("name", ["hyper_connections", "x_transformers"])
def test_the_kernels_need_only_the_diagonal_blocks_of_fn(monkeypatch, name):
    """Deterministic mode fills the blocks that are never written with NaN."""
    seen = []

    class Watching(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if "mhc_kernels.pre" in str(target):
                seen.append(args)
            return super().call_function(target, args, kwargs)

    monkeypatch.setattr(backend, "inductor", lambda module, *_: Watching(module).run)
    model = forms.PACKAGES[name](M, H, 2)
    site = model.layers[0][2].prepare if name == "x_transformers" else model[1]
    streams = torch.randn(3 * M, 7, H)
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(torch.compile(site, backend="mhc")(streams), site(streams))
    finally:
        torch.use_deterministic_algorithms(False)
    ((residual, fn, *_),) = seen
    assert residual.is_contiguous() and fn.isnan().sum() == fn.numel() // M * (M - 1)


def test_a_site_of_x_transformers_that_a_graph_break_cuts_in_two(no_inductor):
    """Its attention breaks the graph, so the first half of each site is compiled by itself."""
    connection = forms.PACKAGES["x_transformers"](M, H, 2).layers[0][2]
    streams = torch.randn(3 * M, 7, H)
    compiled = torch.compile(connection.prepare, backend="mhc")
    torch.testing.assert_close(compiled(streams), connection.prepare(streams))
    assert [site.spec.op.kind for site in reports[-1].sites] == ["Pre", "Post"]
    assert not reports[-1].near_misses


def test_a_transformers_model_generates(no_inductor):
    model = tiny_hf.deepseek_v4(depth=1, m=M, h=H * 4)
    ids, mask = tiny_hf.tokens(2, 5)
    options = {"attention_mask": mask, "max_new_tokens": 2, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **options)
    model.compile(backend="mhc")
    torch.testing.assert_close(model.generate(ids, **options).logits, expected.logits)
    assert _captured() == ["MhcPreEqualNorm", "MhcPostPreEqualNorm", "MhcPostHeadNorm"] * 2
