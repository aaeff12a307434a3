"""Proves that tokens meet only in causal attention, and decides what a step must remember."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from mhc_export.aliasing import named_arguments
from mhc_export.graphs import op_name
from mhc_export.stepping.attention import Attention, Operand, find_attention, token_axes
from mhc_export.stepping.replay import Replay, WholeGraph, inputs_of, is_pointwise, refusal
from mhc_export.trace.rows import rules as row_rules
from mhc_export.trace.rows.follower import ROWS, Follower, Rows, State

_COPIES = (*row_rules.MOVES, *row_rules.RESHAPES, "expand", "repeat", "repeat_interleave")
_BROADCASTS = ("where", "masked_fill", "expand_as")


class TokenAxes(NamedTuple):
    """Where a tensor has its rows and its tokens. Axes are counted from the end."""

    rows: int
    run: int  # how many neighbours along `rows` belong to one row of the batch
    tokens: int


@dataclass(frozen=True)
class CachedTensor:
    """The keys or the values of one attention, held in a file as [batch, heads, past, width]."""

    name: str  # such as "0.key"
    operand: Operand
    node: Node  # the tensor that is kept. The operand is a copy of it, perhaps with more heads.
    layout: TokenAxes

    @property
    def inner(self) -> list[int]:
        """The sizes of the node's other axes."""
        shape = self.node.meta["val"].shape
        outer = (self.layout.rows, self.layout.tokens)
        return [int(shape[axis]) for axis in range(-len(shape), 0) if axis not in outer]

    def shape(self, batch: Any, length: Any) -> tuple[Any, ...]:
        """Return the tensor's shape in the file."""
        return batch, math.prod(self.inner[:-1]), length, self.inner[-1]

    def packed(self, tensor: Tensor) -> Tensor:
        """Arrange a value of the node as the file holds it."""
        moved = tensor.movedim((self.layout.rows, self.layout.tokens), (0, -2))
        return moved.unsqueeze(1) if moved.ndim == 3 else moved.flatten(1, -3)

    def unpacked(self, held: Tensor) -> Tensor:
        """Arrange a tensor of the file as the node has it. This undoes `packed`."""
        if len(heads := self.inner[:-1]) != 1:
            held = held.unflatten(1, heads) if heads else held.squeeze(1)
        return held.movedim((0, -2), (self.layout.rows, self.layout.tokens))


class StepPlan:
    """How to compute a graph for new tokens only. Raises InputError if that cannot be done."""

    def __init__(self, graph: WholeGraph) -> None:
        self.graph = graph
        nodes = graph.needed([graph.logits], inputs_of)
        self.attentions = find_attention(graph, nodes)
        self._rows, self._tokens = Follower([graph.batch]), _Tokens(graph, self.attentions)
        for follower, reason in (
            (self._tokens, "this step mixes tokens, or depends on their number, outside attention"),
            (self._rows, "this step may mix the rows of a batch"),
        ):
            inputs = graph.program.graph.find_nodes(op="placeholder")
            given: list[State] = [Rows(1) if node is graph.ids else None for node in inputs]
            follower.through(graph.program.graph_module, given)
            if isinstance(spoiler := follower.states[graph.logits], Node):
                raise refusal(spoiler, reason)
        self.last_only = graph.logits in self._tokens.of_last
        self._refuse_other_outputs()

        # A table depends on positions and not on the ids, as rotary angles do.
        self.tables = {n for n in nodes if n not in graph.of_ids and token_axes(graph, n)}
        self.entries = [
            self._entry(f"{index}.{part}", operand)
            for index, attention in enumerate(self.attentions)
            for part, operand in (("key", attention.key), ("value", attention.value))
        ]
        if not self.entries:
            raise refusal(graph.logits, "the model has no attention, so there is nothing to keep")

    def layout(self, node: Node) -> TokenAxes:
        """Return the node's layout. Raises InputError unless rows and tokens have separate axes."""
        if (found := self._layout(node)) is None:
            raise refusal(node, "this step needs the batch and the tokens on axes of their own")
        return found

    def table_layout(self, table: Node, user: Node) -> TokenAxes:
        """Return the layout that `user` needs a table in, once each row has its own positions."""
        if own := self._layout(table):
            return own
        if not (is_pointwise(user) or op_name(user) in _BROADCASTS):
            raise refusal(user, "positions must be added to tokens, or multiply them, one by one")
        return self.layout(user)

    def _layout(self, node: Node) -> TokenAxes | None:
        state, tokens = self._rows.states.get(node), token_axes(self.graph, node)
        if not (isinstance(state, Rows) and tokens):
            return None
        value = node.meta["val"]
        rows, lengths = self._rows.axis(self._rows.shape(value)), self._tokens.shape(value)
        if rows is None or rows - value.ndim in tokens or any(lengths[a] != ROWS for a in tokens):
            return None
        return TokenAxes(rows - value.ndim, int(state.run), tokens[0])

    def _entry(self, name: str, operand: Operand) -> CachedTensor:
        """Keep the smallest tensor that the operand is a copy of, so grouped heads stay grouped."""
        copies = [operand.node]
        while op_name(copies[-1]) in _COPIES:
            copies.append(copies[-1].all_input_nodes[0])
        entries = [
            CachedTensor(name, operand, node, layout)
            for node in copies
            if node in self.graph.of_ids
            and (layout := self._layout(node))
            and node.meta["val"].ndim > 2
            and self._rows.shape(node.meta["val"])[layout.rows] == ROWS
        ]
        if not entries:
            raise refusal(operand.user, "keys and values must be computed from each token")
        return min(entries, key=lambda entry: (math.prod(entry.inner), len(entry.inner) != 2))

    def _refuse_other_outputs(self) -> None:
        logits = self.graph.logits
        value = logits.meta["val"]
        middle = self._tokens.shape(value)[1:-1]
        fits = middle in ([], [1]) if self.last_only else middle == [ROWS]
        if not (fits and value.is_floating_point() and self._rows.is_plain_batch(logits)):
            raise refusal(logits, "the model must return logits, as [batch, seq, words]")


