"""Fuses the attention that hf/shared_keys.py writes into our op `SharedKeyAttention`.

ONNX Runtime's CPU provider has no op that skips the keys which a mask hides, and DeepSeek V4's
mask hides most of them.
"""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from mhc_export.fusion.walking import attempt, bare, operands, require, sizes
from mhc_export.onnx.builder import Builder
from mhc_export.onnx.linear_ops import LINEAR_DOMAIN, SHARED_KEY_ATTENTION
from mhc_export.targets.cpu_bodies import add_bodies

_WIDTH_STEP = 16  # as in plugins/kernels/linear/attention.h


def fuse(model: ir.Model) -> int:
    """Replace each such attention in `model`, and return how many there were."""
    count = 0
    for node in list(model.graph):
        if node.op_type == "Reshape" and (inputs := attempt(_read, node.outputs[0])):
            b = Builder(f"shared_keys{count}_")
            (by_token,) = b.node(SHARED_KEY_ATTENTION, inputs, 1, LINEAR_DOMAIN)
            by_token.dtype = ir.DataType.FLOAT
            # The model transposes this back, and the runtime then drops both steps.
            b.replace(node, b.Transpose(by_token, perm=[0, 2, 1, 3]))
            count += 1
    if count:
        RemoveUnusedNodesPass()(model)
        add_bodies(model)
    return count


def _read(result: ir.Value) -> list[Any]:
    """Return the queries, keys, mask and bias from which `result` is computed."""
    require(result.dtype is ir.DataType.FLOAT and len(sizes(result)) == 4)
    flat_weights, keys = operands(operands(result, "Reshape")[0], "MatMul")
    (biased,) = operands(operands(flat_weights, "Reshape")[0], "Softmax", axis=(-1, 3))
    masked, bias = operands(biased, "Add")
    scores, mask = operands(masked, "Add")
    flat_queries, columns = operands(operands(scores, "Reshape")[0], "MatMul")
    queries = operands(flat_queries, "Reshape")[0]
    require(operands(columns, "Transpose", perm=[(0, 2, 1)]) == [bare(keys)])

    batch, heads, tokens, width = sizes(result)
    require(isinstance(width, int) and width % _WIDTH_STEP == 0 and len(sizes(keys)) == 3)
    length = sizes(keys)[1]
    wanted = {
        queries: (batch, heads, tokens, width),
        keys: (batch, length, width),
        scores: (batch, heads, tokens, length),
        mask: (batch, 1, tokens, length),
        bias: (heads, 1, length),
    }
    require(all(sizes(value) == shape for value, shape in wanted.items()))
    for flat, last in ((flat_queries, width), (flat_weights, length)):  # heads and tokens joined
        require(len(sizes(flat)) == 3 and sizes(flat)[::2] == (batch, last))
    return [queries, keys, mask, bias]
