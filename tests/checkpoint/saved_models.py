"""Small models, and files as users save them."""

import sys
import textwrap
import types
from unittest import mock

import torch
from torch import nn

from examples.small_model import Block

SOURCE = """
import torch
from torch import nn


def squash(x, gain=1.0, kind="tanh"):
    return getattr(torch, kind)(x * gain)


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.linear = nn.Linear(width, width)
        self.drop = nn.Dropout(0.5)
        self.act = squash
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.arange(width) / 8, persistent=False)

    def forward(self, ids):
        return self.head(self.drop(self.act(self.linear(self.embed(ids)) + self.shift)))


def build():
    return Net()
"""
IDS = torch.tensor([[1, 7, 10], [0, 3, 4]])


class Script:
    """A user's file, and the module that it was while they saved their model."""

    def __init__(self, folder, extra="", name="__main__", file="my_model.py"):
        self.path = folder / file
        self.path.write_text(SOURCE + textwrap.dedent(extra))
        self.module = types.ModuleType(name)
        with self._running():
            exec(self.path.read_text(), vars(self.module))

    def _running(self):
        return mock.patch.dict(sys.modules, {self.module.__name__: self.module})

    def save(self, value, name="model.pt", **options):
        with self._running():
            torch.save(value, self.path.parent / name, **options)
        return self.path.parent / name


class Function(nn.Module):
    """`function(self, x)` as a model with the given attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def block(m=4, h=6):
    torch.manual_seed(0)
    return Block(m, h, rounds=1)


def assert_graph_matches(traced, **sizes):
    inputs = traced.sample(sizes, seed=1)
    results = traced.program.module(check_guards=False).forward(*inputs)
    torch.testing.assert_close(tuple(results), traced.run(*inputs))


def is_mapped(tensor):
    """Whether the tensor's memory belongs to a file."""
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        for line in maps:
            span, _, _, _, inode = line.split()[:5]
            start, end = (int(address, 16) for address in span.split("-"))
            if start <= tensor.data_ptr() < end:
                return inode != "0"
    return False
