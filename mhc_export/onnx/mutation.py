"""Rewrites in-place ATen ops whose effect only their own result shows."""

import operator
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from mhc_export.torch_internals.dispatch import OpOverload, schema_of

aten = torch.ops.aten

# These may return their input or a view of it, though their schemas do not say so.
_UNDECLARED_VIEWS = (aten.type_as, aten.einsum, aten._unsafe_view, aten.sum_to_size)


def mutates(node: Node) -> bool:
    """Whether `node` writes to one of its arguments."""
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def remove_mutation(graph: Graph) -> Node | None:
    """Make `graph` functional, or return the first node that would need a new trace for that."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in filter(mutates, graph.nodes):
        if node.target is aten.detach_.default:  # follows `torch.tensor(...)`, and writes nothing
            node.target = aten.alias.default
            continue
        pure = _out_of_place(node.target)  # type: ignore[arg-type]
        if pure is None or _is_observed(node, position) or _promotes(node):
            return node
        node.target = pure
    return None


def _out_of_place(op: OpOverload) -> OpOverload | None:
    """The op with the same arguments that returns what `op` writes to its first."""
    name = op.overloadpacket.__name__
    if not name.endswith("_") or op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return None
    packet = getattr(aten, name.replace("__i", "__") if name.startswith("__i") else name[:-1], None)

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in schema_of(overload).arguments]

    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((pure for pure in overloads if signature(pure) == signature(op)), None)


def _promotes(node: Node) -> bool:
    """Whether, out of place, a wider operand would change the result's dtype."""
    dtype = node.meta["val"].dtype
    operands = (source.meta.get("val") for source in node.all_input_nodes)
    return torch.Tag.pointwise in node.target.tags and any(  # type: ignore[union-attr]
        isinstance(operand, torch.Tensor) and torch.promote_types(operand.dtype, dtype) != dtype
        for operand in operands
    )


def _viewed(node: Node) -> Node | None:
    """The node whose memory `node` may share."""
    op = node.target
    if isinstance(op, OpOverload):
        shares = (
            any(result.alias_info for result in schema_of(op).returns)
            or torch.Tag.maybe_aliasing_or_mutating in op.tags
            or op.overloadpacket in _UNDECLARED_VIEWS
        )
    else:
        shares = op is operator.getitem
    return node.all_input_nodes[0] if shares and node.all_input_nodes else None


def _aliases(node: Node, skipped: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        yield (alias := pending.pop())
        pending += [user for user in alias.users if user is not skipped and _viewed(user) is alias]


def _is_observed(node: Node, position: dict[Node, int]) -> bool:
    """Whether the memory that `node` writes is the caller's, or is later read by another name."""
    owner = node
    while viewed := _viewed(owner):
        owner = viewed
    return owner.op != "call_function" or any(
        position[user] > position[node] for alias in _aliases(owner, node) for user in alias.users
    )
