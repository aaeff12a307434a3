"""Replaces in-place ATen ops with pure ones, wherever nothing else can see the write."""

import torch
from torch.fx import Graph, Node

from mhc_export.aliasing import Aliases, mutates
from mhc_export.torch_internals.dispatch import OpOverload, schema_of

aten = torch.ops.aten


def remove_mutation(graph: Graph) -> Node | None:
    """Make `graph` functional, or return the first node that would need a new trace for that."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    aliases = Aliases(graph)
    for node in filter(mutates, graph.nodes):
        if node.target is aten.detach_.default:  # follows `torch.tensor(...)`, and writes nothing
            node.target = aten.alias.default
            continue
        pure = _out_of_place(node.target)  # type: ignore[arg-type]
        if pure is None or _is_observed(node, aliases, position) or _promotes(node):
            return node
        node.target = pure
    return None


def _out_of_place(op: OpOverload) -> OpOverload | None:
    """Find the pure op that takes the arguments of `op`, and returns what `op` writes."""
    name = op.overloadpacket.__name__
    if not name.endswith("_") or op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return None
    packet = getattr(aten, name.replace("__i", "__") if name.startswith("__i") else name[:-1], None)

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in schema_of(overload).arguments]

    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((pure for pure in overloads if signature(pure) == signature(op)), None)


def _promotes(node: Node) -> bool:
    """Tell whether a wider operand would give the pure op a result of another dtype."""
    dtype = node.meta["val"].dtype
    operands = (source.meta.get("val") for source in node.all_input_nodes)
    return torch.Tag.pointwise in node.target.tags and any(  # type: ignore[union-attr]
        isinstance(operand, torch.Tensor) and torch.promote_types(operand.dtype, dtype) != dtype
        for operand in operands
    )


def _is_observed(node: Node, aliases: Aliases, position: dict[Node, int]) -> bool:
    """Tell whether `node` writes to the caller's memory, or to some that an alias later reads."""
    return any(
        alias.op != "call_function" or any(position[user] > position[node] for user in alias.users)
        for alias in aliases.of(node)
        if position[alias] < position[node]
    )
