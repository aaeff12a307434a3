"""Joins the linear layers that give queries, keys and values, so that threads meet only once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mhc_export.fusion.walking import bare, maker, operands, readers, require
from mhc_export.onnx.builder import Builder

# The axis of outputs in the weight of each product that has no other inputs.
_OUTPUTS = {("", "MatMul"): 1, ("mhc.linear", "Bf16Linear"): 0, ("mhc.linear", "Fp16Linear"): 0}


def joined(b: Builder, parts: Sequence[ir.Value]) -> ir.Value:
    """One value that holds `parts`, which are each [batch, seq, width], side by side."""
    if split := maker(parts[0], "Split"):
        require(list(split.outputs) == [bare(part) for part in parts])
        return operands(parts[0], "Split", axis=(-1, 2))[0]
    if all(maker(part, "Add") for part in parts):
        products, biases = zip(*(operands(part, "Add") for part in parts), strict=True)
        require(all(map(_is_private, biases)))
        require(all(v.shape == (p.shape or ())[2:] for v, p in zip(biases, parts, strict=True)))
        return b.Add(joined(b, products), _side_by_side(biases, 0))
    nodes: list[Any] = [bare(part).producer() for part in parts]
    require(all(nodes) and len({(n.domain, n.op_type) for n in nodes}) == 1)
    kind, weights = (nodes[0].domain, nodes[0].op_type), [node.inputs[-1] for node in nodes]
    require(kind in _OUTPUTS and len({bare(node.inputs[0]) for node in nodes}) == 1)
    require(all(_is_private(weight) and len(weight.shape) == 2 for weight in weights))
    inputs = [nodes[0].inputs[0], _side_by_side(weights, _OUTPUTS[kind])]
    (product,) = b.node(kind[1], inputs, 1)
    b.nodes[-1].domain = kind[0]
    return product


def _is_private(value: ir.Value) -> bool:
    """Whether this is a stored tensor with one reader, so that joining it stores nothing twice."""
    return value.is_initializer() and len(readers(value)) == 1


def _side_by_side(parts: Sequence[Any], axis: int) -> ir.Value:
    """A new weight, named after the first of `parts`. It is put together only as it is written."""
    tensors, name = [part.const_value for part in parts], f"{parts[0].name}.qkv"
    shape = list(tensors[0].shape.numpy())
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)

    def whole() -> Any:
        return ir.tensor(np.concatenate([tensor.numpy() for tensor in tensors], axis))

    tensor = ir.LazyTensor(whole, tensors[0].dtype, ir.Shape(shape), name=name)
    value = ir.val(name, tensor.dtype, shape, const_value=tensor)
    parts[0].graph.register_initializer(value)
    return value
