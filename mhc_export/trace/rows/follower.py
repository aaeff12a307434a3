"""Follows the batch axis through a graph, and notes for each value whether its rows stay apart.

The batch axis of a tensor is the one whose symbolic size holds the batch's size. Any axis can play
that part: given the sequence, `Follower` proves that tokens stay apart.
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

from mhc_export.aliasing import mutates, named_arguments
from mhc_export.graphs import op_name
from mhc_export.spec import DOMAIN
from mhc_export.torch_internals.dispatch import OpOverload, tree_leaves
from mhc_export.torch_internals.symbolic import expression
from mhc_export.trace.rows import rules

ROWS = sympy.Symbol("rows", integer=True, positive=True)  # the size of the followed axis
BLOCKS = ("wrap_with_autocast", "wrap_with_set_grad_enabled")
_INDEX_DTYPES = (torch.int64, torch.int32)
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Rows:
    """The state of a tensor in which each element belongs to one row, and depends on no other.

    Exactly one of its axes grows with the batch. Along that axis the rows take turns, `run`
    elements at a time. So [batch · seq] has a run of `seq`, and [seq · batch] a run of 1.
    """

    run: Any
    # Whether it holds each row's number, as `arange(batch)` does. A row that runs alone has the
    # number 0, so the only safe use is to pick that same row from another tensor.
    counts: bool = False


# What is known of a value. None means that it is the same for every batch. A Node means that it is
# spoiled: from that node on, rows may have affected each other.
State = Rows | Node | None


class Follower:
    """Follows the axis whose size is one of torch's `symbols`, and calls that axis the batch."""

    def __init__(self, symbols: Iterable[Any]) -> None:
        self.batch = dict.fromkeys(symbols, ROWS)
        self.states: dict[Node, Any] = {}  # of every node so far
        # The first write in place that may spoil other views of the same memory.
        self.written: Node | None = None

    def through(self, module: GraphModule, given: Sequence[State]) -> list[State]:
        """Return the state of each output of `module`, given the state of each input."""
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
                states[node] = self._in_mixture(node, sorting)
                sorting.add(node)
            else:
                states[node] = self.state(node, name, states)
                if mutates(node) and not self._is_safe_write(node):
                    self.written = self.written or node
        return [states.get(node) for node in tree_leaves(graph.output_node().args)]

    def is_plain_batch(self, node: Any) -> bool:
        """Return whether the node's first axis is the batch, and no other axis grows with it."""
        shape = self.shape(node.meta["val"]) if isinstance(node.meta["val"], Tensor) else []
        return self.axis(shape) == 0 and shape[0] == ROWS

    def state(self, node: Node, name: str, states: Mapping[Node, Any]) -> State:
        """Return the state of the result of `node`, whose operator is called `name`."""
        value, sources = node.meta.get("val"), node.all_input_nodes
        if isinstance(value, _NUMBERS) and name.startswith("sym_"):  # a size is judged by its uses
            return node if self._depends_on_values(value) else None
        if spoiled := next((s for s in map(states.get, sources) if isinstance(s, Node)), None):
            return spoiled
        rows = {s: state for s in read_by(node) if isinstance(state := states.get(s), Rows)}
        results = [self.shape(t) for t in tree_leaves(value) if isinstance(t, Tensor)]
        if not results:
            return node if rows else None
        sizes = [s for s in sources if isinstance(s.meta.get("val"), _NUMBERS) and self.grows(s)]
        if not (rows or sizes):
            return None
        # An unbacked size, such as that of `nonzero`, is decided by the values of all rows.
        if node.meta.get("unbacked_bindings") or not isinstance(node.target, OpOverload):
            return node
        lengths = {None if (a := self.axis(shape)) is None else shape[a] for shape in results}
        if len(lengths) > 1 or None in lengths:
            return node
        found = self._rows_of(node, name, rows, sizes, results[0])
        # In another dtype, the numbers of two rows may be rounded to one, or be read as a mask.
        if found is None or (found.counts and node.meta["val"].dtype not in _INDEX_DTYPES):
            return node
        return found

    def _rows_of(
        self, node: Node, name: str, rows: Mapping[Node, Rows], sizes: list[Node], shape: list[Any]
    ) -> Rows | None:
        """Return how the rows lie in a result of this `shape`, or None if they may be mixed.

        `rows` has the operands that have rows, and `sizes` those that grow with the batch.
        """
        given = named_arguments(node.target, node.args, node.kwargs)
        first, axis = node.all_input_nodes[0], self.axis(shape) or 0
        length = shape[axis]
        if name == "arange":
            numbers_rows = (given.get("start", 0), length, given.get("step", 1)) == (0, ROWS, 1)
            return Rows(1, counts=True) if numbers_rows else None
        # The batch's size may give a result its shape, but must never become a value.
        if sizes and (name not in rules.TAKE_SHAPES or given.get("fill_value") in sizes):
            return None
        if name in rules.RESHAPES:
            return self._reshaped(first, rows[first], node) if first in rows else None

        own = {source: self.shape(source.meta["val"]) for source in rows}
        batched = {source: self.axis(own[source]) or 0 for source in rows}
        if name == "repeat_interleave" and given.get("dim") in (axis, axis - len(shape)):
            is_even = isinstance(count := given["repeats"], int) and not rows[first].counts
            return Rows(sympy.expand(rows[first].run * count)) if is_even else None
        # A tensor that was only filled has the same values in every row, however they are laid out.
        runs = {state.run for state in rows.values()} or {_whole(length / ROWS)}
        if len(runs) > 1 or None in runs or any(own[s][at] != length for s, at in batched.items()):
            return None
        counters = [source for source, state in rows.items() if state.counts]
        if counters == [first] and name in (*rules.MOVES, "expand"):
            return rows[first]
        # A row's number picks that row only from an axis with one entry for each row.
        if counters and (name not in ("index", "index_put") or length != ROWS):
            return None
        if name in ("repeat", "tile") and not rows and first.meta["val"].ndim:
            # The copies of a tensor differ from row to row unless each row gets a whole one.
            return Rows(*runs) if length == ROWS * self._length(first, axis, shape) else None
        op: Any = node.target
        by_token = op.namespace == DOMAIN or torch.Tag.pointwise in op.tags
        rule, call = rules.RULES.get(name), rules.OpCall(given, batched, counters, axis, len(shape))
        return Rows(*runs) if by_token or (rule and rule(call)) else None

    def _reshaped(self, source: Node, before: Rows, node: Node) -> Rows | None:
        """Follow a reshape. A row keeps its elements if the next row starts as many bytes later."""

        def length_and_step(tensor: Tensor) -> tuple[Any, Any]:
            shape = self.shape(tensor)
            axis = self.axis(shape) or 0
            return shape[axis], sympy.Integer(tensor.dtype.itemsize) * math.prod(shape[axis + 1 :])

        _, old_step = length_and_step(source.meta["val"])
        length, step = length_and_step(node.meta["val"])
        run = _whole(before.run * old_step / step)
        fits = run is not None and _whole(length / (ROWS * run)) is not None
        return Rows(run, before.counts) if fits else None

    def _is_safe_write(self, node: Node) -> bool:
        """Return whether a write in place leaves its target's state true for every view of it."""
        state, target = self.states[node], node.all_input_nodes[0]
        if isinstance(state, Node) or state != self.states.get(target):
            return False
        if state is None:
            return True
        # The rows of an expanded tensor all lie in the same memory.
        tensor = target.meta["val"]
        return self._expression(tensor.stride(self.axis(self.shape(tensor)))) != 0

    def _in_mixture(self, node: Node, sorting: set[Node]) -> State:
        """Follow a step of `hf.experts.mixture`, which sorts tokens by expert and back again.

        That function drops no token, so its steps are trusted as long as it is given whole rows in
        order. `sorting` holds its earlier steps.
        """
        states = self.states
        for source in (source for source in node.all_input_nodes if source not in sorting):
            state = states.get(source)
            if isinstance(state, Node):
                return state
            if state is not None and state != self._in_order(source):
                return node
        inner = (states[source] for source in node.all_input_nodes if source in sorting)
        return next((s for s in inner if isinstance(s, Node)), None) or self._in_order(node)

    def _in_order(self, node: Node) -> Rows | None:
        """Return the state that the node has if its rows come one after another, on axis 0."""
        shape = self.shape(node.meta["val"])
        return Rows(_whole(shape[0] / ROWS)) if self.axis(shape) == 0 else None

    def _length(self, source: Node, axis: int, result: list[Any]) -> Any:
        """Return the length of `source` along the axis that becomes `axis` of a result."""
        shape = self.shape(source.meta["val"])
        return ([1] * len(result) + shape)[len(shape) + axis]

    def grows(self, number: Node) -> bool:
        """Return whether a size depends on the batch's size."""
        return self._expression(number.meta["val"]).has(ROWS)

    def _depends_on_values(self, size: Any) -> bool:
        """Return whether a size holds an unbacked symbol, which torch names u0 or zuf0."""
        return any(s.name.startswith(("u", "zu")) for s in self._expression(size).free_symbols)

    def _expression(self, size: Any) -> Any:
        return sympy.sympify(expression(size)).xreplace(self.batch)

    def shape(self, tensor: Tensor) -> list[Any]:
        """Return the shape of a tensor, with `ROWS` for the batch's size."""
        return [self._expression(size) for size in tensor.shape]

    def axis(self, shape: Sequence[Any]) -> int | None:
        """Return the axis that grows with the batch, or None if there are none or several."""
        found = [index for index, size in enumerate(shape) if size.has(ROWS)]
        return found[0] if len(found) == 1 else None


def _whole(quotient: Any) -> Any:
    """Return a quotient of sizes if it is a whole number that no batch size changes, else None."""
    if not quotient.is_integer or quotient.has(ROWS):
        quotient = sympy.cancel(quotient)
    return sympy.expand(quotient) if quotient.is_integer and not quotient.has(ROWS) else None


def read_by(node: Node) -> list[Node]:
    """Return the inputs whose values an operator reads. `x.new_ones` reads only x's dtype."""
    name, sources = op_name(node), node.all_input_nodes
    return sources[1:] if name.startswith("new_") else sources[:1] if name == "type_as" else sources


def _origin(node: Node) -> tuple[str, Any]:
    """Return the line of the model's code that made a node, and the module that was running."""
    modules: Iterator[Any] = reversed((node.meta.get("nn_module_stack") or {}).values())
    return node.meta.get("stack_trace", ""), next(modules, None)
