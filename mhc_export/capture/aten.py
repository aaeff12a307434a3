"""Sorts ATen ops into kinds by name. An op's overloads and in-place form share one name."""

from collections.abc import Container
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from mhc_export.aliasing import named_arguments
from mhc_export.torch_internals.dispatch import OpOverload, schema_of

CASTS = frozenset({"to", "_to_copy", "type_as"})
# These keep the elements in row-major order.
RESHAPES = CASTS | {
    "view", "view_as", "view_copy", "_unsafe_view", "reshape", "reshape_as", "flatten",
    "unflatten", "squeeze", "unsqueeze", "contiguous", "clone", "alias", "detach", "dropout",
}  # fmt: skip
PERMUTES = frozenset({
    "permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "mT", "mH",
    "numpy_T", "adjoint",
})  # fmt: skip
EXPANDS = frozenset({"expand", "expand_as", "broadcast_to"})
REPEATS = frozenset({"repeat", "tile", "repeat_interleave"})
SPLITS = frozenset({
    "split", "split_with_sizes", "chunk", "tensor_split", "unbind", "vsplit", "hsplit", "dsplit",
})  # fmt: skip
PICKS = frozenset({"slice", "narrow", "select", "index_select", "index", "flip", "getitem"})
# These only move the elements of their first argument.
MOVES = RESHAPES | PERMUTES | EXPANDS | REPEATS | SPLITS | PICKS

CONTRACTIONS = frozenset({
    "linear", "matmul", "mm", "bmm", "mv", "addmm", "baddbmm", "einsum", "tensordot",
    "linalg_vecdot", "inner", "conv1d",
})  # fmt: skip
PRODUCTS = CONTRACTIONS | {"mul", "multiply", "addcmul"}
PROJECTIONS = CONTRACTIONS | {"conv2d", "conv3d", "convolution"}
SCALINGS = frozenset({"mul", "div", "neg"})
# These add or assemble their arguments.
GATHERS = frozenset({
    "add", "sub", "sum", "stack", "cat", "concat", "concatenate", "copy", "select_scatter",
    "slice_scatter",
})  # fmt: skip

# Ops that fill a tensor with one value. Each maps to that value, to the name of the argument that
# holds it, or to None if it leaves the memory as it is.
FILLS: dict[str, Any] = {
    name: value
    for word, value in {"zeros": 0.0, "ones": 1.0, "full": "fill_value", "empty": None}.items()
    for name in (word, f"{word}_like", f"new_{word}")
} | {"zero": 0.0, "fill": "value"}


@cache
def _name(target: Any) -> str:
    if isinstance(target, OpOverload):
        namespace, _, word = schema_of(target).name.partition("::")
        return word.removesuffix("_") if namespace == "aten" else schema_of(target).name
    return getattr(target, "__name__", "")


def name(node: Node) -> str:
    """Return the name of the node's op, or "" for an input or output of the graph."""
    return _name(node.target) if node.op == "call_function" else ""


def arguments(node: Node) -> dict[str, Any]:
    """Return the node's arguments by name, with defaults. The schema's `self` is named `input`."""
    if not isinstance(node.target, OpOverload):
        return dict(zip(("input", "index"), node.args, strict=False))
    given = named_arguments(node.target, node.args, node.kwargs)
    return {"input" if key == "self" else key: item for key, item in given.items()}


def is_idle_dropout(node: Node) -> bool:
    """Whether the node is a dropout that drops nothing."""
    return name(node) == "dropout" and not (arguments(node)["train"] and arguments(node)["p"])


def holds_tensors(node: Node) -> bool:
    """Whether the node gives one or several tensors, and not a size."""
    return isinstance(node.meta.get("val"), torch.Tensor | list | tuple)


def data_inputs(node: Node) -> list[Node]:
    """Return the inputs whose values matter to the node, and not only their shape or dtype."""
    word = name(node)
    if word in ("sym_size", "sym_numel"):
        return []
    if word in FILLS:
        return [node for node in node.all_input_nodes[1:] if holds_tensors(node)]
    if word in RESHAPES or word in EXPANDS:
        return node.all_input_nodes[:1]
    return [argument for argument in node.all_input_nodes if holds_tensors(argument)]


def data_users(node: Node) -> list[Node]:
    """Return the users that read the node's values, and not only its shape or dtype."""
    return [user for user in node.users if user.op == "output" or node in data_inputs(user)]


def origin(node: Node, known: Container[Node] = ()) -> Node:
    """Walk back through ops that only move elements, to their source or to a `known` node."""
    while name(node) in MOVES and node not in known:
        node = node.all_input_nodes[0]
    return node


def final_users(node: Node) -> list[Node]:
    """Return the nodes that use this one after any moves. The graph's output may be among them."""
    found, pending = [], data_users(node)
    for user in pending:
        if name(user) in MOVES:
            pending += data_users(user)
        else:
            found.append(user)
    return found


def written_name(node: Node) -> str:
    """Return the function that the model called, such as `normalize`, for use in a message."""
    called = node.meta.get("torch_fn")
    return called[1].rpartition(".")[2].strip("_") if called else name(node)


def dtype(node: Node) -> torch.dtype:
    """Return the dtype of the node's result, or of the first if it has several."""
    value = node.meta["val"]
    return (value if isinstance(value, torch.Tensor) else value[0]).dtype
