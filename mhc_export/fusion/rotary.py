"""Recognises a rotary embedding that turns the two halves of each head, or of its first part."""

from typing import NamedTuple

import onnx_ir as ir

from mhc_export.fusion.walking import bare, maker, numbers, operands, require, scalar, sizes
from mhc_export.onnx.builder import Builder

_LAST = (-1, 3)


class Angles(NamedTuple):
    """The model's own cosines and sines, each [batch, 1, seq, width] with two equal halves."""

    cos: ir.Value
    sin: ir.Value


def read(value: ir.Value) -> tuple[ir.Value, Angles]:
    """Match a rotary embedding that gives `value`. Return its input and its angles."""
    if not maker(value, "Concat"):
        return _turned(value)
    first, rest = operands(value, "Concat", 2, axis=_LAST)
    part, angles = _turned(first)
    whole = _cut(part, 0, sizes(part)[-1])
    require(_cut(rest, sizes(part)[-1], sizes(whole)[-1]) is whole)
    return whole, angles


def _turned(value: ir.Value) -> tuple[ir.Value, Angles]:
    """Match x · cos + [-second half, first half] · sin."""
    (x, cos), (swapped, sin) = (operands(term, "Mul") for term in operands(value, "Add"))
    negated, low = operands(swapped, "Concat", 2, axis=_LAST)
    require(len(sizes(x)) == 4 and isinstance(width := sizes(x)[-1], int) and width % 16 == 0)
    high = operands(negated, "Neg")[0]
    require(_cut(low, 0, width // 2) is x and _cut(high, width // 2, width) is x)
    for table in (cos, sin):
        require(sizes(table) == ("batch", 1, "seq", width) and _has_equal_halves(table))
    return x, Angles(cos, sin)


def _cut(value: ir.Value, start: int, end: int) -> ir.Value:
    """Return the tensor of which `value` holds the channels from `start` to `end`."""
    whole, *bounds = operands(value, "Slice", 5)
    first, last, axis, stride = map(scalar, bounds)
    require(axis in _LAST and len(sizes(whole)) == 4 and isinstance(sizes(whole)[-1], int))
    require(range(sizes(whole)[-1])[first:last:stride] == range(start, end))
    return whole


def _has_equal_halves(value: ir.Value) -> bool:
    """Return whether the last axis is one tensor twice, perhaps after steps that keep that."""
    if node := maker(value, "Concat"):
        last = node.attributes.get_int("axis") in (-1, len(sizes(value)) - 1)
        return last and len(node.inputs) == 2 and bare(node.inputs[0]) is bare(node.inputs[1])
    node = maker(value, "Cos", "Sin", "Cast", "Unsqueeze", "Mul")
    if not node or sizes(node.inputs[0])[-1:] != sizes(value)[-1:]:
        return False
    by_number = node.op_type != "Mul" or len(numbers(node.inputs[1]) or ()) == 1
    return by_number and _has_equal_halves(node.inputs[0])


def tables(b: Builder, angles: Angles, total: ir.Value) -> list[ir.Value]:
    """Build the fused op's cosines, sines and positions.

    The op looks angles up in a table. Ours has one row for each new token, so positions need no
    limit, and are the model's own under any padding. It is padded, as the op asks for `total` rows.
    """
    cos = angles.cos
    tokens = b.Gather(b.Shape(cos), b.ints(0, 2))
    count, zero = b.ReduceProd(tokens), b.ints(0)
    spare = b.Concat(b.ints(0, 0), b.Max(b.Sub(total, count), zero), zero, axis=0)
    half = b.ints(sizes(cos)[-1] // 2)
    rows = [b.Pad(b.Slice(b.Flatten(t, axis=3), zero, half, b.ints(1)), spare) for t in angles]
    first, one = (b.constant("value_int", value) for value in (0, 1))
    return [*rows, b.Reshape(b.Range(first, b.Squeeze(count), one), tokens)]
