"""An op that has been found, and what it will replace."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch.fx import Node

from mhc_export.capture import aten
from mhc_export.capture.algebra import NoMatchError
from mhc_export.capture.facts import Facts
from mhc_export.capture.grid import Axis, Grid
from mhc_export.capture.region import Geometry
from mhc_export.spec import MAX_WIDTH, Op, Recipe, Size, Slot, Spec
from mhc_export.tensors import STREAM_DTYPES


@dataclass(frozen=True, eq=False)
class Constant:
    """A parameter in canonical form, and the model's own tensors that it may come from."""

    value: torch.Tensor
    origins: tuple[Node, ...]

    @classmethod
    def made_from(cls, facts: Facts, value: torch.Tensor, nodes: Iterable[Node]) -> "Constant":
        """`nodes` are the constants that were read, of which the stored ones are kept."""
        return cls(value, tuple(node for node in nodes if node in facts.stored))


@dataclass(frozen=True, eq=False)
class Result:
    """An output of another match, rounded to `dtype` if the model does that."""

    match: "Match"
    slot: Slot
    dtype: torch.dtype = torch.float32


# A node has the slot's elements in row-major order.
Input = Node | Constant | Result


@dataclass(frozen=True, eq=False)
class Match:
    """One op, with its inputs and the nodes that it replaces."""

    spec: Spec
    tokens: tuple[Any, ...]  # the op's leading axes, as ints and SymInts
    inputs: Mapping[Slot, Input]
    outputs: Mapping[Slot, Node]  # an output that no tensor of the model holds has none
    # The same, but before the model's own cast to the streams' dtype. The probe compares these.
    compared: Mapping[Slot, Node] = field(default_factory=dict)
    transposed: frozenset[Slot] = field(default_factory=frozenset)  # nodes that hold Cᵀ
    module: str = ""
    bias: Constant | None = None  # to be added to x first
    order: tuple[int, ...] = ()  # the permutation that gives R' the layout of its node, if any
    before: Node | None = None  # a node that the op must precede, though it does not replace it

    def node(self, slot: Slot) -> Node:
        """An input that is a tensor of the graph."""
        return cast(Node, self.inputs[slot])

    def position(self, facts: Facts) -> Node:
        """Where the op goes: before the first node that it replaces."""
        return facts.in_order(filter(None, [*self.outputs.values(), self.before]))[0]

    def is_placeable(self, facts: Facts) -> bool:
        """Whether all its inputs exist at its position."""
        limit = facts.order[self.position(facts)]
        nodes = (node for node in self.inputs.values() if isinstance(node, Node))
        return all(facts.order[facts.root(node)] < limit for node in nodes)


def make_spec(op: Op, recipe: Recipe, geometry: Geometry, dtype: torch.dtype) -> Spec:
    """Raises NoMatchError for streams that the kernels do not take."""
    if dtype not in STREAM_DTYPES or geometry.h > MAX_WIDTH:
        raise NoMatchError(f"the kernels do not take {dtype} streams of width {geometry.h}")
    return Spec(op, Size(geometry.m, geometry.h, STREAM_DTYPES[dtype]), recipe)


def token_axes(facts: Facts, nodes: Iterable[Node], geometry: Geometry) -> tuple[Any, ...]:
    """The leading axes of the first of these tensors that is [..., M, H]."""
    for node in nodes:
        whole = facts.numel(node) == geometry.tokens * geometry.m * geometry.h
        if whole and facts.stream_sizes([node]) == [(geometry.m, geometry.h)]:
            axes = [d for d, size in enumerate(facts.shape(node)) if size != 1]
            return tuple(node.meta["val"].shape[: axes[-2]])
    raise NoMatchError("no tensor of it is [..., M, H]")


def axis_order(facts: Facts, streams: Grid, tokens: tuple[Any, ...]) -> tuple[int, ...]:
    """The permutation of [*tokens, M, H] that has the elements in the order of `streams`.

    Models keep streams as [batch · M, sequence, H], for example. Empty if none is needed.
    """
    if streams.is_dense:
        return ()
    order, pending = [], list(enumerate(map(facts.number, tokens)))
    for axis, size in streams.factors:
        if axis is not Axis.TOKEN:
            order.append(len(tokens) + (axis is Axis.WIDTH))
        while axis is Axis.TOKEN and size > 1 and pending and not size % pending[0][1]:
            order.append(pending[0][0])
            size //= pending.pop(0)[1]
        if axis is Axis.TOKEN and size > 1:
            raise NoMatchError("it regroups the tokens")
    order += [axis for axis, _ in pending]
    if len(order) != len(tokens) + 2:
        raise NoMatchError("it regroups the streams")
    return tuple(order)


def settle(facts: Facts, node: Node, dtype: torch.dtype) -> tuple[Node, torch.dtype]:
    """The node that an op's output replaces, and the dtype that the op's streams must have.

    The op may round its output to `dtype` only if the model does so for every consumer.
    Otherwise it works on streams widened to fp32, and the model's own casts stay.
    """
    if aten.dtype(node) is dtype or dtype is torch.float64:
        return node, dtype
    users = facts.consumers(node)
    if len(users) == 1 and aten.name(users[0]) in aten.CASTS and aten.dtype(users[0]) is dtype:
        return users[0], dtype
    return node, torch.float32


def module_of(node: Node) -> str:
    """The path of the innermost module that made the node."""
    stack = node.meta.get("nn_module_stack") or {}
    return next(reversed(stack.values()))[0] if stack else ""
