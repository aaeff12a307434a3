"""What loading and capture both need of torch.fx."""

import copy

from torch.export import ExportedProgram, default_decompositions
from torch.fx import Graph, Node

from mhc_export.aliasing import hidden_views
from mhc_export.torch_internals.symbolic import without_guards


def copy_of(graph: Graph) -> Graph:
    """A copy with the same node names.

    A plain copy would rename a node such as `input`, which a program's signature refers to.
    """
    copied = copy.deepcopy(graph)
    for node, original in zip(copied.nodes, graph.nodes, strict=True):
        node.name = original.name
    return copied


def made_functional(program: ExportedProgram) -> ExportedProgram:
    """`program` with no writes in place and no autocast blocks, and valid at the same sizes.

    This traces it again, which asks only about strides: the first trace recorded the rest.
    """
    rules = {op: default_decompositions()[op] for op in hidden_views(program.graph)}
    with without_guards(n.meta.get("val") for n in program.graph.find_nodes(op="placeholder")):
        return program.run_decompositions(rules)


def op_name(node: Node) -> str:
    """The operator's name. One that writes in place has that of its plain form."""
    if node.op != "call_function":
        return ""
    name = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "")
    if name.startswith("__"):
        return name.replace("__i", "__") if name != "__invert__" else name
    is_ours = getattr(node.target, "namespace", "") in ("aten", "prims", "mhc_hf", "higher_order")
    return name.removesuffix("_") if is_ours else ""
