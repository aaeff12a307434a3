"""Proves from a traced graph that each row of a batch gets the result that it would get alone.

A server may join requests only then, and no trial can show it: a cap on the tokens of an expert
acts only on large batches. So the batch axis is followed through every operator. It is the one axis
whose symbolic size holds the batch's size. Whatever cannot be followed is not proven.

`Follower` takes any axis for the batch. Given the sequence, it proves that tokens stay apart.
"""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from mhc_export.aliasing import named_arguments
from mhc_export.graphs import op_name
from mhc_export.spec import DOMAIN
from mhc_export.torch_internals.dispatch import OpOverload, schema_of, tree_leaves
from mhc_export.torch_internals.symbolic import expression
from mhc_export.trace.rows import rules as row_rules

ROWS = sympy.Symbol("rows", integer=True, positive=True)  # the size of the followed axis
BLOCKS = ("wrap_with_autocast", "wrap_with_set_grad_enabled")
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Rows:
    """A tensor whose rows are apart. Along its batch axis, each row comes in runs of `run`."""

    run: Any
    counts: bool = False  # it holds each row's own number, which is fit only for indexing


# A value has rows; or is the same for every batch (None); or is spoiled by the node that is given.
State = Rows | Node | None


class Follower:
    """Follows the axis whose size is one of torch's `symbols`, and calls that axis the batch."""

    def __init__(self, symbols: Iterable[Any]) -> None:
        self.batch = dict.fromkeys(symbols, ROWS)
        self.states: dict[Node, Any] = {}  # of every node so far
        self.written: Node | None = None  # spoiled values went into memory that others may read

    def through(self, module: GraphModule, given: Sequence[State]) -> list[State]:
        """The state of each output of `module`, given that of each input."""
        graph, states = module.graph, self.states
        states.update(zip(graph.find_nodes(op="placeholder"), given, strict=True))
        mixtures = {_origin(n) for n in graph.nodes if op_name(n).startswith("expert")}
        sorting: set[Node] = set()
        for node in (node for node in graph.nodes if node.op == "call_function"):
            name = op_name(node)
            if name in BLOCKS:
                at = next(i for i, a in enumerate(node.args) if getattr(a, "op", "") == "get_attr")
                block = getattr(module, node.args[at].target)
                states[node] = self.through(block, [states.get(a) for a in node.args[at + 1 :]])
            elif node.target is operator.getitem:
                whole = states.get(node.args[0])
                states[node] = whole[node.args[1]] if isinstance(whole, list) else whole
            elif _origin(node) in mixtures and isinstance(node.meta.get("val"), Tensor):
                states[node] = self._in_mixture(node, states, sorting)
                sorting.add(node)
            else:
                states[node] = self.state(node, name, states)
                if _writes(node) and (
                    isinstance(states[node], Node)
                    or states[node] != states.get(node.all_input_nodes[0])
                ):
                    self.written = self.written or node
        return [states.get(node) for node in tree_leaves(graph.output_node().args)]

    def is_plain_batch(self, node: Any) -> bool:
        """Whether the first axis is the batch itself, and no other grows with it."""
        shape = self.shape(node.meta["val"]) if isinstance(node.meta["val"], Tensor) else []
        return self.axis(shape) == 0 and shape[0] == ROWS

    def state(self, node: Node, name: str, states: Mapping[Node, Any]) -> State:
        """The state of the result of one operator."""
        value, sources = node.meta.get("val"), node.all_input_nodes
        if isinstance(value, _NUMBERS) and name.startswith("sym_"):  # a size is judged by its uses
            return node if self._expression(value).free_symbols - self._backed(value) else None
        if spoiled := next((s for s in map(states.get, sources) if isinstance(s, Node)), None):
            return spoiled
        read = read_by(node)
        rows = {source: state for source in read if isinstance(state := states.get(source), Rows)}
        results = [self.shape(t) for t in tree_leaves(value) if isinstance(t, Tensor)]
        if not results:
            return node if rows else None
        sized = [s for s in sources if isinstance(s.meta.get("val"), _NUMBERS) and self.grows(s)]
        if not (rows or sized):
            return None
        found = [self.axis(shape) for shape in results]
        if node.meta.get("unbacked_bindings"):  # a size that all rows' values decide
            return node
        if not isinstance(node.target, OpOverload) or (axis := found[0]) is None or None in found:
            return node
        size, given = results[0][axis], named_arguments(node.target, node.args, node.kwargs)
        if name == "arange" and size == ROWS and _counts_from_zero(given):
            return Rows(1, counts=True)
        if sized and (name not in (*row_rules.RESHAPES, *row_rules.SHAPED) or _fills(given, sized)):
            return node
        if name in row_rules.RESHAPES:
            return self._reshaped(node, results[0], axis, states.get(sources[0]))

        own = {source: self.shape(source.meta["val"]) for source in rows}
        batched = {source: self.axis(shape) or 0 for source, shape in own.items()}
        if name == "repeat_interleave" and isinstance(count := given["repeats"], int):
            ((source, state),) = rows.items()
            if given["dim"] in (batched[source], batched[source] - len(own[source])):
                return node if state.counts else Rows(sympy.expand(state.run * count))
        counters = [source for source, state in rows.items() if state.counts]
        # A tensor that was only filled has the same values in every row, however they are laid out.
        runs = {state.run for state in rows.values()} or {_whole(size / ROWS)}
        keeps_size = all(own[source][at] == size for source, at in batched.items())
        keeps_size &= all(shape[at] == size for shape, at in zip(results, found, strict=True))  # type: ignore[index]
        if len(runs) > 1 or None in runs or not keeps_size:
            return node
        if counters and name not in ("index", "index_put"):
            moved = name in (*row_rules.MOVES, "expand") and counters == [sources[0]]
            return rows[sources[0]] if moved else node
        if name in ("repeat", "tile") and not rows and sources[0].meta["val"].ndim:
            # The copies of a tensor differ from row to row unless each row gets a whole one.
            return (
                Rows(*runs) if size == ROWS * self._length(sources[0], axis, results[0]) else node
            )
        call = row_rules.Call(given, batched, counters, axis, len(results[0]))
        by_token = node.target.namespace == DOMAIN or torch.Tag.pointwise in node.target.tags
        rule = row_rules.RULES.get(name)
        return Rows(*runs) if by_token or (rule and rule(call)) else node

    def _reshaped(self, node: Node, shape: list[Any], axis: int, before: State) -> State:
        """A row keeps its elements if the step from one row to the next stays the same."""
        if not isinstance(before, Rows):
            return node
        old = self.shape(node.all_input_nodes[0].meta["val"])
        step = before.run * math.prod(old[(self.axis(old) or 0) + 1 :])
        run = _whole(sympy.sympify(step) / math.prod(shape[axis + 1 :]))
        fits = run is not None and _whole(shape[axis] / (ROWS * run)) is not None
        return Rows(run, before.counts) if fits else node

    def _in_mixture(self, node: Node, states: Mapping[Node, Any], sorting: set[Node]) -> State:
        """A step of our own mixture of experts, which sorts tokens by expert and then back again.

        It drops no token, so its steps are trusted as long as it is given whole rows in order.
        """
        for source in (source for source in node.all_input_nodes if source not in sorting):
            state = states.get(source)
            if isinstance(state, Node):
                return state
            if state is not None and state != self._in_order(source):
                return node
        inner = (states[source] for source in node.all_input_nodes if source in sorting)
        return next((s for s in inner if isinstance(s, Node)), None) or self._in_order(node)

    def _in_order(self, node: Node) -> Rows | None:
        shape = self.shape(node.meta["val"])
        return Rows(_whole(shape[0] / ROWS)) if self.axis(shape) == 0 else None

    def _length(self, source: Node, axis: int, result: list[Any]) -> Any:
        """The length of `source` along the axis that becomes `axis` of a result."""
        shape = self.shape(source.meta["val"])
        return ([1] * len(result) + shape)[len(shape) + axis]

    def grows(self, number: Node) -> bool:
        """Whether a size depends on the batch's."""
        return self._expression(number.meta["val"]).has(ROWS)

    def _backed(self, number: Any) -> set[Any]:
        """The symbols of a size that stand for axes, as opposed to values that were read."""
        symbols = self._expression(number).free_symbols
        return {free for free in symbols if not free.name.startswith(("u", "zu"))}

    def _expression(self, size: Any) -> Any:
        found = expression(size)
        return sympy.sympify(found).xreplace(self.batch)

    def shape(self, tensor: Tensor) -> list[Any]:
        """The shape of a tensor, with `ROWS` for the batch's size."""
        return [self._expression(size) for size in tensor.shape]

    def axis(self, shape: Sequence[Any]) -> int | None:
        """The one axis that grows with the batch."""
        found = [index for index, size in enumerate(shape) if size.has(ROWS)]
        return found[0] if len(found) == 1 else None


def _whole(quotient: Any) -> Any:
    """The quotient of two sizes, if it is a whole number that is the same for every batch."""
    if not quotient.is_integer or quotient.has(ROWS):
        quotient = sympy.cancel(quotient)
    return sympy.expand(quotient) if quotient.is_integer and not quotient.has(ROWS) else None


def read_by(node: Node) -> list[Node]:
    """The inputs of an operator, less those that give only a dtype."""
    name, sources = op_name(node), node.all_input_nodes
    return sources[1:] if name.startswith("new_") else sources[:1] if name == "type_as" else sources


def _origin(node: Node) -> tuple[str, Any]:
    """The module that made a node, and the line of the model's code."""
    modules: Iterator[Any] = reversed((node.meta.get("nn_module_stack") or {}).values())
    return node.meta.get("stack_trace", ""), next(modules, None)


def _writes(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def _counts_from_zero(given: Mapping[str, Any]) -> bool:
    return given.get("start", 0) == 0 and given.get("step", 1) == 1


def _fills(given: Mapping[str, Any], sized: Sequence[Node]) -> bool:
    """Whether the batch's size becomes a value."""
    return any(given.get("fill_value") is size for size in sized)
