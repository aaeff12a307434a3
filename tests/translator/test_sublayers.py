"""What users put between PRE and POST. Each export checks itself at several sizes."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from mhc_export import export
from tests.checkpoint.saved_models import Function
from tests.onnx.running import IDS, WIDTH, assert_close, first_output, session, small


def heads(x):
    return x.unflatten(-1, (4, -1)).transpose(1, 2)


def one_head(self, x):
    return functional.scaled_dot_product_attention(self.linear(x), x, x, is_causal=True)


def shared_heads_and_hidden_rows(self, x):
    index = torch.arange(x.shape[1])
    mask, query = index[:, None] > index + 1, heads(self.linear(x))
    shared = heads(x)[:, :2]
    parts = (
        functional.scaled_dot_product_attention(query, shared, shared, given, enable_gqa=True)
        for given in (mask, torch.where(mask, 0.5, -torch.inf).to(x.dtype))
    )
    return sum(parts).transpose(1, 2).flatten(2)


def complex_rotation(self, x):
    angles = torch.outer(torch.arange(x.shape[1]).float(), torch.linspace(0, 1, WIDTH // 2))
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(2)


def routed(self, x):
    rows = x.flatten(0, 1)
    weights, chosen = self.linear(rows)[:, :3].softmax(-1).topk(2)
    result = torch.zeros_like(rows)
    for expert in range(3):
        row, rank = torch.where(chosen == expert)
        result.index_add_(0, row, (rows[row] + expert) * weights[row, rank, None])
    return result.view_as(x)


def in_place(self, x):
    y = self.linear(x)
    y[..., :4] = y[..., 4:8].clone() * 2
    y += x
    return functional.relu(y, inplace=True)


def conditional(self, x):
    return torch.cond(x.sum() > 0, lambda x: self.linear(x), lambda x: x.cos(), (x,))


def dtype_constants(self, x):
    return self.linear(x) * (1 + torch.finfo(x.dtype).eps) * torch.tensor(0.3, dtype=x.dtype)


def rounded_scalars(self, x):
    return functional.gelu(self.linear(x) * 0.3 + 0.7, approximate="tanh").abs() ** 0.3


def exported(forward, dtype, folder):
    torch.manual_seed(0)
    model = small(Function(forward, linear=nn.Linear(WIDTH, WIDTH))).to(dtype)
    report = export(model, IDS, folder / "model.onnx")
    assert report.sites and not report.near_misses
    assert all(valid == (1, None) for valid in report.ranges.values())
    assert {run.outcome for run in report.whole.runs} == {"passed"}
    return model, report


@pytest.mark.parametrize(
    "forward",
    [one_head, shared_heads_and_hidden_rows, complex_rotation, routed, in_place, conditional],
)
def test_in_fp32(forward, tmp_path):
    model, report = exported(forward, torch.float32, tmp_path)
    ids = IDS.repeat(3, 2)
    assert_close(first_output(session(report.path), ids), model(ids))


@pytest.mark.parametrize(
    "forward", [shared_heads_and_hidden_rows, dtype_constants, rounded_scalars]
)
def test_bf16_is_checked_as_closely_as_fp32(forward, tmp_path):
    _, report = exported(forward, torch.bfloat16, tmp_path)
    assert max(run.outputs[0].tolerance for run in report.whole.runs) < 2e-3
