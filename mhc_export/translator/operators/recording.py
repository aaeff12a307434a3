"""Lets a translation add a node that onnxscript cannot write, such as one with many results."""

from collections.abc import Sequence

import onnx_ir as ir
import onnxscript


def record(node: ir.Node) -> Sequence[ir.Value]:
    """Add `node` to the translation that is under way, and return its results."""
    onnxscript.evaluator.default().nodes.append(node)
    return node.outputs
