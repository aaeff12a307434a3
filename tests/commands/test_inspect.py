"""`inspect`, and other operators that resemble mHC."""

import json

import pytest
import torch
from hyper_connections import get_init_and_expand_reduce_stream_functions as classic
from hyper_connections import mc_get_init_and_expand_reduce_stream_functions as constrained
from torch import nn

import mhc_export
from mhc_export.cli.app import run
from testkit import spellings as sp
from testkit import tiny_hf
from testkit.capturing import traced
from tests.capture.test_mutations import ClampedLogits


def test_sites_and_near_misses_are_listed(tmp_path, capsys):
    model = nn.Sequential(sp.Block(4, 16, sp.Spelling()), ClampedLogits(4, 16, sp.Spelling()))
    torch.export.save(traced(model, torch.randn(2, 5, 4, 16)), path := tmp_path / "model.pt2")
    assert run(["inspect", str(path)]) == 0
    text = capsys.readouterr().out
    assert "PRE + RMSNorm" in text and "sinkhorn_iters=2" in text and "comb.clamp(" in text
    assert run(["inspect", str(path), "--strict", "--json"]) == 2
    report = json.loads(capsys.readouterr().out)
    assert [site["module"] for site in report["sites"]] == ["0", "0", "1"]
    assert [miss["module"] for miss in report["near_misses"]] == ["1"]


def _assert_other_operator(report):
    assert report.whole.passed and not report.whole.skipped
    assert not report.sites
    assert report.near_misses and all("another operator" in m.reason for m in report.near_misses)


@pytest.mark.parametrize("functions", [classic, constrained])
def test_the_hyper_connections_package(functions, tmp_path):
    torch.manual_seed(0)
    wrap, expand, reduce = functions(4)
    model = nn.Sequential(expand, *(wrap(dim=16, branch=nn.Linear(16, 16)) for _ in "ab"), reduce)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    _assert_other_operator(mhc_export.export(model, torch.randn(2, 5, 16), tmp_path / "m.onnx"))


def test_qwen4(tmp_path):
    model = tiny_hf.qwen4(1, layer_types=["indexed_attention"])
    _assert_other_operator(mhc_export.export(model, None, tmp_path / "m.onnx"))
