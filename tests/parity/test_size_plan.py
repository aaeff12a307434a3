"""The sizes that a check runs stay within its memory."""

import pytest
import torch

import mhc_export
from mhc_export.parity import size_plan


class Summed(torch.nn.Module):
    """Takes many inputs, as a decoder takes the cache of each layer."""

    def forward(self, *states):
        return sum(states)


@pytest.mark.parametrize(
    ("most", "batch"), [(8 * 4 * 131, 131), (8 * 4 * 131 - 1, 67), (8 * 4 * 20, 19)]
)
def test_the_large_batch_shrinks_until_all_inputs_fit(most, batch, monkeypatch, tmp_path):
    monkeypatch.setattr(size_plan, "_MOST_INPUTS", most)
    states = tuple(torch.randn(3, 4) for _ in range(8))
    report = mhc_export.export(Summed(), states, tmp_path / "m.onnx")
    assert report.whole.passed
    assert max(run.sizes["batch"] for run in report.whole.runs) == batch
