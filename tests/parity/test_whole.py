"""The whole-model check passes a right file, and never passes what it has not compared."""

import json

import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from mhc_export import MismatchError, UnavailableError, export, verify
from mhc_export.cli.app import run
from mhc_export.model_loader import trace
from mhc_export.onnx import batch_record, storage
from mhc_export.parity import comparison, running
from mhc_export.parity.distance import Agreement, worst_error
from mhc_export.parity.oracle import FP32_TOLERANCE, Oracle, Outcome, outcome_of
from mhc_export.parity.ties import Choice
from mhc_export.parity.vocabulary import KEPT
from tests.checkpoint.saved_models import Function
from tests.parity import spoiling as spoil

X = torch.randn(4, 25, 8, generator=torch.Generator().manual_seed(0))


def metadata(path, key):
    return json.loads({entry.key: entry.value for entry in onnx.load(path).metadata_props}[key])


def routed(self, x):
    return x.gather(-1, x[..., :4].argmax(-1, keepdim=True) + 4).expand_as(x)


@pytest.mark.parametrize(
    ("gap", "change", "outcome"),
    [
        (1e-6, lambda other: other, Outcome.PASSED),
        (0.1, lambda other: other, Outcome.FAILED),
        (0, lambda other: other, Outcome.FAILED),  # argmax promises the first of equal scores
        (1e-6, lambda other: other + 0.01, Outcome.FAILED),
        (1e-6, lambda other: torch.nan, Outcome.FAILED),
    ],
)
def test_only_a_near_tie_allows_another_route_which_is_then_compared(gap, change, outcome):
    x = X.clone()
    x[0, 0, :4] = torch.tensor([3, 3 - gap, 0, 0])
    oracle = Oracle(trace(Function(routed), x))
    (got,), (scores, indices) = oracle.expected([x]), x[..., :4].topk(1)
    got = got.clone()
    got[0, 0], indices[0, 0] = change(x[0, 0, 5]), 1
    assert outcome_of(oracle.judge([x], [got], [Choice.of(scores, indices, -1)])) is outcome


def test_a_model_whose_scores_all_tie_is_compared_in_every_row(tmp_path):
    def forward(self, x):
        return x.gather(-1, (x - 1).relu().topk(3, sorted=False).indices).sum(-1)

    whole = export(Function(forward), X, tmp_path / "model.onnx").whole
    assert {run.outcome for run in whole.runs} == {"passed"}


