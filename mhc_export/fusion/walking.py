"""Helpers for matching a graph backwards. They raise `NoMatch` if it is not as they expect."""

from collections.abc import Callable
from typing import Any, TypeVar

import onnx_ir as ir

from mhc_export.onnx.precision import NARROW

T = TypeVar("T")
_KEEP_SHAPE = ("Cast", "Identity")
_UNKNOWN = "it is not written as a plain scaled dot product"


class NoMatch(Exception):
    """These nodes cannot be fused. The message says why, and can follow the word "as"."""


def require(condition: object, reason: str = _UNKNOWN) -> None:
    """Give up on the match unless `condition` holds."""
    if not condition:
        raise NoMatch(reason)


def attempt(read: Callable[..., T], *arguments: Any) -> T | None:
    """Return the result of `read`, or None if it does not match."""
    try:
        return read(*arguments)
    except NoMatch:
        return None


def bare(value: Any) -> Any:
    """Return `value` as it was before any nodes that change nothing, such as idle casts."""
    while (node := value.producer()) and _changes_nothing(node):
        value = node.inputs[0]
    return value


def _changes_nothing(node: Any) -> bool:
    if node.op_type == "Cast":
        return node.inputs[0].dtype == node.attributes.get_int("to")
    return node.op_type == "Identity"


def maker(value: ir.Value | None, *op_types: str) -> Any:
    """Return the standard node that gives `value` if it is one of `op_types`, or else None."""
    node = value and bare(value).producer()
    return node if node and not node.domain and node.op_type in op_types else None


def operands(value: ir.Value, op_type: str, count: int | None = None, **attributes: Any) -> Any:
    """Return the inputs of the `op_type` node that gives `value`.

    The node must have `count` inputs, if that is given. Each attribute lists its allowed values.
    """
    node = maker(value, op_type)
    require(node and count in (None, len(node.inputs)))
    for name, allowed in attributes.items():
        given = node.attributes[name].value if name in node.attributes else None
        require((tuple(given) if isinstance(given, list | tuple) else given) in allowed)
    return [each and bare(each) for each in node.inputs]


def unwidened(value: ir.Value) -> Any:
    """Return `value` as it was before a cast from 16 bits to fp32, which keeps its numbers."""
    cast = maker(value, "Cast")
    widens = cast and cast.inputs[0].dtype in NARROW and value.dtype is ir.DataType.FLOAT
    return bare(cast.inputs[0] if widens else value)


def readers(value: ir.Value) -> list[Any]:
    """Return the nodes that read `value`, directly or through nodes that change nothing."""
    return [
        reader
        for node in value.consumers()
        for reader in (readers(node.outputs[0]) if _changes_nothing(node) else [node])
    ]


def substitute(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the type, the shape and the readers of `old`."""
    new.type, new.shape = old.type, old.shape
    old.replace_all_uses_with(new)


def numbers(value: ir.Value | None) -> list[Any] | None:
    """Return the elements of a small constant, or None for any other value."""
    tensor = ir.convenience.get_const_tensor(unwidened(value)) if value else None
    return None if tensor is None or tensor.size > 1024 else tensor.numpy().ravel().tolist()


def scalar(value: ir.Value | None) -> Any:
    """Return the number in a constant of one element."""
    found: Any = numbers(value)
    require(found and len(found) == 1)
    return found[0]


def sizes(value: Any) -> tuple[Any, ...]:
    """Return the shape, with a name for each dynamic size. An unknown size equals no other."""
    while value.shape is None and (node := value.producer()) and node.op_type in _KEEP_SHAPE:
        value = node.inputs[0]
    shape = value.shape or ()
    return tuple(size if isinstance(size, int) else size.value or object() for size in shape)
