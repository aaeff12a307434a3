"""Rewrites a large model for checking, so that it runs with its weights left in their mapped file.

ONNX Runtime computes whatever needs only weights, such as a cast or a transpose, as early as it
can, and so would hold a copy of them all. Here each such step waits for the product before it,
and a linear layer takes its weight a block of rows at a time.
"""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from mhc_export.onnx.builder import Builder
from mhc_export.onnx.precision import LOOKUPS
from mhc_export.spec import DOMAIN

BLOCK = 1 << 22  # elements; the allocator reuses the memory of blocks up to this size
_SMALL = 1 << 16  # elements


def stream_weights(model: ir.Model) -> None:
    graph = model.graph
    latest = graph.inputs[0]
    for index, node in enumerate(list(graph)):
        b = Builder(f"streamed_{index}_")
        if weight := _linear_weight(node):
            result = _in_blocks(b, node, weight)
            result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
            ir.convenience.replace_nodes_and_values(
                graph, node, [node], b.nodes, node.outputs, [result]
            )
            latest = result
            continue
        if node.domain != DOMAIN and node.op_type not in LOOKUPS and not _feeds_linear(node):
            for place, value in enumerate(node.inputs):
                if value and _is_large(value):
                    late = b.Reshape(value, b.Add(b.Shape(value), _zero_after(b, latest)))
                    late.type, late.shape = value.type, value.shape
                    node.replace_input_with(place, late)
            graph.insert_before(node, b.nodes)
        if node.domain == DOMAIN or node.op_type in ("MatMul", "Gemm"):
            latest = node.outputs[-1]
    RemoveUnusedNodesPass()(model)


def _is_large(value: ir.Value | None) -> bool:
    return bool(value and value.const_value is not None and value.const_value.size > _SMALL)


def _feeds_linear(node: ir.Node) -> bool:
    """Whether `node` is the transpose of a weight, which only linear layers read."""
    users = node.outputs[0].consumers()
    return node.op_type == "Transpose" and all(map(_linear_weight, users))


def _linear_weight(node: ir.Node) -> ir.Value | None:
    """The large W of `x · Wᵀ`, as `torch.nn.functional.linear` is translated."""
    if node.op_type == "Gemm":
        settings = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
        settings |= {name: attribute.value for name, attribute in node.attributes.items()}
        plain = settings == {"alpha": 1, "beta": 1, "transA": 0, "transB": 1}
        return node.inputs[1] if plain and _is_large(node.inputs[1]) else None
    source = node.inputs[1].producer() if node.op_type == "MatMul" else None  # type: ignore[union-attr]
    if source and source.op_type == "Transpose" and _is_large(source.inputs[0]):
        swaps = tuple(source.attributes.get_ints("perm", ())) == (1, 0)
        return source.inputs[0] if swaps else None
    return None


def _in_blocks(b: Builder, node: ir.Node, weight: ir.Value) -> ir.Value:
    x, _, *bias = node.inputs
    height, width = weight.shape.numpy()  # type: ignore[union-attr]
    step = max(BLOCK // width, 1)
    parts = [b.Flatten(x, axis=-1)]
    for start in range(0, height, step):
        first = b.Add(b.ints(start), _zero_after(b, parts[-1]))
        rows = b.Slice(weight, first, b.ints(start + step), b.ints(0))
        rows.type = weight.type
        parts.append(b.Gemm(parts[0], rows, transB=1))
    shape = b.Concat(b.Shape(x, end=-1), b.ints(height), axis=0)
    result = b.Reshape(b.Concat(*parts[1:], axis=1), shape, allowzero=1)
    return b.Add(result, *bias) if any(bias) else result


def _zero_after(b: Builder, value: ir.Value) -> ir.Value:
    """A zero that is known only once `value` has been computed."""
    return b.Mul(b.Size(value), b.ints(0))
