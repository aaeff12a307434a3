"""Helpers for torch.fx graphs that several packages share."""

import copy

from torch.export import ExportedProgram, default_decompositions
from torch.fx import Graph, Node

from mhc_export.aliasing import hidden_views
from mhc_export.torch_internals.symbolic import without_guards


def copy_of(graph: Graph) -> Graph:
    """Return a copy of `graph` with the same node names.

    A plain copy would rename a node such as `input`, which a program's signature refers to.
    """
    copied = copy.deepcopy(graph)
    for node, original in zip(copied.nodes, graph.nodes, strict=True):
        node.name = original.name
    return copied


def made_functional(program: ExportedProgram) -> ExportedProgram:
    """Return `program` with no writes in place and no autocast blocks, valid at the same sizes.

    This traces it again, which asks only about strides: the first trace recorded the rest.
    """
    rules = {op: default_decompositions()[op] for op in hidden_views(program.graph)}
    with without_guards(n.meta.get("val") for n in program.graph.find_nodes(op="placeholder")):
        return program.run_decompositions(rules)


def op_name(node: Node) -> str:
    """Return the name of a node's operator, with `add` for `add_`. A foreign one has none."""
    if node.op != "call_function":
        return ""
    name = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")
    if name.startswith("__"):
        return name.replace("__i", "__") if name != "__invert__" else name
    is_ours = getattr(node.target, "namespace", "") in ("aten", "prims", "mhc_hf", "higher_order")
    return name.removesuffix("_") if is_ours else ""
