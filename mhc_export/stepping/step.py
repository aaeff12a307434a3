"""One step of generation: the model's own graph on the new tokens, with attention over a cache.

Padding takes no position, and no real token sees it. Its own logits, keys and values are zeros.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, traceback

from mhc_export.aliasing import named_arguments
from mhc_export.graphs import op_name
from mhc_export.hf.shape_check import exact_shape
from mhc_export.stepping.attention import SDPA, operands
from mhc_export.stepping.plan import StepPlan, TokenAxes
from mhc_export.stepping.replay import Replay, Values, inputs_of
from mhc_export.torch_internals.symbolic import assume, expression


def step(plan: StepPlan, input_ids: Tensor, mask: Tensor, *cache: Tensor) -> dict[str, Any]:
    """Compute the logits of the new tokens, and the cache with those tokens added."""
    batch, length = input_ids.shape
    assume(mask.shape[0] == batch)
    assume(mask.shape[1] >= length)
    graph, replay = plan.graph, _Step(plan, batch, length, mask, cache)
    with traceback.preserve_node_meta():
        (logits,) = replay.run(
            [graph.logits], {graph.ids: input_ids.to(graph.ids.meta["val"].dtype)}
        )
    logits = logits if logits.ndim == 3 else logits.unsqueeze(1)
    padding = (mask[:, -1:] == 0) if plan.last_only else replay.padding
    present = {entry.name: replay.present[entry.name] for entry in plan.entries}
    return {"logits": logits.masked_fill(padding.unsqueeze(-1), 0), "present": present}


class _Recorded(Replay):
    """Gives each new node the module and the line of the node that it repeats."""

    def call(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call a node's operator."""
        with traceback.set_current_meta(node):
            return super().call(node, args, kwargs)


class _Step(_Recorded):
    """Replays the graph on the new tokens, and gives each attention the cached ones too."""

    def __init__(
        self, plan: StepPlan, batch: Any, length: Any, mask: Tensor, cache: Sequence[Tensor]
    ) -> None:
        super().__init__(plan.graph, batch, length)
        self.plan, self.total, self.real = plan, mask.shape[1], mask != 0
        self.whole = _Recorded(plan.graph, batch, self.total)  # computes for every token so far
        self.past = dict(zip((entry.name for entry in plan.entries), cache, strict=True))
        self.present: dict[str, Tensor] = {}
        self.masks = {mask: own for a in plan.attentions for mask, own in a.masks.items()}
        self.sdpa_nodes = {a.value.user for a in plan.attentions if not a.steps}
        self.steps = {node for a in plan.attentions for node in a.steps}
        self.looked_up: dict[tuple[Node, TokenAxes, Any], Tensor] = {}
        # A slice of the last tokens would make the trace compare the two lengths.
        self.places = torch.arange(self.total - length, self.total)
        self.padding = mask.index_select(1, self.places) == 0

    def sources(self, node: Node) -> list[Node]:
        """List what `compute` needs. It makes tables and masks anew, and keys from the cache."""
        entries = [entry for entry in self.plan.entries if entry.operand.user is node]
        sources = inputs_of(node)
        if entries:
            replaced = {entry.operand.place for entry in entries}
            sources = [n for place, n in enumerate(operands(node)) if place not in replaced]
        return [n for n in sources if n not in self.plan.tables] + [e.node for e in entries]

    def compute(self, node: Node, values: Values) -> Any:
        """Compute the value of one node, for the new tokens."""
        tables = [source for source in inputs_of(node) if source in self.plan.tables]
        if tables and node not in self.sdpa_nodes:
            values = {**values, **{table: self._table(table, node) for table in tables}}
        entries = [entry for entry in self.plan.entries if entry.operand.user is node]
        if not entries:
            return super().compute(node, values)

        tensors = [values.get(operand) for operand in operands(node)]
        for entry in entries:
            new = entry.packed(values[entry.node]).masked_fill(self.padding[:, None, :, None], 0)
            shape = entry.shape(self.batch, self.total - self.length)
            held = torch.cat((exact_shape(self.past[entry.name], shape), new), 2)
            self.present[entry.name] = held
            known = {entry.node: entry.unpacked(held)}
            (tensors[entry.operand.place],) = self.whole.run([entry.operand.node], known)
        if op_name(node) == SDPA:
            given = named_arguments(node.target, node.args, node.kwargs)
            settings = {name: given[name] for name in ("scale", "enable_gqa")}
            return self.call(node, (*tensors, self._visible(node)), settings)
        args = (node.args[0], tensors) if op_name(node) == "einsum" else tensors
        return self.call(node, args, node.kwargs)

    @cached_property
    def positions(self) -> Tensor:
        """How many real tokens come before each new one: [batch, seq]."""
        return (self.real.long().cumsum(1).index_select(1, self.places) - 1).clamp_min(0)

    @cached_property
    def visible(self) -> Tensor:
        """Which keys each query sees, [batch, 1, seq, total]. Padding sees its own too."""
        keys, queries = torch.arange(self.total), self.places.unsqueeze(1)
        return (keys <= queries) & (self.real[:, None, None] | (keys == queries))

    def _visible(self, scores: Node) -> Tensor:
        """Shape `visible` to broadcast over a node whose last axis but one holds the queries."""
        layout = self.plan.layout(scores)
        rows = self._by_row(self.visible, scores, layout)
        if layout.rows == -3:
            return rows.squeeze(1)
        return rows[(slice(None), *[None] * (-4 - layout.rows))]

    def _table(self, table: Node, user: Node) -> Tensor:
        """Compute what `user` reads in place of a tensor that depends on positions alone."""
        if user in self.steps and (mask := self.masks.get(table)):
            dtype = table.meta["val"].dtype
            if dtype is torch.bool and mask.seen != mask.hidden:
                return self._visible(user) if mask.seen else ~self._visible(user)
            seen, hidden = (torch.full((), value, dtype=dtype) for value in mask)
            return torch.where(self._visible(user), seen, hidden)
        layout = self.plan.table_layout(table, user)
        own = table.meta["val"]
        has_rows = own.ndim >= -layout.rows and isinstance(own.shape[layout.rows], torch.SymInt)
        positions = self._by_row(self.positions, table if has_rows else user, layout)
        key = table, layout, str(positions.shape)
        if key not in self.looked_up:
            self.looked_up[key] = _at(self.whole.run([table], {})[0], positions, layout)
        return self.looked_up[key]

    def _by_row(self, tensor: Tensor, like: Node, layout: TokenAxes) -> Tensor:
        """Repeat the rows of `tensor` for a node that has heads or streams in its batch axis."""
        size = like.meta["val"].shape[layout.rows]
        if expression(size) == self.graph.batch:
            return tensor
        return tensor.index_select(0, torch.arange(self.size(size)) // layout.run % self.batch)


def _at(table: Tensor, positions: Tensor, layout: TokenAxes) -> Tensor:
    """Look up each row's entries of a table, at its `positions` [rows, seq]."""
    if table.is_complex():
        pairs = TokenAxes(layout.rows - 1, layout.run, layout.tokens - 1)
        return torch.view_as_complex(_at(torch.view_as_real(table), positions, pairs))
    table = table[(None,) * max(-layout.rows - table.ndim, 0)]
    table = table.movedim((layout.rows, layout.tokens), (0, 1))
    rest = table.shape[2:]
    index = positions[(..., *[None] * len(rest))].expand(-1, -1, *rest)
    found = table.expand(positions.shape[0], *table.shape[1:]).gather(1, index)
    return found.movedim((0, 1), (layout.rows, layout.tokens))
