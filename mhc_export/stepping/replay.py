"""Runs part of a decoder's traced graph at any sizes, on real tensors or while tracing again."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.node import map_arg

from mhc_export.capture.result import source_of
from mhc_export.errors import InputError
from mhc_export.graphs import op_name
from mhc_export.torch_internals.symbolic import expression
from mhc_export.trace.rows.follower import read_by

aten = torch.ops.aten

Values = Mapping[Node, Any]


class WholeGraph:
    """The graph of a whole forward pass, from token ids [batch, length] to logits.

    It has no writes in place and no blocks, so any node can be computed from its inputs alone.
    """

    def __init__(self, program: ExportedProgram, module: nn.Module, output: int) -> None:
        self.program, self.module = program, module
        signature, named = program.graph_signature, {n.name: n for n in program.graph.nodes}
        self.ids: Node = named[signature.user_inputs[0]]
        self.logits: Node = named[signature.user_outputs[output]]
        self.batch, self.length = map(expression, self.ids.meta["val"].shape)
        self._stored = {spec.arg.name: spec for spec in signature.input_specs}
        self._order = {node: place for place, node in enumerate(program.graph.nodes)}
        self.of_ids = self.made_from(self.ids)

    def made_from(self, source: Node) -> set[Node]:
        """Return `source`, and all nodes that depend on its values."""
        found = {source}
        for node in self._order:
            if node.op == "call_function" and found.intersection(inputs_of(node)):
                found.add(node)
        return found

    def needed(
        self, wanted: Iterable[Node], sources: Callable[[Node], Iterable[Node]]
    ) -> list[Node]:
        """List the `wanted` nodes and all that they are computed from, in the graph's order."""
        found, waiting = set(), list(wanted)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += sources(node)
        return sorted(found, key=self._order.__getitem__)

    def stored(self, node: Node) -> Tensor:
        """Return a weight, buffer or constant. It asks the module, as tracing swaps its tensors."""
        spec = self._stored[node.name]
        if spec.kind is InputKind.CONSTANT_TENSOR:
            return self.program.constants[spec.target]  # type: ignore[index,return-value]
        return attrgetter(str(spec.target))(self.module)


class Replay:
    """Computes nodes for `batch` rows of `length` tokens. Subclasses change single nodes."""

    def __init__(self, graph: WholeGraph, batch: Any, length: Any) -> None:
        self.graph, self.batch, self.length = graph, batch, length

    def run(self, wanted: Sequence[Node], known: Values) -> list[Any]:
        """Compute the values of the `wanted` nodes, given some that are `known`."""
        nodes = self.graph.needed(wanted, lambda n: () if n in known else self.sources(n))
        nodes = [node for node in nodes if node not in known]
        last_user = {source: node for node in nodes for source in self.sources(node)}
        values = dict(known)
        for node in nodes:
            values[node] = self.compute(node, values)
            for source in self.sources(node):
                if last_user[source] is node and source not in wanted:
                    values.pop(source, None)
        return [values[node] for node in wanted]

    def sources(self, node: Node) -> list[Node]:
        """List the nodes whose values `compute` needs."""
        return inputs_of(node)

    def compute(self, node: Node, values: Values) -> Any:
        """Compute the value of one node."""
        if node.op == "placeholder":
            return self.graph.stored(node)
        if op_name(node) == "sym_size":
            return self.size(node.meta["val"])

        def value(source: Node) -> Any:
            if source in values:
                return values[source]
            return torch.empty(0, dtype=source.meta["val"].dtype)  # only its dtype is read

        args, kwargs = map_arg((node.args, node.kwargs), value)
        return self.call(node, args, kwargs)

    def call(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call a node's operator. A view may need a copy, as strides differ from the trace's."""
        is_view = node.target in (aten.view.default, aten._unsafe_view.default)
        return (aten.reshape.default if is_view else node.target)(*args, **kwargs)  # type: ignore[operator]

    def size(self, traced: Any) -> Any:
        """Evaluate a size of the trace for this batch and length."""
        formula = _formula(self.graph.batch, self.graph.length, expression(traced))
        return formula(self.batch, self.length)


def inputs_of(node: Node) -> list[Node]:
    """List the nodes whose values, and not only their sizes or dtypes, an operator reads."""
    return [] if op_name(node) == "sym_size" else read_by(node)


def is_pointwise(node: Node) -> bool:
    """Return whether torch marks the node's operator as working on each element alone."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def refusal(node: Node, reason: str) -> InputError:
    """Make the error for a model that can have no cache, with the line of its code."""
    line = source_of(node)
    return InputError(
        f"--kv-cache: {reason}."
        + (f"\n  at {line}" if line else "")
        + "\nChange that, or export without --kv-cache."
    )


@cache
def _formula(batch: Any, length: Any, size: Any) -> Callable[[Any, Any], Any]:
    return sympy.lambdify((batch, length), size, "math")