class _Tokens(Follower):
    """Follows the axis of tokens, which may also know their positions and attend causally."""

    def __init__(self, graph: WholeGraph, attentions: list[Attention]) -> None:
        super().__init__([graph.length])
        self.graph, self.attentions = graph, {a.value.user: a for a in attentions}
        self.of_last: set[Node] = set()  # the nodes that are computed from the last token alone

    def state(self, node: Node, name: str, states: Mapping[Node, Any]) -> State:
        """Return `Rows` if each token's part of the result would be the same in a longer text."""
        if node in self.of_last:
            return node if super().state(node, name, states) else None
        if attention := self.attentions.get(node):
            return self._attended(attention, states)
        if name not in ("arange", "slice", "narrow", "select", "index"):
            return super().state(node, name, states)
        given = named_arguments(node.target, node.args, node.kwargs)
        source, shape = states.get(given.get("self")), self.shape(node.meta["val"])  # type: ignore[arg-type]
        if source == Rows(1) and self._picks_last(name, given):
            self.of_last |= self.graph.made_from(node)
            return None
        start = given.get("start") or 0
        is_whole = name != "index" and name != "select" and given.get("step", 1) == 1
        if is_whole and shape[axis := given.get("dim", 0)] == ROWS and self.axis(shape) is not None:
            if source is None and not isinstance(start, Node) and start >= 0:
                return Rows(1)  # positions, or the first entries of a stored table
            if source and self.shape(given["self"].meta["val"])[axis] == ROWS:
                return source
        return super().state(node, name, states)

    def _attended(self, attention: Attention, states: Mapping[Node, Any]) -> State:
        result = attention.value.user
        for operand in (attention.query, attention.key, attention.value):
            if (state := states.get(operand.node)) != Rows(1):
                return state if isinstance(state, Node) else result
        # Whatever else the scores read, such as a scale, must not know of the tokens.
        known = {*attention.steps, *attention.masks}
        for step in attention.steps[1:]:
            for source in (source for source in inputs_of(step) if source not in known):
                is_size = not isinstance(source.meta["val"], Tensor)
                if states.get(source) or (is_size and self.grows(source)):
                    return step
        return Rows(1)

    def _picks_last(self, name: str, given: Mapping[str, Any]) -> bool:
        """Return whether a call is `x[:, -1]`, `x[:, -1:]` or `x[:, [-1]]`."""
        shape = self.shape(given["self"].meta["val"])
        if name == "index":
            *others, index = given["indices"]
            if any(others) or self.states.get(index) or index.meta["val"].shape != (1,):
                return False
            if index in self.graph.of_ids:
                return False
            (picked,) = Replay(self.graph, 1, 2).run([index], {})
            return shape[len(others)] == ROWS and picked.item() == -1
        end = given.get("end")
        to_end = name != "narrow" and (end is None or (isinstance(end, int) and end >= 1 << 62))
        return (
            shape[given["dim"]] == ROWS and given.get("index", given.get("start")) == -1 and to_end
        )
