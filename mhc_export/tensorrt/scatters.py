"""Rewrites the scatters that TensorRT rejects.

One with a reduction becomes a masked reduction. Each of n places reduces over all k updates, with
those for other places set to the reduction's identity. That is n·k steps, which suits counts and
routing tables. A `ScatterElements` that may have more updates than places gets spare places.
"""

from typing import TypeVar

import numpy as np
import onnx_ir as ir

from mhc_export.errors import InputError
from mhc_export.onnx.builder import Builder

_COMBINE = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_REDUCE = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_INDEX = ir.DataType.INT64
_Fact = TypeVar("_Fact")


def rewrite_scatters(model: ir.Model) -> None:
    """Replace the scatters that TensorRT rejects. `model` must give their types and ranks."""
    rewrites = {"ScatterElements": _elements, "ScatterND": _nd}
    for count, node in enumerate(list(model.graph.all_nodes())):
        if node.domain or node.op_type not in rewrites:
            continue
        # The parser refuses the attribute on ScatterND even when it says "none".
        attribute = node.attributes.pop("reduction", None)
        b = Builder(f"scatter{count}_")
        if attribute is not None and attribute.value != "none":
            b.replace(node, rewrites[node.op_type](b, node, attribute.value))
        elif node.op_type == "ScatterElements" and _may_lack_places(node):
            b.replace(node, _with_spare_places(b, node))


def _may_lack_places(node: ir.Node) -> bool:
    """Tell whether a scatter may have more updates than places along its axis."""
    data, indices, _ = _operands(node)
    if data.shape is None or indices.shape is None:
        return False
    axis = node.attributes.get_int("axis", 0)
    places, updates = data.shape[axis], indices.shape[axis]
    return not (isinstance(places, int) and isinstance(updates, int) and updates <= places)


def _with_spare_places(b: Builder, node: ir.Node) -> ir.Value:
    """Write the same scatter into a copy that is longer by the number of updates.

    The builder refuses more updates than places, which a top 512 of a short sequence has. It also
    fails an internal check where it writes in place and cannot prove two lengths equal.
    """
    data, indices, updates = _operands(node)
    rank = _known(node, data.shape, "rank").rank()
    axis = node.attributes.get_int("axis", 0) % rank
    length, count = (b.Shape(value, start=axis, end=axis + 1) for value in (data, indices))
    pads = b.Mul(count, b.ints(*(int(place == rank + axis) for place in range(2 * rank))))
    result = b.ScatterElements(b.Pad(data, pads), _wrapped(b, indices, length), updates, axis=axis)
    return b.Slice(result, b.ints(0), length, b.ints(axis))


def _elements(b: Builder, node: ir.Node, reduction: str) -> ir.Value:
    """Write a ScatterElements with a reduction as a masked reduction."""
    data, indices, updates = _operands(node)
    rank = _known(node, data.shape or indices.shape, "rank").rank()
    axis = node.attributes.get_int("axis", 0) % rank
    identity = _identity(b, node, reduction)
    length = b.Shape(data, start=axis, end=axis + 1)
    # [..., n, k, ...]
    places = b.Reshape(_places(b, length), b.ints(-1, *[1] * (rank - axis)))
    hits = b.Equal(places, b.Unsqueeze(_wrapped(b, indices, length), b.ints(axis)))
    masked = b.Where(hits, b.Unsqueeze(updates, b.ints(axis)), identity)
    reduced = getattr(b, _REDUCE[reduction])(masked, b.ints(axis + 1), keepdims=0)
    if rank > 1:  # on the other axes, the indices may cover only the start of the data
        pads = b.Concat(b.ints(*[0] * rank), b.Sub(b.Shape(data), b.Shape(reduced)), axis=0)
        reduced = b.Pad(reduced, pads, identity)
    return getattr(b, _COMBINE[reduction])(data, reduced)


def _nd(b: Builder, node: ir.Node, reduction: str) -> ir.Value:
    """Write a ScatterND with a reduction as a masked reduction."""
    data, indices, updates = _operands(node)
    depth = _known(node, indices.shape, "shape")[-1]
    depth = _known(node, depth if isinstance(depth, int) else None, "index depth")
    lengths = b.Shape(data, end=depth)
    rows = b.Reshape(_wrapped(b, indices, lengths), b.ints(-1, depth))
    flat = b.Gather(rows, b.ints(0), axis=1)
    for axis in range(1, depth):
        scaled = b.Mul(flat, b.Gather(lengths, b.ints(axis)))
        flat = b.Add(scaled, b.Gather(rows, b.ints(axis), axis=1))
    table = b.Flatten(data, axis=depth)
    slices = b.Reshape(
        updates, b.Concat(b.Shape(rows, end=1), b.Shape(table, start=1), axis=0), allowzero=1
    )
    # [n, k, the size of a slice]
    hits = b.Equal(b.Reshape(_places(b, b.Shape(table, end=1)), b.ints(-1, 1, 1)), flat)
    masked = b.Where(hits, slices, _identity(b, node, reduction))
    reduced = getattr(b, _REDUCE[reduction])(masked, b.ints(1), keepdims=0)
    return getattr(b, _COMBINE[reduction])(data, b.Reshape(reduced, b.Shape(data), allowzero=1))


def _operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def _places(b: Builder, length: ir.Value) -> ir.Value:
    zero, one = (b.constant("value_int", value) for value in (0, 1))
    return b.Range(zero, b.Squeeze(length, b.ints(0)), one)


def _wrapped(b: Builder, indices: ir.Value, lengths: ir.Value) -> ir.Value:
    """Return `indices` as int64, with the negative ones counted from the end."""
    wide = b.Cast(indices, to=_INDEX)
    return b.Where(b.Less(wide, b.ints(0)), b.Add(wide, lengths), wide)


def _identity(b: Builder, node: ir.Node, reduction: str) -> ir.Value:
    """Return the constant that leaves `reduction` unchanged, in the type of the node's data."""
    data, _, updates = _operands(node)
    dtype = _known(node, data.dtype or updates.dtype, "dtype")
    if dtype is ir.DataType.BOOL:
        raise InputError(
            f"Node {node.name!r} reduces booleans, which TensorRT cannot. Use integers."
        )
    low, high = (-np.inf, np.inf) if dtype.is_floating_point() else (dtype.min, dtype.max)
    value = {"add": 0, "mul": 1, "max": low, "min": high}[reduction]
    return b.Constant(value=ir.tensor(np.array(value, dtype.numpy())))


def _known(node: ir.Node, fact: _Fact | None, what: str) -> _Fact:
    if fact is None:
        raise InputError(
            f"Node {node.name!r}, a {node.op_type} with a reduction, cannot be rewritten for "
            f"TensorRT, as the file does not give its {what}."
        )
    return fact
