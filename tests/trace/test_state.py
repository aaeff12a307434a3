"""State and randomness are refused by name, caches are not, and the model never changes."""

import copy
import random
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from mhc_export import LoadOptions, export
from mhc_export.errors import InputError
from mhc_export.model_loader import load, trace
from tests.onnx.running import first_output, session

X = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))


class Box:
    total = 0


class Model(nn.Module):
    """`step(self, x)`, with state of every kind at hand."""

    def __init__(self, step):
        super().__init__()
        self.step, self.weight = step, nn.Parameter(torch.full((8,), 2.0))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("spread", torch.ones(8))
        self.register_buffer("keys", torch.zeros(4, 64, 8), persistent=False)
        self.plain, self.array, self.box = torch.zeros(8), np.zeros(1), Box()
        self.count, self.first, self.past, self.tables = 0, None, deque(maxlen=3), {}

    def forward(self, x):
        return self.step(self, x)

    def contents(self):
        tensors = dict(self.named_buffers()) | {"weight": self.weight, "plain": self.plain}
        others = [
            self.array.tolist(),
            vars(self.box),
            self.count,
            self.first,
            self.past,
            self.tables,
        ]
        return copy.deepcopy(({k: v.tolist() for k, v in tensors.items()}, others))


def put(owner, name, value):
    setattr(owner, name, value)
    return value


def in_autocast(self, x):
    with torch.autocast("cpu", enabled=False):
        return x + self.mean[:1].add_(1)


def through_data(self, x):
    self.weight.data = self.weight.data * 0.5
    return x * self.weight


def in_array(self, x):
    self.array += 1
    return x * float(self.array[0])


def queued(self, x):
    self.past.append(x)
    return sum(self.past)


def keeps_the_first(self, x):
    if self.first is None:
        self.first = x.mean()
    return x - self.first


STATEFUL = [
    ("calls", lambda s, x: x + s.calls.add_(1)),
    ("mean", lambda s, x: x + put(s, "mean", s.mean * 0.999 + 0.001 * x.mean((0, 1)))),
    ("mean", in_autocast),
    ("plain", lambda s, x: x + s.plain.add_(1)),
    ("weight", lambda s, x: x * s.weight.mul_(0.5)),
    ("weight", through_data),
    ("count", lambda s, x: x * put(s, "count", s.count + 1)),
    ("count", lambda s, x: x * (2 if put(s, "count", s.count + 1) > 1000 else 1)),
    ("calls", lambda s, x: torch.where(s.calls.add_(1) > 1000, x, -x)),
    ("box.total", lambda s, x: x + put(s.box, "total", s.box.total + 1)),
    ("array", in_array),
    ("past", queued),
    ("first", keeps_the_first),
    ("calls", lambda s, x: s.calls.add_(x.sum())),
]


@pytest.mark.parametrize(("name", "step"), STATEFUL)
def test_state_is_refused_by_name_and_left_as_it_was(name, step):
    model = Model(step)
    before = model.contents()
    with pytest.raises(InputError, match=f"keeps state between calls: forward changes {name},"):
        trace(model, X)
    assert model.contents() == before
    assert_close(load(model, X).run(X)[0], Model(step).requires_grad_(False)(X))
    assert model.contents() == before


def test_state_is_refused_in_a_converted_model_and_in_a_program():
    model = Model(STATEFUL[0][1])
    program = torch.export.export(model, (X,))
    for source, dtype in [(model, "fp16"), (program, None), (program.run_decompositions({}), None)]:
        with pytest.raises(InputError, match="forward changes calls,"):
            trace(source, X, LoadOptions(dtype=dtype))
    assert model.calls == 0


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("aten.dropout", lambda s, x: F.dropout(x, 1e-6)),
        ("aten.randn_like", lambda s, x: x + torch.randn_like(x)),
        ("aten.normal_", lambda s, x: [x[:, 0].normal_(), x][1]),
        ("attention", lambda s, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)),
        ("from random,", lambda s, x: x * random.random()),
        ("from numpy.random,", lambda s, x: x if np.random.rand() < 0.5 else -x),
    ],
)
def test_randomness_is_refused_by_name(name, step):
    with pytest.raises(InputError, match=name) as caught:
        trace(Model(step), X)
    assert "from" in name or "test_state.py" in str(caught.value)
    trace(Model(step), X, for_export=False)


def harmless(self, x):
    """A cache of each usual kind, statistics that nothing reads, and randomness that is off."""
    batch, length, _ = x.shape
    if "ramp" not in self.tables:
        self.tables["ramp"] = torch.arange(64.0)
    self.keys[:batch, :length] = x * self.weight
    self.calls += 1
    self.count += 1
    self.first = x
    self.past.append(length)
    F.batch_norm(x.flatten(0, 1).repeat(2, 1), self.mean, self.spread, training=True)
    if torch.rand([]) is None or random.random() > 1:
        return x
    x = F.dropout(F.dropout(x, 0.5, self.training), 0.0) + 0.0 * torch.randn_like(x)
    attended = F.scaled_dot_product_attention(x[None], x[None], x[None])[0]
    return attended + self.keys[:batch, :length] + self.tables["ramp"][:length, None]


def test_caches_export_and_stay_empty(tmp_path):
    model = Model(harmless)
    before = model.contents()
    export(model, X, tmp_path / "model.onnx")
    traced = trace(model, X)
    traced.program.module()(X)
    assert model.contents() == before
    x = torch.randn(3, 11, 8)
    with torch.no_grad():
        expected = model.eval()(x)
    assert_close(first_output(session(tmp_path / "model.onnx"), x), expected)


def test_a_function_that_asks_to_be_compiled_is_not():
    def backend(*_):
        raise AssertionError("compiled")

    double = torch.compile(lambda x: x * 2, backend=backend)
    assert_close(trace(Model(lambda s, x: double(x)), X).run(X)[0], X * 2)
