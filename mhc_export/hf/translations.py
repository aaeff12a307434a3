"""The `torch.ops.mhc_hf` ops as standard ONNX. No shape in them depends on a tensor's values."""

# mypy: ignore-errors
# onnxscript compiles these functions from their source, and reads annotations as ONNX types.

from typing import TypeVar, Union

from onnxscript import BFLOAT16, DOUBLE, FLOAT, FLOAT16, INT64, graph, script
from onnxscript import opset18 as op

from mhc_export.hf import experts, linear_attention, shape_check
from mhc_export.torch_internals.dispatch import overload_of

Real = TypeVar("Real", bound=Union[BFLOAT16, FLOAT16, FLOAT, DOUBLE])  # noqa: UP007


@script()
def expert_linear(rows: Real, weight: Real, chosen: INT64, transpose: int) -> Real:
    """Rows are sorted into equal blocks of one expert each, and multiplied block by block.

    With P rows and E experts a block holds ceil(P / E) rows, so there are under 2P rows in all,
    and at most min(P, 2E) blocks. One expert's weights are gathered at a time.
    """
    first, second = op.Constant(value_ints=[0]), op.Constant(value_ints=[1])
    count = op.Gather(op.Shape(rows), 0)
    choices = op.Gather(op.Shape(weight), 0)
    size = (count + choices - 1) / choices
    blocks = (count + choices * (size - 1)) / size

    column = op.Unsqueeze(chosen, second)
    hits = op.Cast(op.Equal(column, op.Range(0, choices, 1)), to=INT64.dtype)
    rank = op.Squeeze(op.GatherElements(op.CumSum(hits, 0, exclusive=1), column, axis=1), second)
    needed = (op.ReduceSum(hits, first, keepdims=0) + size - 1) / size
    slot = op.Gather(op.CumSum(needed, 0, exclusive=1), chosen) * size + rank

    # Empty slots repeat row 0. A block's first slot is empty only if all of the block is.
    empty = op.Expand(first, op.Unsqueeze(blocks * size, first))
    source = op.Reshape(
        op.ScatterElements(empty, slot, op.Range(0, count, 1)),
        op.Concat(op.Unsqueeze(blocks, first), op.Unsqueeze(size, first), axis=0),
    )
    owners = op.Gather(chosen, op.Gather(source, 0, axis=1))

    @graph()
    def multiply(unused, block, owner):
        return op.Neg(unused), op.Gemm(block, op.Gather(weight, owner), transB=transpose)

    # TensorRT's parser fails on a Scan that has no state.
    state = op.Constant(value_floats=[0.0])
    _, products = op.Scan(state, op.Gather(rows, source), owners, body=multiply, num_scan_inputs=2)
    return op.Gather(op.Flatten(products, axis=2), slot)


@script()
def delta_rule(
    first: FLOAT, query: FLOAT, key: FLOAT, value: FLOAT, decay: FLOAT, beta: FLOAT
) -> tuple[FLOAT, FLOAT]:
    """A Scan over tokens that carries the state."""

    @graph()
    def token(state, q, k, v, d, b):
        decayed = state * op.Transpose(d, perm=[0, 1, 3, 2])
        change = (v - op.MatMul(k, decayed)) * b
        updated = decayed + op.Transpose(k, perm=[0, 1, 3, 2]) * change
        return updated, op.MatMul(q, updated)

    final, outputs = op.Scan(first, query, key, value, decay, beta, body=token, num_scan_inputs=5)
    return final, outputs


def exact_shape(tensor, shape):
    """A Reshape fails in every runtime if the sizes disagree."""
    return op.Reshape(tensor, shape, allowzero=1)


TRANSLATIONS = {
    overload_of(experts.expert_linear): expert_linear,
    overload_of(linear_attention.delta_rule): delta_rule,
    overload_of(shape_check.exact_shape): exact_shape,
}
