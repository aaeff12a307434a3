"""`inspect`, and other operators that resemble mHC."""

import json

import torch
from torch import nn

import mhc_export
from mhc_export.cli.app import run
from testkit import spellings as sp
from testkit import tiny_hf
from testkit.capturing import traced
from tests.capture.test_mutations import Sorted


def test_sites_and_near_misses_are_listed(tmp_path, capsys):
    model = nn.Sequential(
        sp.Block(4, 16, sp.Spelling(sigmoid="tanh")),
        sp.Block(4, 16, sp.Spelling()),
        Sorted(4, 16, sp.Spelling()),
    )
    torch.export.save(traced(model, torch.randn(2, 5, 4, 16)), path := tmp_path / "model.pt2")
    assert run(["inspect", str(path)]) == 0
    text = capsys.readouterr().out
    assert "PRE + RMSNorm" in text and "sinkhorn_iters=2" in text and "torch.sort(" in text
    assert "24 rows" in text
    assert run(["inspect", str(path), "--strict", "--json"]) == 2
    report = json.loads(capsys.readouterr().out)
    assert [site["module"] for site in report["sites"]] == ["0", "1", "1", "2"]
    assert [miss["module"] for miss in report["near_misses"]] == ["2"]


def test_gates_for_each_channel_are_a_near_miss():
    model = tiny_hf.qwen4(1, layer_types=["indexed_attention"])
    report = mhc_export.inspect(model)
    assert all(site.stages[-1] == "POST" for site in report.sites)
    assert len(report.near_misses) >= 2
    assert all("each channel" in miss.reason for miss in report.near_misses)
    assert all("modeling_qwen4" in miss.source for miss in report.near_misses)
