"""Writes a mixture's experts in standard ONNX, on rows that are sorted by expert.

Translation leaves one placeholder node for each stack of matrices, so that the clean-up does not
walk thousands of nodes. `expand` then writes each in one of two forms:

- Plain weights: a `Split` of the rows, and a `MatMul` for each expert. No weight is copied, an
  unused expert costs nothing, and quantisers see ordinary matrices.
- Packed weights: a `Scan` that widens one expert at a time.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from mhc_export.checkpoint.deferred import Deferred, row_of
from mhc_export.checkpoint.packed import Packed
from mhc_export.errors import InputError
from mhc_export.experts.equal_blocks import equal_blocks
from mhc_export.onnx.builder import Builder
from mhc_export.weights import packed_nodes

# hf/translations.py writes this node. Its inputs are the rows, the stacked weight, how many rows
# each expert has, and each row's expert.
_DOMAIN, _PLACEHOLDER = "mhc_hf", "ExpertLinear"

MAX_ELEMENTS = (1 << 31) - 1  # of one tensor, in TensorRT and in ONNX Runtime's CUDA Gather
_INDEX = ir.TensorType(ir.DataType.INT64)


def placeholders(graph: ir.Graph) -> list[Any]:
    """Return the nodes that still stand for a product with a stack of experts."""
    return [node for node in graph if (node.domain, node.op_type) == (_DOMAIN, _PLACEHOLDER)]


def expand(model: ir.Model) -> None:
    """Replace each placeholder with standard nodes, and each stack with what those read."""
    graph = model.graph
    for index, node in enumerate(placeholders(graph)):
        rows, stack, counts, owners = (value for value in node.inputs if value is not None)
        transposed = bool(node.attributes.get_int("transpose"))
        b = Builder(f"experts{index}_")
        if bands := _bands(stack):
            result = _one_at_a_time(b, rows, stack, counts, owners, bands, transposed)
        else:
            result = _side_by_side(b, rows, stack, counts, transposed)
        b.replace(node, result)
        if stack.is_initializer() and not stack.uses():
            del graph.initializers[stack.name]  # type: ignore[arg-type]
    model.opset_imports.pop(_DOMAIN, None)


def _side_by_side(
    b: Builder, rows: ir.Value, stack: ir.Value, counts: ir.Value, transposed: bool
) -> ir.Value:
    """Split the rows by expert, multiply each part by its own matrix, and join the results."""
    assert stack.shape is not None
    experts, *shape = stack.shape.numpy()
    depth, width = reversed(shape) if transposed else shape
    tensor, products = packed_nodes.tensor_of(stack), []
    for expert, own in enumerate(b.node("Split", [rows, counts], experts, axis=0)):
        if tensor is None:  # the model computes its weights
            matrix = _typed(b.Gather(stack, b.constant("value_int", expert)), stack, *shape)
        else:
            matrix = packed_nodes.add_weight(stack, str(expert), row_of(tensor, expert))
        if transposed:
            matrix = _typed(b.Transpose(matrix, perm=[1, 0]), stack, depth, width)
        products.append(_typed(b.MatMul(_typed(own, rows, None, depth), matrix), rows, None, width))
    return b.Concat(*products, axis=0)


def _bands(stack: ir.Value) -> list[Sequence[Packed]]:
    """Cut packed experts into bands of rows, so that no band's stack reaches 2³¹ elements.

    Each entry has one band of every expert. The list is empty for plain weights.
    """
    parts, tensor = packed_nodes.packed_parts(stack), packed_nodes.tensor_of(stack)
    if not parts or not isinstance(tensor, Deferred):
        return []
    count, most = len(parts) // len(tensor), MAX_ELEMENTS // len(tensor)
    by_expert = [
        [band for part in parts[start : start + count] for band in part.split(most)]
        for start in range(0, len(parts), count)
    ]
    layouts = {
        tuple((m.code, m.shape, m.block, m.scales.dtype) for m in bands) for bands in by_expert
    }
    if len(layouts) > 1 or len({part.code for part in parts}) > 1:
        raise InputError(f"the experts of {stack.name} are packed differently. Add --dequantize.")
    return list(zip(*by_expert, strict=True))


def _one_at_a_time(
    b: Builder,
    rows: ir.Value,
    stack: ir.Value,
    counts: ir.Value,
    owners: ir.Value,
    bands: Sequence[Sequence[Packed]],
    transposed: bool,
) -> ir.Value:
    """Write a `Scan` that widens one expert in each step.

    Its steps must agree in shape, so the rows go into equal blocks of one expert each.
    """
    block_owners, source, slots = equal_blocks(b, counts, owners, len(bands[0]))
    first = bands[0][0]
    interleaved = first.shape[1] > first.codes.shape[1]
    if interleaved and transposed:  # the even columns, then the odd: cheaper here than in weights
        rows = _typed(b.Gather(rows, b.ints(*_evens_first(first.shape[1])), axis=1), rows)

    body = Builder(f"{stack.name}.expert")
    state = ir.val(f"{stack.name}.state", ir.DataType.FLOAT, [1])
    block = _typed(ir.Value(name=f"{stack.name}.block"), rows, None, None)
    owner = ir.Value(name=f"{stack.name}.owner", type=_INDEX, shape=ir.Shape([]))
    matrices = []
    for index, band in enumerate(bands):
        codes, scales = (
            _chosen(body, stack, f"{field}.{index}", [getattr(m, field) for m in band], owner)
            for field in ("codes", "scales")
        )
        planes = packed_nodes.decoded(body, codes, scales, band[0])
        matrices.append(packed_nodes.rounded(body, _joined(body, planes, 1), stack))
    if transposed:
        products = [body.Gemm(block, matrix, transB=1) for matrix in matrices]
    else:
        products = [body.MatMul(block, _typed(_joined(body, matrices, 0), stack))]
    # TensorRT's parser fails on a Scan that has no state, and its builder on one that scans out a
    # Concat. So the bands' products are joined afterwards.
    outputs = [_typed(body.Neg(state), state, 1), *(_typed(p, rows, None, None) for p in products)]
    graph = ir.Graph([state, block, owner], outputs, nodes=body.nodes, name=f"{stack.name}.body")

    blocks = _typed(b.Gather(rows, source), rows)
    scanned = [b.constant("value_floats", (0.0,)), blocks, block_owners]
    _, *results = b.node("Scan", scanned, len(outputs), body=graph, num_scan_inputs=2)
    result = _typed(_joined(b, [_typed(part, rows) for part in results], 2), rows)
    result = _typed(b.Flatten(result, axis=2), rows)
    if interleaved and not transposed:
        order = torch.tensor(_evens_first(first.shape[1])).argsort().tolist()
        result = _typed(b.Gather(result, b.ints(*order), axis=1), rows)
    return b.Gather(result, slots)


def _chosen(
    body: Builder, stack: ir.Value, suffix: str, tensors: Sequence[torch.Tensor], owner: ir.Value
) -> ir.Value:
    """Store one tensor for each expert as a stack, and take the owner's."""
    stacked = Deferred(tensors, (len(tensors), *tensors[0].shape), tensors[0].dtype, True)
    stored = packed_nodes.add_weight(stack, suffix, stacked)
    return _typed(body.Gather(stored, owner), stored, *tensors[0].shape)


def _evens_first(count: int) -> list[int]:
    return [*range(0, count, 2), *range(1, count, 2)]


def _joined(b: Builder, values: Sequence[ir.Value], axis: int) -> ir.Value:
    return values[0] if len(values) == 1 else b.Concat(*values, axis=axis)


def _typed(value: ir.Value, like: ir.Value, *shape: int | None) -> ir.Value:
    """Give `value` the element type of `like`, by which later passes find 16-bit values."""
    value.type = like.type
    if shape:
        value.shape = ir.Shape(shape)
    return value