def test_a_sensitive_model_gets_the_tolerance_of_its_own_noise_or_is_not_written(tmp_path):
    def model(gain):
        return Function(lambda self, x: (x.softmax(-1) * gain).sin())

    whole = export(model(5e3), X, tmp_path / "model.onnx").whole
    assert FP32_TOLERANCE < max(run.outputs[0].error for run in whole.runs) <= 1.6e-3
    with pytest.raises(UnavailableError, match=r"(?s)too sensitive to rounding.*--no-check"):
        export(model(1e6), X, tmp_path / "chaotic.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def lacks_a_kernel():
    torch.manual_seed(0)
    return Function(lambda self, x: self.linear(x).double().atan().float(), linear=nn.Linear(8, 8))


def test_where_a_kernel_is_lacking_the_reference_evaluator_compares(tmp_path):
    model = lacks_a_kernel()
    report = export(model, X, tmp_path / "model.onnx")
    assert report.whole.passed and "Atan" in report.whole.stand_in
    assert {each.provider: each.loads for each in report.providers}["CPU"] is False
    assert (
        not verify(model, spoil.spoiled(report.path, spoil.weight("linear.bias"), tmp_path), X)
        .backends[0]
        .whole.passed
    )


def test_what_cannot_be_compared_is_written_only_with_no_check(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(running, "_EVALUATOR_LIMIT", 0)
    source, out = str(tmp_path / "model.pt2"), tmp_path / "model.onnx"
    torch.export.save(torch.export.export(lacks_a_kernel(), (X,)), source)
    assert run([source, "--out", str(out)]) == 3
    assert "--no-check" in capsys.readouterr().err and not out.exists()
    assert run([source, "--out", str(out), "--no-check"]) == 0
    assert "not compared" in capsys.readouterr().out
    assert metadata(out, "mhc_export.check") == {"checked": False}
    assert run(["verify", source, str(out)]) == 3
    assert "Passed" not in capsys.readouterr().out


def test_an_unchecked_file_takes_size_one_only_where_the_graph_holds(tmp_path):
    model = Function(lambda self, x: x * 2 if x.shape[1] == 1 else x + 1)
    report = export(model, X, tmp_path / "model.onnx", check=False)
    assert not report.whole.passed and report.ranges == {"batch": (1, None), "seq": (2, None)}
    checked = verify(model, report.path, X)
    assert checked.passed and "The file was exported with --no-check." in checked.notes


def test_a_model_that_gives_only_nan_is_not_passed(tmp_path):
    with pytest.raises(UnavailableError, match="holds NaN in PyTorch"):
        export(Function(lambda self, x: (-x.exp()).sqrt()), X, tmp_path / "model.onnx")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_code_that_leaves_its_trace_at_long_lengths_is_named(dtype, tmp_path):
    def forward(self, x):  # by less than bf16 rounds
        return x + (0 if torch.compiler.is_exporting() else 0.002 * (x.shape[1] > 200))

    with pytest.raises(MismatchError, match=r"(?s)seq=259: failed.*equals the traced graph"):
        export(Function(forward), X.to(dtype), tmp_path / "model.onnx")


def test_both_sides_of_a_window_a_chunk_and_a_top_k_are_run(tmp_path):
    def forward(self, x):
        places = torch.arange(x.shape[1])
        near = (x.sum(-1) * (places > 90))[:, None]
        scores = functional.avg_pool1d(functional.pad(near, (0, 3)), 4)
        return functional.pad(scores, (0, 512), value=-9.0).topk(512).values

    report = export(Function(forward), X, tmp_path / "model.onnx")
    assert {run.sizes["seq"] for run in report.whole.runs} >= {90, 91, 2048, 2049}
    longest = report.whole.longest["seq"]
    assert longest > 2052 and f"seq={longest}" in report.whole.lines()[-1]
    assert metadata(report.path, "mhc_export.check")["longest"]["seq"] == longest


def test_an_edge_beyond_the_budget_is_reported(tmp_path):
    def forward(self, x):
        return (x @ x.mT).tril(-100_000).sum(-1)

    whole = export(Function(forward), X, tmp_path / "model.onnx").whole
    assert whole.passed and whole.longest["seq"] < 4097 and whole.unreached == {"seq": 100_000}
    assert "beyond the budget: seq=100000" in whole.lines()[-1]


@pytest.mark.parametrize("cuttable", [True, False])
def test_memory_does_not_grow_with_vocabulary_times_tokens(cuttable, tmp_path, monkeypatch):
    words, largest = 100_000, []

    def forward(self, ids):
        logits = self.head(self.table(ids) + torch.arange(ids.shape[1])[:, None] // 200)
        return logits.tanh() if cuttable else logits.view(*ids.shape, words).tanh()

    def results(self, inputs, run=comparison.Comparison.results):
        found = run(self, inputs)
        largest.append(found.outputs[0].shape)
        return found

    monkeypatch.setattr(comparison.Comparison, "results", results)
    model = Function(forward, table=nn.Embedding(9, 4), head=nn.Linear(4, words))
    whole = export(model, torch.randint(9, (2, 7)), tmp_path / "model.onnx").whole
    assert whole.passed and max(shape.numel() for shape in largest) <= 1 << 24
    assert largest[0][-1] == words
    if cuttable:
        assert whole.longest["seq"] > 200 and largest[-1][-1] == KEPT
    else:
        assert whole.longest["seq"] > 100


def test_the_check_compiles_nothing(tmp_path):
    def refuse(graph, inputs):
        compiled.append(graph)
        return graph

    compiled, function = [], torch.compile(lambda x: x.sin() + 1, backend=refuse)
    assert export(Function(lambda self, x: function(x)), X, tmp_path / "model.onnx").whole.passed
    assert not compiled


@pytest.mark.parametrize(("axis", "independent"), [(1, True), (0, False)])
def test_the_file_records_whether_rows_are_independent(axis, independent, tmp_path):
    report = export(Function(lambda self, x: x.cumsum(axis)), X, tmp_path / "model.onnx")
    assert report.independent_rows is independent
    assert batch_record.is_proven(storage.load(report.path)) is independent


@given(st.integers(1, 600_000), st.floats(1e-3, 1), st.randoms(use_true_random=False))
def test_one_wrong_element_shows_wherever_it_lies(count, change, draw):
    expected, place = torch.ones(count), draw.randrange(count)
    expected[place - 1] = -torch.inf if count > 1 else 1
    got = expected.clone()
    assert worst_error(got, expected) == 0
    got[place] += change
    assert worst_error(got, expected) == pytest.approx(change / 2, rel=1e-3)


def test_agreement_is_the_mean_kl_divergence_and_the_share_of_equal_first_words():
    got, expected = X[:2], X[2:]
    found = Agreement().including(got[:1], expected[:1]).including(got[1:], expected[1:])
    kl = functional.kl_div(got.log_softmax(-1), expected.softmax(-1), reduction="sum") / 50
    top1 = (got.argmax(-1) == expected.argmax(-1)).float().mean()
    assert (found.tokens, found.kl, found.top1) == pytest.approx((50, kl.item(), top1.item()))
