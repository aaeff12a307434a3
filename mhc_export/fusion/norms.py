"""Fuses a residual sum with the RMSNorm that follows. The runtime fuses other norms as it loads."""

from typing import Any

import onnx_ir as ir

from mhc_export.fusion.walking import (
    attempt,
    bare,
    numbers,
    operands,
    readers,
    require,
    scalar,
    sizes,
)
from mhc_export.onnx.builder import Builder
from mhc_export.onnx.cache_inputs import ATTENTION


def fuse(graph: ir.Graph) -> int:
    """Return how many were fused. What they replace is left for the caller to remove."""
    divisions = [node for node in graph if node.op_type == "Div"]
    done = (attempt(_fuse, node, Builder(f"norm{i}_")) for i, node in enumerate(divisions))
    return sum(map(bool, done))


def _fuse(division: Any, b: Builder) -> bool:
    """Matches weight · x / sqrt(mean(x²) + eps), where x is a sum."""
    x, root = operands(division.outputs[0], "Div")
    mean, eps = operands(operands(root, "Sqrt")[0], "Add")
    square, axes = operands(mean, "ReduceMean", 2, keepdims=(None, 1))
    base, power = operands(square, "Pow")
    require(base is x and scalar(power) == 2 and numbers(axes) in ([-1], [2]))
    terms, scalings = operands(x, "Add"), readers(division.outputs[0])
    require(len(sizes(x)) == 3 and all(sizes(term) == sizes(x) for term in terms))
    require(x.dtype is ir.DataType.FLOAT and len(scalings) == 1)
    normed = scalings[0].outputs[0]
    weight = next((v for v in operands(normed, "Mul") if v is not division.outputs[0]), None)
    require(weight and sizes(weight) == sizes(x)[2:] and _is_stored(weight) and scalar(eps) >= 0)
    require(not (x.is_graph_output() or normed.is_graph_output()))

    kind, settings = "SkipSimplifiedLayerNormalization", {"epsilon": float(scalar(eps))}
    result, *statistics, total = b.node(kind, [*terms, weight], 4, ATTENTION[0], **settings)
    for value in statistics:
        value.name = ""
    division.prepend(b.nodes)
    for old, new in ((normed, result), (x, total)):
        new.type, new.shape = x.type, x.shape
        old.replace_all_uses_with(new)
    return True


def _is_stored(value: Any, steps: int = 3) -> bool:
    """Whether `value` is a few steps from weights alone, as 1 + weight is."""
    if not (node := bare(value).producer()):
        return bare(value).is_initializer()
    return steps > 0 and all(_is_stored(each, steps - 1) for each in filter(None, node.inputs))
