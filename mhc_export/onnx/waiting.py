"""Keeps ONNX Runtime from computing on a weight before it is needed.

That runtime computes whatever needs only weights as it opens a file, and holds every step of that
in memory. What is made from a weight that waits is made in each run, and freed.
"""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from mhc_export.onnx.builder import Builder


def after(b: Builder, weight: ir.Value, earlier: ir.Value) -> ir.Value:
    """Return a value that equals `weight`, but is known only once `earlier` has been computed."""
    zero = b.Mul(b.Size(earlier), b.ints(0))
    late = b.Reshape(weight, b.Add(b.Shape(weight), zero))
    late.type, late.shape = weight.type, weight.shape
    return late


def drop_waits(model: ir.Model) -> None:
    """Undo each `after`, for a runtime that plans its own memory."""
    nodes: list[Any] = list(model.graph)
    for node in nodes:
        if node.op_type == "Reshape" and _adds_nothing(node.inputs[1], to_shape_of=node.inputs[0]):
            node.outputs[0].replace_all_uses_with(node.inputs[0], replace_graph_outputs=True)
            model.graph.remove(node, safe=True)
    RemoveUnusedNodesPass()(model)


def _adds_nothing(sizes: Any, to_shape_of: Any) -> bool:
    """Return whether `sizes` is the shape of a weight plus zero, as `after` writes it."""
    match _inputs(sizes, "Add"):
        case [shape, zero] if to_shape_of.is_initializer() and _inputs(zero, "Mul"):
            factor = ir.convenience.get_const_tensor(_inputs(zero, "Mul")[1])
            whole = _inputs(shape, "Shape") == (to_shape_of,) and not shape.producer().attributes
            return whole and factor is not None and factor.numpy().tolist() == [0]
    return False


def _inputs(value: Any, op_type: str) -> tuple[Any, ...]:
    source = value.producer()
    return tuple(source.inputs) if source and source.op_type == op_type else ()
