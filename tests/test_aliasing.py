"""The alias analysis sees every way in which two values share memory, and no others."""

import io

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

from mhc_export.aliasing import Aliases
from mhc_export.graphs import made_functional


def in_autocast(y):
    with torch.autocast("cpu", torch.bfloat16):
        return y[0]


VIEWS = {
    "einsum": lambda y: torch.einsum("bti->bit", y),
    "type_as": lambda y: y.type_as(y + 1),
    "broadcast_tensors": lambda y: torch.broadcast_tensors(y + 1, y)[1],
    "idle dropout": lambda y: torch.dropout(y, 0.5, False),
    "split": lambda y: y.split(2, -1)[1],
    "contiguous at batch 1": lambda y: y.transpose(0, 1).contiguous(),
    "sum_to_size at batch 1": lambda y: y.sum_to_size(1, 3, 4),
    "autocast": in_autocast,
}
COPIES = {
    "clone": lambda y: y.clone(),
    "cast": lambda y: y.double(),
    "einsum that sums": lambda y: torch.einsum("bti->bt", y),
    "the other of broadcast's operands": lambda y: (y + 1).type_as(y),
}


class Writes(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        self.step(y := x.sin()).add_(1)
        return y


@pytest.mark.parametrize("name", [*VIEWS, *COPIES])
def test_a_write_reaches_exactly_the_values_that_may_share_memory(name):
    model = Writes((VIEWS | COPIES)[name])
    program = torch.export.export(model, (torch.ones(2, 3, 4),), dynamic_shapes=({0: Dim.AUTO},))
    torch.export.save(program, file := io.BytesIO())
    for graph in (program.graph, torch.export.load(file).graph):
        written = {node.name for node in Aliases(graph).written()}
        assert ("sin" in written) == (name in VIEWS)
        assert "x" not in written


def test_a_write_in_a_block_reaches_its_operand():
    def step(y):
        with torch.autocast("cpu", torch.bfloat16):
            return y[0].mul_(2) + 1

    graph = torch.export.export(Writes(step), (torch.ones(2, 3),)).graph
    assert "sin" in {node.name for node in Aliases(graph).written()}


def test_inputs_alias_if_they_share_memory():
    base = torch.ones(2, 3)
    trace = make_fx(lambda a, b, c: (a.add_(1), b + c), tracing_mode="fake", pre_dispatch=True)
    graph = trace(base[0], base, torch.ones(3)).graph
    a, b, c = graph.find_nodes(op="placeholder")
    assert Aliases(graph).written() & {a, b, c} == {a, b}


@pytest.mark.parametrize("name", ["einsum", "type_as", "broadcast_tensors", "autocast"])
def test_a_write_through_a_view_survives_being_made_functional(name):
    model, x = Writes(VIEWS[name]), torch.ones(2, 3, 4)
    assert torch.equal(made_functional(torch.export.export(model, (x,))).module()(x), model(x))
