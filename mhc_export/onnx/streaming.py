"""Rewrites a large model for checking, so that it runs with its weights left in their mapped file.

ONNX Runtime computes whatever needs only weights, such as a cast or a transpose, as early as it
can, and so would hold a copy of them all. Here each such step waits for the product before it,
and a linear layer takes its weight a block of rows at a time. An fp32 weight that is read where it
lies stays a constant, so the runtime's optimiser fuses what it would in a default session.
"""

from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from mhc_export.onnx.builder import Builder
from mhc_export.onnx.linear_ops import LINEAR_DOMAIN
from mhc_export.onnx.precision import LOOKUPS
from mhc_export.onnx.waiting import after
from mhc_export.spec import DOMAIN

BLOCK = 1 << 21  # elements; a block of this size stays in the cache between its cast and its use
_SMALL = 1 << 16  # elements


class LargeLinear(NamedTuple):
    """A product `x · W` with a large stored matrix."""

    weight: ir.Value
    transposed: bool  # the matrix is stored as [outputs, inputs], as PyTorch holds it

    @property
    def outputs(self) -> int:
        """The width of the product."""
        assert self.weight.const_value is not None
        return self.weight.const_value.shape.numpy()[not self.transposed]


def stream_weights(model: ir.Model) -> None:
    """Rewrite `model` in place. It computes the same, but for the order of some sums."""
    graph = model.graph
    latest, constant = graph.inputs[0], set(graph.initializers.values())
    for index, node in enumerate(list(graph)):
        b = Builder(f"streamed_{index}_")
        linear = large_linear(node)
        if linear and _would_be_copied(node, linear):
            result = _in_blocks(b, node, linear)
            result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
            b.replace(node, result)
            latest = result
            continue
        ours = node.domain in (DOMAIN, LINEAR_DOMAIN)
        if not (linear or ours or node.op_type in LOOKUPS or _feeds_linear(node)):
            folds = all(value is None or value in constant for value in node.inputs)
            for place, value in enumerate(node.inputs):
                if value and _is_large(value) and (folds or value.dtype is not ir.DataType.FLOAT):
                    node.replace_input_with(place, after(b, value, latest))
            graph.insert_before(node, b.nodes)
        if all(value is None or value in constant for value in node.inputs):
            constant.update(node.outputs)
        if ours or node.op_type in ("MatMul", "Gemm"):
            latest = node.outputs[-1]
    RemoveUnusedNodesPass()(model)


def large_linear(node: ir.Node) -> LargeLinear | None:
    """Return what `node` multiplies by, if it is a linear layer with a large weight."""
    if node.op_type not in ("MatMul", "Gemm") or node.domain:
        return None
    settings = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
    given = settings | {name: attribute.value for name, attribute in node.attributes.items()}
    weight, transposed = node.inputs[1], bool(given["transB"])
    source = weight and weight.producer()
    if source and source.op_type == "Transpose":
        swaps = tuple(source.attributes.get_ints("perm", (1, 0))) == (1, 0)
        weight, transposed = source.inputs[0] if swaps else None, not transposed
    if weight is None or given | {"transB": 0} != settings or not _is_large(weight):
        return None
    return LargeLinear(weight, transposed) if len(weight.const_value.shape) == 2 else None  # type: ignore[union-attr]


def _is_large(value: ir.Value) -> bool:
    return value.const_value is not None and value.const_value.size > _SMALL


def _would_be_copied(node: ir.Node, linear: LargeLinear) -> bool:
    """Return whether the runtime would copy the weight: it needs a cast, or a `Transpose`."""
    return linear.weight.dtype is not ir.DataType.FLOAT or node.inputs[1] is not linear.weight


def _feeds_linear(node: ir.Node) -> bool:
    """Return whether `node` transposes a weight that only linear layers read."""
    return node.op_type == "Transpose" and all(map(large_linear, node.outputs[0].consumers()))


def _in_blocks(b: Builder, node: ir.Node, linear: LargeLinear) -> ir.Value:
    """Write the product as a join or a sum of smaller ones, each on some rows of the weight."""
    x, _, *bias = node.inputs
    height, width = linear.weight.const_value.shape.numpy()  # type: ignore[union-attr]
    step = max(BLOCK // width, 1)
    flat = b.Flatten(x, axis=-1)
    # Each block waits for x through this value. An expert that no token chose reads no weights.
    in_use = b.Min(b.Size(x), b.ints(1))
    parts: list[ir.Value] = []
    for start in range(0, height, step):
        span = b.ints(start), b.Mul(b.ints(start + step), in_use)
        rows = b.Slice(linear.weight, *span, b.ints(0))
        rows.type = linear.weight.type
        if linear.transposed:
            parts.append(b.Gemm(flat, rows, transB=1))
        else:
            product = b.MatMul(b.Slice(flat, *span, b.ints(1)), rows)
            parts = [b.Add(*parts, product) if parts else product]
    shape = b.Concat(b.Shape(x, end=-1), b.ints(linear.outputs), axis=0)
    result = b.Reshape(b.Concat(*parts, axis=1), shape, allowzero=1)
    return b.Add(result, *bias) if any(bias) else result
