"""Describes an op that has been found, and the nodes that it will replace."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch.fx import Node

from mhc_export.capture import aten
from mhc_export.capture.algebra import NoMatchError
from mhc_export.capture.facts import Facts
from mhc_export.capture.grid import Axis, Grid, extent
from mhc_export.capture.region import Geometry, Region
from mhc_export.spec import MAX_WIDTH, Op, Recipe, Size, Slot, Spec
from mhc_export.tensors import STREAM_DTYPES


@dataclass(frozen=True, eq=False)
class Constant:
    """A parameter in the form that the op takes, and the model's tensors that it may come from."""

    value: torch.Tensor
    origins: tuple[Node, ...]

    @classmethod
    def made_from(cls, facts: Facts, value: torch.Tensor, nodes: Iterable[Node]) -> "Constant":
        """Make a constant whose origins are the stored tensors among `nodes`."""
        return cls(value, tuple(node for node in nodes if node in facts.stored))


@dataclass(frozen=True, eq=False)
class OutputOf:
    """An input that is another match's output, rounded to `dtype` if the model does that."""

    match: "Match"
    slot: Slot
    dtype: torch.dtype = torch.float32


# A node has the slot's elements in row-major order, unless the match has an order for it.
Input = Node | Constant | OutputOf


@dataclass(frozen=True, eq=False)
class Match:
    """One op, with its inputs and the nodes that it replaces."""

    spec: Spec
    tokens: tuple[Any, ...]  # the op's leading axes, as ints and SymInts
    inputs: Mapping[Slot, Input]
    outputs: Mapping[Slot, Node]  # the node that each output replaces, if the model has one
    # The nodes that the probe compares: `outputs`, before any cast to the streams' dtype.
    compared: Mapping[Slot, Node] = field(default_factory=dict)
    transposed: frozenset[Slot] = field(default_factory=frozenset)  # slots whose node holds Cᵀ
    module: str = ""
    bias: Constant | None = None  # the sublayer's bias, which is added to x before the op
    # For a node that has another layout, the permutation of the op's tensor that gives that.
    orders: Mapping[Slot, tuple[int, ...]] = field(default_factory=dict)
    before: Node | None = None  # a node that the op must precede, though it does not replace it

    def node(self, slot: Slot) -> Node:
        """Return an input that is a tensor of the graph."""
        return cast(Node, self.inputs[slot])

    def position(self, facts: Facts) -> Node:
        """Return the node that the op goes before: the first one that it replaces."""
        return facts.in_order(filter(None, [*self.outputs.values(), self.before]))[0]

    def is_placeable(self, facts: Facts) -> bool:
        """Whether all the op's inputs are computed before its position."""
        limit = facts.order[self.position(facts)]
        nodes = (node for node in self.inputs.values() if isinstance(node, Node))
        return all(facts.order[facts.root(node)] < limit for node in nodes)


def make_spec(op: Op, recipe: Recipe, geometry: Geometry, dtype: torch.dtype) -> Spec:
    """Make the op's spec. Raises NoMatchError for streams that the kernels do not take."""
    if dtype not in STREAM_DTYPES or geometry.h > MAX_WIDTH:
        raise NoMatchError(f"the kernels do not take {dtype} streams of width {geometry.h}")
    return Spec(op, Size(geometry.m, geometry.h, STREAM_DTYPES[dtype]), recipe)


def token_axes(region: Region, nodes: Iterable[Node]) -> tuple[Any, ...]:
    """Return the op's leading axes: those of the first of these tensors that is [..., M, H].

    Streams of another layout take them from a tensor whose tokens have axes of their own.
    """
    facts, geometry = region.facts, region.geometry
    for node, grid in region.grids() if region.layouts else ():
        axes = [d for d, dim in enumerate(grid.dims) if extent(dim, Axis.TOKEN) > 1]
        if geometry.fits(grid, Slot.RESIDUAL, False) and all(len(grid.dims[d]) == 1 for d in axes):
            return tuple(node.meta["val"].shape[d] for d in axes)
    for node in nodes:
        whole = facts.numel(node) == geometry.tokens * geometry.m * geometry.h
        if whole and facts.stream_sizes([node]) == [(geometry.m, geometry.h)]:
            axes = [d for d, size in enumerate(facts.shape(node)) if size != 1]
            return tuple(node.meta["val"].shape[: axes[-2]])
    raise NoMatchError("no tensor of it is [..., M, H]")


def axis_orders(
    region: Region, nodes: Mapping[Slot, Node], tokens: tuple[Any, ...]
) -> dict[Slot, tuple[int, ...]]:
    """Return a match's `orders` for these nodes. Raises NoMatchError if no permutation does it."""
    grids = {slot: region.values[node] for slot, node in nodes.items() if slot.is_stream}
    return {s: _order(region.facts, g, tokens) for s, g in grids.items() if not g.is_dense}


def _order(facts: Facts, streams: Grid, tokens: tuple[Any, ...]) -> tuple[int, ...]:
    """Return the permutation of [*tokens, M, H] or [*tokens, H] that has the order of `streams`."""
    rank = len(tokens) + 1 + (streams.cells.size > 1)
    order, pending = [], list(enumerate(map(facts.number, tokens)))
    for axis, size in streams.factors:
        if axis is not Axis.TOKEN:
            order.append(rank - 1 if axis is Axis.WIDTH else len(tokens))
        while axis is Axis.TOKEN and size > 1 and pending and not size % pending[0][1]:
            order.append(pending[0][0])
            size //= pending.pop(0)[1]
        if axis is Axis.TOKEN and size > 1:
            raise NoMatchError("it regroups the tokens")
    order += [axis for axis, _ in pending]
    if len(order) != rank:
        raise NoMatchError("it regroups the streams")
    return tuple(order)


def output_for(facts: Facts, node: Node, dtype: torch.dtype) -> tuple[Node, torch.dtype]:
    """Return the node that the op's output replaces, and the dtype that its streams must have.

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
    """Return the path of the innermost module that made the node."""
    stack = node.meta.get("nn_module_stack") or {}
    return next(reversed(stack.values()))[0] if stack else ""
