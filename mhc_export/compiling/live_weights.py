"""Keeps a compiled graph right whatever values its weights take.

Capture works on values: it may fold several weights into one, or read an eps out of a buffer. But
Dynamo runs one graph for every layer of a model, and again after the weights have changed. So
capture is run twice, on two draws of made-up weights. What is equal in both is a true constant.
Everything else must be found again, in both, among the weights, and is then read from them on
each call.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from mhc_export.capture import aten
from mhc_export.gates.program import MAX_ROWS

_ATEN = torch.ops.aten
# Up to so many numbers are gathered one by one on each call. Rearranging a whole `fn` on each call
# would cost more than the kernels save.
_MOST_GATHERED = 1024
_LARGEST = 1 << 25
# If these give a weight back on two random draws, they always do. A clamp need not.
_REGULAR = aten.MOVES | {"cat", "concat", "stack", "add", "sub", "mul", "div", "neg"}

# A tensor's values in the first draw and in the second.
Pair = tuple[Tensor, Tensor]


def could_be_mhc(shape: Sequence[int]) -> bool:
    """Whether a weight of this shape could be a part of a site. Most large ones cannot."""
    return math.prod(shape) <= _LARGEST and (len(shape) < 2 or min(shape) <= MAX_ROWS)


def irregular(graph: Graph, names: Collection[str]) -> set[str]:
    """The weights that go through an operator whose effect made-up values might not show."""
    made_from: dict[Node, set[str]] = {}
    found: set[str] = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            made_from |= {node: {node.name}} if node.name in names else {}
        elif aten.holds_tensors(node):
            given = [made_from.get(source) for source in aten.data_inputs(node)]
            if None not in given:
                made_from[node] = {name for each in given for name in each or ()}
                found |= set() if aten.name(node) in _REGULAR else made_from[node]
    return found


def draw(shapes: Mapping[str, Sequence[int]], seed: int) -> dict[str, Tensor]:
    """Made-up weights, no two alike. The large ones overlap in memory."""
    options = {"generator": torch.Generator().manual_seed(seed), "dtype": torch.float32}
    longest = max(map(math.prod, shapes.values()), default=0)
    pool = 0.02 * torch.randn(longest + len(shapes), device="cpu", **options)  # type: ignore[call-overload]
    drawn = {}
    for index, (name, shape) in enumerate(shapes.items()):
        count = math.prod(shape)
        if count > _MOST_GATHERED:
            drawn[name] = pool[index : index + count].view(shape)
        else:  # positive, as a scalar may be a divisor or an eps
            values = 0.25 + torch.rand(count, device="cpu", **options)  # type: ignore[call-overload]
            drawn[name] = (values if len(shape) < 2 else (values - 0.75) / 4).view(shape)
    return drawn


@dataclass(frozen=True)
class Source:
    """How an op's parameter is read: `index` picks from `weights`, flattened, then `constants`."""

    weights: tuple[str, ...] = ()
    constants: tuple[float, ...] = ()
    index: tuple[int, ...] | None = None  # None takes them all, in order

    def build(self, graph: Graph, inputs: Mapping[str, Node], like: Tensor, device: object) -> Node:
        """Nodes that give the parameter, with the shape of `like`, from the graph's inputs."""
        call = graph.call_function
        place: dict[str, Any] = {"dtype": torch.float32, "device": device}
        parts = [
            call(_ATEN.reshape.default, (call(_ATEN.to.dtype, (inputs[name], torch.float32)), [-1]))
            for name in self.weights
        ]
        if self.constants:
            parts.append(call(torch.tensor, (self.constants,), place))
        node = call(_ATEN.cat.default, (parts,)) if len(parts) > 1 else parts[0]
        if self.index is not None:
            index = call(torch.tensor, (self.index,), place | {"dtype": torch.int64})
            node = call(_ATEN.index_select.default, (node, 0, index))
        return call(_ATEN.reshape.default, (node, list(like.shape)))


class Finder:
    """Looks for the parameters that capture made among the weights that it was given."""

    def __init__(self, first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> None:
        self._weights = {name: (first[name].flatten(), second[name].flatten()) for name in first}
        self._places = {
            key: (name, position)
            for name, pair in self._weights.items()
            if len(pair[0]) <= _MOST_GATHERED
            for position, key in enumerate(_keys(pair))
        }

    def source_of(self, values: Pair) -> Source | None:
        """None if the parameter is computed from weights, and not only picked from them."""
        values = values[0].flatten(), values[1].flatten()
        if torch.equal(*values):
            return Source(constants=tuple(values[0].tolist()))
        for name, pair in self._weights.items():
            if all(map(torch.equal, pair, values)):
                return Source((name,))
        if len(values[0]) > _MOST_GATHERED:
            return None
        keys = _keys(values)
        if any(key[0] != key[1] and key not in self._places for key in keys):
            return None
        names = tuple(dict.fromkeys(self._places[key][0] for key in keys if key[0] != key[1]))
        constants = tuple(dict.fromkeys(a for a, b in keys if a == b))
        order = [key for name in names for key in _keys(self._weights[name])]
        order += zip(constants, constants, strict=True)
        positions = {key: position for position, key in enumerate(order)}
        return Source(
            names, constants, None if order == keys else tuple(map(positions.__getitem__, keys))
        )


def _keys(values: Pair) -> list[tuple[float, float]]:
    return list(zip(values[0].tolist(), values[1].tolist(), strict=True))
