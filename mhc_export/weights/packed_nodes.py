"""Stores FP8 and FP4 weights as bytes and scales, with the standard ops that widen them.

A byte is looked up in a table of its 256 meanings. That needs no 8-bit or 4-bit float type, which
few runtimes have.
"""

from collections.abc import Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from mhc_export.checkpoint.deferred import Deferred
from mhc_export.checkpoint.packed import NumberFormat, Packed, table_of
from mhc_export.onnx.builder import Builder
from mhc_export.onnx.waiting import after
from mhc_export.weights.weight_layout import Weight

_ROUNDING = "_rounded"
_WIDENED_AT_OPENING = 1 << 16  # the most elements of a matrix that a runtime may keep widened


def keep_packed(model: ir.Model) -> None:
    """Store each packed matrix as it came, and widen it in the graph just before its first use.

    A large one waits for the product before it. ONNX Runtime would otherwise widen them all as it
    opens the file, through 30 times their size.
    """
    graph = model.graph
    packed = {value for value in graph.initializers.values() if len(packed_parts(value)) == 1}
    latest = graph.inputs[0] if graph.inputs else None
    stored = set(graph.initializers.values())  # and what is made from those alone
    for node in list(graph) if packed else ():
        from_weights = stored.issuperset(filter(None, node.inputs))
        for weight in [value for value in dict.fromkeys(node.inputs) if value in packed]:
            assert weight is not None and weight.shape is not None
            packed.remove(weight)
            (matrix,) = packed_parts(weight)
            b = Builder(f"{weight.name}.widen")
            codes = add_weight(weight, "codes", matrix.codes)
            scales = add_weight(weight, "scales", matrix.scales)
            if latest and matrix.numel() > _WIDENED_AT_OPENING:
                codes, scales = after(b, codes, latest), after(b, scales, latest)
            planes = decoded(b, codes, scales, matrix)
            if len(planes) > 1:
                planes = [b.Concat(*(b.Unsqueeze(p, b.ints(-1)) for p in planes), axis=-1)]
            result = rounded(b, b.Reshape(planes[0], b.ints(*weight.shape.numpy())), weight)
            result.shape = weight.shape
            graph.insert_before(node, b.nodes)
            weight.replace_all_uses_with(result)
            del graph.initializers[weight.name]  # type: ignore[arg-type]
            stored.add(result)
        if from_weights:
            stored.update(node.outputs)
        elif latest and node.op_type in ("MatMul", "Gemm"):
            latest = node.outputs[0]


def packed_parts(weight: ir.Value) -> Sequence[Packed]:
    """Return the packed matrices that make up `weight`, or none unless all are to stay packed."""
    tensor = tensor_of(weight)
    parts = tensor.parts if isinstance(tensor, Deferred) else ()
    packed = [part for part in parts if isinstance(part, Packed) and part.kept]
    return packed if len(packed) == len(parts) else ()


def tensor_of(weight: ir.Value) -> Tensor | None:
    """Return the model's own tensor behind an initializer, or None for any other value."""
    return weight.const_value.raw if isinstance(weight.const_value, Weight) else None


def add_weight(source: ir.Value, suffix: str, tensor: Tensor) -> ir.Value:
    """Store `tensor` as a new initializer, named after `source`."""
    return add_stored(source, Weight(tensor, f"{source.name}.{suffix}"))


def add_stored(source: ir.Value, stored: ir.TensorProtocol) -> ir.Value:
    """Add `stored` as a new initializer to the graph of `source`."""
    value = ir.val(stored.name, stored.dtype, stored.shape.numpy(), const_value=stored)
    assert source.graph is not None
    source.graph.register_initializer(value)
    return value


def decoded(b: Builder, codes: ir.Value, scales: ir.Value, like: Packed) -> list[ir.Value]:
    """Write the nodes that widen a matrix which is packed as `like`.

    Returns fp32 planes: one with all columns, or for FP4 the even and the odd columns.
    """
    rows, runs = like.scale_places()
    if like.scales.dtype is torch.uint8:
        (scales,) = _looked_up(b, scales, NumberFormat.E8M0, like.scales.shape)
    else:
        scales = b.Cast(scales, to=ir.DataType.FLOAT)
    for axis, places in ((1, runs), (0, rows)):
        if len(places) != like.scales.shape[axis]:
            scales = b.Gather(scales, _constant(b, places.int()), axis=axis)
    scales = b.Unsqueeze(scales, b.ints(-1))
    planes = _looked_up(b, codes, like.code, (len(rows), len(runs), -1))
    return [b.Flatten(b.Mul(plane, scales), axis=1) for plane in planes]


def rounded(b: Builder, matrix: ir.Value, weight: ir.Value) -> ir.Value:
    """Cast the fp32 `matrix` to the dtype of `weight`, in a way that `is_rounding` recognises."""
    if weight.dtype is not ir.DataType.FLOAT:
        matrix = b.Cast(matrix, to=weight.dtype)
        b.nodes[-1].name = f"{b.nodes[-1].name}{_ROUNDING}"
    matrix.type = weight.type
    return matrix


def is_rounding(node: ir.Node) -> bool:
    """Return whether `node` rounds a widened weight to 16 bits, as the model's own is rounded."""
    return node.op_type == "Cast" and (node.name or "").endswith(_ROUNDING)


def _looked_up(
    b: Builder, codes: ir.Value, code: NumberFormat, shape: Sequence[int]
) -> list[ir.Value]:
    """Look each byte up in the table of `code`, once for each number that a byte holds.

    ONNX Runtime's GatherElements is 4 times as fast as its Gather, and quantisers leave it alone.
    """
    places = b.Reshape(b.Cast(codes, to=ir.DataType.INT32), b.ints(-1))
    return [
        b.Reshape(b.GatherElements(_constant(b, table), places), b.ints(*shape))
        for table in table_of(code).unbind(1)
    ]


def _constant(b: Builder, tensor: Tensor) -> ir.Value:
    return b.Constant(value=ir.tensor(tensor.contiguous().numpy()))
