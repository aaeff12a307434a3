"""Tables that a model keeps outside itself, and failures that it catches while it is traced."""

import contextlib
import functools

import numpy as np
import pytest
import torch
from torch import nn

from mhc_export import InputError, export
from mhc_export.model_loader import trace

X = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
TABLE, LENGTH, TABLES, LAST = None, 0, {}, 0


def waves(n):
    return torch.arange(n).float().sin()[:, None]


cached = functools.lru_cache(waves)


def from_global(n):
    global TABLE, LENGTH
    if n > LENGTH:
        LENGTH = n
        TABLE = waves(n)
    return TABLE


def from_default(n, known={}):  # noqa: B006
    return known.setdefault(n, waves(n))


def in_closure():
    table = None

    def get(n):
        nonlocal table
        table = waves(n) if table is None else table
        return table

    return get


class Tables(nn.Module):
    shared = None

    def __init__(self):
        super().__init__()
        self.linear, self.own, self.closed = nn.Linear(8, 8), functools.cache(waves), in_closure()

    @staticmethod
    @functools.cache
    def static(n):
        return waves(n), None

    def forward(self, x):
        if self.shared is None:
            type(self).shared = waves(64)
        tables = (cached, from_global, from_default, self.own, self.closed)
        total = sum(table(64) for table in tables) + self.shared + self.static(64)[0]
        return self.linear(x) + (total + TABLES.setdefault("waves", waves(64)))[: x.shape[1]]


class Step(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        return self.step(x)


def test_cold_tables_export_and_stay_cold(tmp_path):
    model = Tables()
    assert export(model, X, tmp_path / "m.onnx").whole.passed
    assert (TABLE, LENGTH, TABLES, Tables.shared) == (None, 0, {}, None)
    result = model(X)
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result, model.linear(X) + 8 * waves(5))

    warm = cached(64)
    assert export(model, X, tmp_path / "m.onnx").whole.passed
    assert cached(64) is warm


def test_state_in_a_global_is_refused_by_name():
    def step(x):
        global LAST
        LAST = LAST + x.mean()
        return x + LAST

    with pytest.raises(InputError, match="forward changes LAST"):
        trace(Step(step), X)
    assert type(LAST) is int


@pytest.mark.parametrize(
    "is_large",
    [
        lambda x: bool(x.max() > 50),
        lambda x: x.max().item() > 50,
        lambda x: int(x.max()) > 50,
        lambda x: len(x[x > 50]) > 0,
        lambda x: not torch.equal(x, x.clamp_max(50)),
        lambda x: np.asarray(x).max() > 50,
    ],
)
def test_a_branch_on_values_is_refused_though_the_model_catches_the_error(is_large):
    def step(x):
        with contextlib.suppress(Exception):
            if is_large(x):
                return x / 100
        return x + 1

    with pytest.raises(InputError, match=r"catches the error(.|\n)*test_surroundings.py:\d+: "):
        trace(Step(step), X)


def test_other_errors_may_be_caught():
    def step(x):
        try:
            return x.mT.view(-1)
        except (RuntimeError, ValueError):
            return x.mT.reshape(-1)

    assert trace(Step(step), X).output_names == ("output",)
