"""Joins linear layers that read one tensor, so that the runtime starts its threads only once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mhc_export.fusion.walking import (
    attempt,
    bare,
    maker,
    operands,
    readers,
    require,
    sizes,
    substitute,
    unwidened,
)
from mhc_export.onnx.builder import Builder
from mhc_export.onnx.linear_ops import LINEAR, LINEAR_DOMAIN, Storage

# The products that can be joined, each with the axis of its weight that counts outputs.
_OUTPUTS = {("", "MatMul"): 1} | {
    (LINEAR_DOMAIN, f"{storage}{LINEAR}"): 0 for storage in Storage if not storage.is_packed
}


def join_gated(graph: ir.Graph) -> None:
    """Join the two layers of each silu(gate(x)) · up(x). The caller removes the old nodes."""
    for index, node in enumerate([node for node in graph if node.op_type == "Mul"]):
        attempt(_join_gated, node, Builder(f"gated{index}_"))


def _join_gated(product: Any, b: Builder) -> None:
    activated, up = operands(product.outputs[0], "Mul")
    gate, sigmoid = operands(activated, "Mul")
    require(operands(sigmoid, "Sigmoid")[0] is gate and gate is not up and not maker(gate, "Split"))
    require(len(sizes(gate)) == 3 and sizes(gate) == sizes(up))
    require(not (gate.is_graph_output() or up.is_graph_output()))
    halves = b.node("Split", [joined(b, (gate, up))], 2, axis=-1, num_outputs=2)
    product.prepend(b.nodes)
    for old, new in zip((gate, up), halves, strict=True):
        substitute(old, new)


def joined(b: Builder, parts: Sequence[ir.Value]) -> ir.Value:
    """Compute `parts`, each [batch, seq, width], side by side in one product, and return that."""
    if split := maker(parts[0], "Split"):
        require(list(split.outputs) == [bare(part) for part in parts])
        return operands(parts[0], "Split", axis=(-1, 2))[0]
    if all(maker(part, "Add") for part in parts):
        products, biases = zip(*(operands(part, "Add") for part in parts), strict=True)
        require(all(unwidened(bias).is_initializer() for bias in biases))
        require(all(sizes(v) == sizes(p)[2:] for v, p in zip(biases, parts, strict=True)))
        return b.Add(joined(b, products), b.Concat(*biases, axis=0))
    nodes: list[Any] = [bare(part).producer() for part in parts]
    require(all(nodes) and len({(n.domain, n.op_type) for n in nodes}) == 1)
    kind, weights = (nodes[0].domain, nodes[0].op_type), [node.inputs[-1] for node in nodes]
    require(kind in _OUTPUTS and len({bare(node.inputs[0]) for node in nodes}) == 1)
    require(all(_is_private(weight) and len(weight.shape) == 2 for weight in weights))
    inputs = [nodes[0].inputs[0], _side_by_side(weights, _OUTPUTS[kind])]
    return b.node(kind[1], inputs, 1, kind[0])[0]


def _is_private(value: ir.Value) -> bool:
    """Return whether this is a weight with one reader, so that joining stores nothing twice."""
    return value.is_initializer() and len(readers(value)) == 1


def _side_by_side(parts: Sequence[Any], axis: int) -> ir.Value:
    """Add a weight that joins `parts`. Its data is put together only as the file is written."""
    tensors, name = [part.const_value for part in parts], f"{parts[0].name}.joined"
    shape = list(tensors[0].shape.numpy())
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)

    def whole() -> Any:
        return ir.tensor(np.concatenate([tensor.numpy() for tensor in tensors], axis))

    tensor = ir.LazyTensor(whole, tensors[0].dtype, ir.Shape(shape), name=name)
    value = ir.val(name, tensor.dtype, shape, const_value=tensor)
    parts[0].graph.register_initializer(value)
    return value
