"""Finds the products with a model's own matrices, which a target then writes in its own ops."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from mhc_export.onnx.builder import Builder
from mhc_export.weights.weight_layout import Weight, is_linear


@dataclass(frozen=True)
class Linear:
    """A `node` that multiplies `x` by the stored matrix `weight`."""

    node: ir.Node
    x: ir.Value
    weight: ir.Value
    by_output: bool  # the matrix is [outputs, inputs], as PyTorch holds it
    groups: int | None  # x is [groups, rows, inputs], and each group has a band of the matrix

    def replace(self, b: Builder, product: ir.Value) -> None:
        """Put the nodes of `b` in the place of `node`. `product` lacks only the bias."""
        product.type, product.shape = self.node.outputs[0].type, self.node.outputs[0].shape
        bias = list(filter(None, self.node.inputs[2:]))
        b.replace(self.node, b.Add(product, *bias) if bias else product)


def find(graph: ir.Graph) -> Iterator[Linear]:
    """Yield the linear layers of `graph`. The caller may replace each as it gets it."""
    for node in list(graph):
        if node.domain or node.op_type not in ("MatMul", "Gemm"):
            continue
        x: Any = node.inputs[0]
        value: Any = node.inputs[1]
        if node.op_type == "Gemm" and not is_linear(node, value):
            continue
        by_output, groups = bool(node.attributes.get_int("transB")), None
        if source := _made_by(value, "Transpose"):
            order = tuple(source.attributes.get_ints("perm", (1, 0)))
            value, by_output = source.inputs[0], not by_output
            if order == (0, 2, 1) and (groups := _groups(x, value)):
                value = value.producer().inputs[0]
            elif order != (1, 0):
                continue
        stored = value.const_value
        if isinstance(stored, Weight) and len(stored.shape) == 2 and stored.size:
            yield Linear(node, x, value, by_output, groups)


def _made_by(value: ir.Value, op_type: str) -> Any:
    source = value.producer()
    return source if source and source.op_type == op_type else None


def _groups(x: ir.Value, bands: ir.Value) -> int | None:
    """Return how many bands of whole rows a matrix was viewed as, if `x` has a group for each."""
    view = _made_by(bands, "Reshape")
    whole = view and view.inputs[0].shape
    if not (whole and x.shape and bands.shape and bands.shape.is_static()):
        return None
    count, _, depth = bands.shape.numpy()
    return count if len(x.shape) == 3 and x.shape[0] == count and whole[-1] == depth else None
