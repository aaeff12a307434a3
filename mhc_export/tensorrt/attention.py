"""Rewrites attention whose heads share one key so that it takes a few queries at a time.

That is DeepSeek V4's, as hf/shared_keys.py writes it. TensorRT does not fuse it, and so plans
memory for every score at once: 4 GB for 8 rows of 1024 tokens. Other attention is left as it is.
"""

from typing import Any

import onnx_ir as ir

from mhc_export.onnx.builder import Builder
from mhc_export.onnx.patterns import length_of, rows_in_steps, source

# The queries in a step. A shorter input, such as one decoded token, takes one step of its size.
_QUERIES = 128
_ON_SCORES = ("Add", "Cast", "Softmax")
_SEQ = 2  # the axis of [batch, heads, seq, width]


def rewrite_attention(model: ir.Model) -> None:
    """Replace each attention with a shared key. The old nodes stay, unused, for a later pass."""
    for index, node in enumerate(list(model.graph)):
        if steps := _steps_on_scores(node.outputs[0]):
            _replace(Builder(f"queries{index}_"), node, steps)


def _steps_on_scores(result: Any) -> list[ir.Node]:
    """Return the nodes between the two products, if `result` ends such an attention.

    Each product has the heads and the queries on one axis, and a Reshape on either side of it. Any
    other graph gives an empty list.
    """
    steps: list[ir.Node] = []
    scores = source(result, ("Reshape", 0), ("MatMul", 0), ("Reshape", 0))
    while scores and (node := scores.producer()) and node.op_type in _ON_SCORES:
        steps.insert(0, node)
        scores = node.inputs[0]
    query = source(scores, ("Reshape", 0), ("MatMul", 0), ("Reshape", 0))
    axes = [node.attributes.get_int("axis", -1) for node in steps if node.op_type == "Softmax"]
    if query is None or axes not in ([-1], [3]) or len(query.shape or ()) != 4:
        return []
    batch, heads, seq, _ = leading = list(query.shape)
    if not isinstance(heads, int) or isinstance(seq, int) or seq.value is None:
        return []
    unfolded = [result, scores, *(node.outputs[0] for node in steps)]
    folded = [source(v, ("Reshape", 0), ("MatMul", i)) for v in (result, scores) for i in (0, 1)]
    addends = [value for node in steps for value in node.inputs[1:]]
    fits = (
        all(list(value.shape or ())[:-1] == leading[:-1] for value in unfolded)
        and all(list(value.shape or ())[:-2] == [batch] for value in folded)
        and all(v and v.shape is not None and _queries_in(v) in (1, seq) for v in addends)
    )
    return steps if fits else []


def _replace(b: Builder, last: Any, steps: list[Any]) -> None:
    """Replace the attention that ends in the node `last` with a Scan over its queries."""
    result, scores = last.outputs[0], steps[0].inputs[0]
    query = source(scores, ("Reshape", 0), ("MatMul", 0), ("Reshape", 0))
    keys, values = (source(value, ("Reshape", 0), ("MatMul", 1)) for value in (scores, result))
    zero, one, most = (b.constant("value_int", n) for n in (0, 1, _QUERIES))
    seq = length_of(b, query, _SEQ)
    size = b.Min(seq, most)
    starts = b.Min(b.Range(zero, seq, most), b.Sub(seq, size))  # the last two steps may overlap
    places = b.Add(b.Unsqueeze(starts, b.ints(1)), b.Range(zero, size, one))

    inner = Builder(f"{result.name}.step")
    own = ir.val(f"{result.name}.queries", ir.DataType.INT64, [None])
    part = inner.Gather(query, own, axis=_SEQ)
    leading = inner.Shape(part, end=3)

    def product(left: ir.Value, right: ir.Value) -> ir.Value:
        folded = inner.Concat(inner.ints(0, -1), inner.Shape(left, start=3), axis=0)
        unfolded = inner.Concat(leading, inner.Shape(right, start=2), axis=0)
        return inner.Reshape(inner.MatMul(inner.Reshape(left, folded), right), unfolded)

    part = product(part, keys)
    for node in steps:
        addends = [
            value if _queries_in(value) == 1 else inner.Gather(value, own, axis=-2)
            for value in node.inputs[1:]
        ]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        (part,) = inner.node(node.op_type, [part, *addends], 1, **attributes)
        part.type = node.outputs[0].type
    part = inner.Transpose(product(part, values), perm=[2, 0, 1, 3])
    part.type = result.type

    sizes = b.Unsqueeze(seq, b.ints(0)), b.Shape(query, end=2), b.Shape(values, start=2)
    joined = rows_in_steps(b, inner, {own: places}, part, b.Concat(*sizes, axis=0))
    joined = b.Transpose(joined, perm=[1, 2, 0, 3])
    b.replace(last, joined)


def _queries_in(addend: Any) -> int | ir.SymbolicDim:
    """Return the size of a mask's or a bias's axis of queries, which is 1 if it broadcasts."""
    return addend.shape[-2] if len(addend.shape) > 1 else 1
