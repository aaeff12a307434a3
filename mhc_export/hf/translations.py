"""Translates the ops of `torch.ops.mhc_hf` to ONNX."""

# mypy: ignore-errors
# onnxscript compiles these functions from their source, and reads annotations as ONNX types.

import onnx_ir as ir
from onnxscript import FLOAT, evaluator, graph, script
from onnxscript import opset18 as op

from mhc_export.hf import experts, linear_attention, shape_check
from mhc_export.torch_internals.dispatch import overload_of


def expert_linear(rows, weight, counts, owners, transpose):
    """Write a placeholder, which experts/expert_nodes.py writes out once the weights are known."""
    inputs, attributes = [rows, weight, counts, owners], {"transpose": transpose}
    node = ir.node("ExpertLinear", inputs, attributes, domain="mhc_hf", version=1)
    evaluator.default().nodes.append(node)
    return node.outputs[0]


@script()
def delta_rule(
    first: FLOAT, query: FLOAT, key: FLOAT, value: FLOAT, decay: FLOAT, beta: FLOAT
) -> tuple[FLOAT, FLOAT]:
    """Scan over the tokens, carrying the state."""

    @graph()
    def token(state, q, k, v, d, b):
        decayed = state * op.Transpose(d, perm=[0, 1, 3, 2])
        change = (v - op.MatMul(k, decayed)) * b
        updated = decayed + op.Transpose(k, perm=[0, 1, 3, 2]) * change
        return updated, op.MatMul(q, updated)

    final, outputs = op.Scan(first, query, key, value, decay, beta, body=token, num_scan_inputs=5)
    return final, outputs


TRANSLATIONS = {
    overload_of(experts.expert_linear): expert_linear,
    overload_of(linear_attention.delta_rule): delta_rule,
    **shape_check.TRANSLATIONS,
}
