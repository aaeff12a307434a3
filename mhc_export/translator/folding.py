"""Computes, at export, each step that has no ONNX form and depends on weights alone."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from mhc_export.torch_internals.dispatch import HigherOrderOperator, OpOverload

FOLDED = "mhc_export.folded"  # in the meta of each new input: its `Folded`


class Folded(NamedTuple):
    """The result of a step that was computed at export. It is stored as a weight."""

    name: str  # starts with a source weight's name, so that `verify` compares the tensor
    tensor: Tensor


def fold(graph: Graph, program: ExportedProgram, lacks_form: Callable[[Node], bool]) -> None:
    """Replace each step that `lacks_form` and needs only weights with a new input of `graph`.

    `graph` is a functional copy of the program's, and the new inputs follow the program's own. Only
    the weights that those steps need are read.
    """
    inputs = graph.find_nodes(op="placeholder")
    stored = {**program.state_dict, **program.constants}
    sources: dict[Node, str] = {  # each constant node, and one weight behind it if there is any
        node: spec.target
        for node, spec in zip(inputs, program.graph_signature.input_specs, strict=True)
        if spec.kind is not InputKind.USER_INPUT and spec.target
    }
    values: dict[Node, Any] = {node: stored[name] for node, name in sources.items()}
    due = []
    for node in graph.nodes:
        if _is_repeatable(node) and all(given in sources for given in node.all_input_nodes):
            sources[node] = next(filter(None, map(sources.get, node.all_input_nodes)), "")
            if isinstance(node.target, OpOverload) and lacks_form(node):
                due.append(node)
    _evaluate(due, values)

    numbers = itertools.count()
    for node in reversed(due):
        results = list(node.users) if isinstance(values[node], tuple | list) else [node]
        for result in (result for result in results if result.users):
            tensor = values[node] if result is node else values[node][result.args[1]]
            if not isinstance(tensor, Tensor):
                break
            with graph.inserting_after(inputs[-1]):
                inputs.append(made := graph.placeholder(f"folded_{result.name}"))
            name = f"{sources[node]}.folded_{next(numbers)}"
            made.meta["val"] = result.meta["val"]
            made.meta[FOLDED] = Folded(name.lstrip("."), tensor.resolve_conj().contiguous())
            result.replace_all_uses_with(made)
        for unused in dict.fromkeys([*results, node]):
            if not unused.users:
                graph.erase_node(unused)


def _is_repeatable(node: Node) -> bool:
    if node.op != "call_function" or isinstance(node.target, HigherOrderOperator):
        return False
    return torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())


def _evaluate(wanted: list[Node], values: dict[Node, Any]) -> None:
    """Compute the `wanted` nodes, and all that they are made from, into `values`."""
    needed, pending = set(), list(wanted)
    while pending:
        if (node := pending.pop()) not in needed and node not in values:
            needed.add(node)
            pending += node.all_input_nodes
    with torch.no_grad():
        for node in sorted(needed):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
