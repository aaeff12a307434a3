"""Removes what only hides a graph's meaning: wrappers, asserts, needless dependencies."""

import operator
import sys
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from mhc_export import aliasing
from mhc_export.capture import aten
from mhc_export.graphs import copy_of
from mhc_export.torch_internals.symbolic import expression


def tidied_graph(module: GraphModule) -> Graph:
    """Return a simplified copy of the module's graph, which behaves the same in inference."""
    graph = copy_of(module.graph)
    pending, magnitudes = list(graph.nodes), []
    for node in pending:
        word = aten.name(node)
        if word == "wrap_with_set_grad_enabled":
            pending += _inline(module, graph, node, body=1)
        elif word == "wrap_with_autocast" and not node.args[2]:
            pending += _inline(module, graph, node, body=4)
        elif word == "_assert_tensor_metadata":
            graph.erase_node(node)
        elif word == "type_as":
            node.target, node.args = torch.ops.aten.to.dtype, (node.args[0], aten.dtype(node))
        elif word == "select" and _is_one(node.args[0].meta["val"].shape[node.args[1]]):
            node.target, node.args = torch.ops.aten.squeeze.dim, node.args[:2]
        elif (
            word == "abs"
            and aten.holds_tensors(node)
            and aten.dtype(node.all_input_nodes[0]).is_floating_point
        ):
            magnitudes.append(node)
        elif word == "rms_norm" and (args := aten.arguments(node))["eps"] is None:
            eps = torch.finfo(torch.promote_types(aten.dtype(node), torch.float32)).eps
            node.args, node.kwargs = tuple((args | {"eps": eps}).values()), {}
    if not any(map(aliasing.targets, graph.nodes)):
        _skip_whole_slices(graph)
        for node in magnitudes:
            node.replace_all_uses_with(node.all_input_nodes[0], _is_square)
    _read_sizes_early(graph)
    return graph


def _is_one(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) and size == 1


def _is_square(node: Node) -> bool:
    return aten.name(node) == "square" or (aten.name(node) == "pow" and node.args[1:] == (2,))


def _skip_whole_slices(graph: Graph) -> None:
    """Remove slices that take a whole axis, which `x[:, :, j] = y` makes for each leading one."""
    for node in list(graph.nodes):
        if (word := aten.name(node)) in ("slice", "slice_scatter"):
            args = aten.arguments(node)
            source = args["input" if word == "slice" else "src"]
            whole = not args["start"] and args["end"] in (None, sys.maxsize) and args["step"] == 1
            if whole and aten.dtype(source) is aten.dtype(node):
                node.replace_all_uses_with(source, lambda user: user.op != "output")
            if not node.users:
                graph.erase_node(node)


def _inline(module: GraphModule, graph: Graph, call: Node, body: int) -> list[Node]:
    """Replace a call of a subgraph, which is argument `body`, by its nodes. Return those."""
    holder: Any = call.args[body]
    inner: Any = module.get_submodule(holder.target).graph
    copies: dict[Node, Any] = dict(
        zip(inner.find_nodes(op="placeholder"), call.args[body + 1 :], strict=True)
    )
    operands = len(copies)
    with graph.inserting_before(call):
        results: Any = graph.graph_copy(inner, copies)
    added = list(copies.values())[operands:]
    for node in added:
        if node.op == "get_attr":
            node.target = f"{holder.target}.{node.target}"
    for user in list(call.users):
        assert user.target is operator.getitem
        user.replace_all_uses_with(results[user.args[1]])
        graph.erase_node(user)
    graph.erase_node(call)
    if not holder.users:
        graph.erase_node(holder)
    return added


def size_providers(graph: Graph) -> dict[Any, tuple[Node, int]]:
    """Map each dynamic size to the first tensor that has it, and to that tensor's dimension."""
    providers: dict[Any, tuple[Node, int]] = {}
    for node in graph.nodes:
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            for dim, size in enumerate(value.shape):
                if isinstance(size, torch.SymInt):
                    providers.setdefault(expression(size), (node, dim))
    return providers


def _read_sizes_early(graph: Graph) -> None:
    """Read each size from the first tensor that has it, so that no size keeps a site's nodes."""
    providers = size_providers(graph)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        size = node.meta.get("val")
        if isinstance(size, torch.SymInt) and expression(size) in providers:
            node.args = providers[expression(size)]
