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
    substitute,
)
from mhc_export.onnx.builder import RUNTIME_DOMAIN, Builder


def fuse(graph: ir.Graph) -> int:
    """Fuse each such pair, and return their number. The caller removes the old nodes."""
    divisions = [node for node in graph if node.op_type == "Div"]
    done = (attempt(_fuse, node, Builder(f"norm{i}_")) for i, node in enumerate(divisions))
    return sum(map(bool, done))


def _fuse(division: Any, b: Builder) -> bool:
    """Match weight · x / sqrt(mean(x²) + eps), where x is a sum, and replace it."""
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
    result, *statistics, total = b.node(kind, [*terms, weight], 4, RUNTIME_DOMAIN, **settings)
    for value in statistics:
        value.name = ""
    division.prepend(b.nodes)
    substitute(normed, result)
    substitute(x, total)
    return True


def _is_stored(value: Any, steps: int = 3) -> bool:
    """Return whether `value` is a few steps from weights alone, as 1 + weight is."""
    if not (node := bare(value).producer()):
        return bare(value).is_initializer()
    return steps > 0 and all(_is_stored(each, steps - 1) for each in filter(None, node.inputs))
