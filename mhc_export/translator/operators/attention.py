"""Writes `scaled_dot_product_attention` in ONNX, at any rank.

onnxscript's translation takes only four axes, and where a mask hides a whole row, as left padding
does, it gives the mean of the values or NaN. PyTorch gives zeros.
"""

import math
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

op: Any = opset18


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    def constant(number: float) -> Any:
        return op.Constant(value=ir.tensor(number, dtype=query.dtype))

    if dropout_p:
        raise NotImplementedError("attention with dropout in eval mode is random")
    order = list(range(len(key.shape)))
    if enable_gqa:
        key, value = (_with_heads(tensor, query.shape[-3]) for tensor in (key, value))
    if scale is None:
        width = op.Cast(op.Shape(query, start=-1), to=ir.DataType.FLOAT)
        scale = op.Reciprocal(op.Sqrt(width))
    scores = op.MatMul(
        op.Mul(query, op.Cast(scale, to=query.dtype)),
        op.Transpose(key, perm=[*order[:-2], order[-1], order[-2]]),
    )
    if is_causal:
        everything = op.Expand(constant(-math.inf), op.Shape(scores, start=-2))
        scores = op.Add(scores, op.Trilu(everything, op.Constant(value_int=1), upper=1))
    if attn_mask is None:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    if attn_mask.dtype is ir.DataType.BOOL:
        bias = op.Where(attn_mask, constant(0), constant(-math.inf))
    else:
        bias = op.Cast(attn_mask, to=query.dtype)
    hidden = op.Equal(op.ReduceMax(bias, [-1]), constant(-math.inf))
    result = op.MatMul(op.Softmax(op.Add(scores, bias), axis=-1), value)
    return op.Where(hidden, constant(0), result)


def _with_heads(tensor: Any, heads: int) -> Any:
    """Repeat each head of `tensor` for the query heads that share it."""
    sharing = heads // tensor.shape[-3]
    if sharing == 1:
        return tensor
    return op.Gather(tensor, [head // sharing for head in range(heads)], axis=-3)


TRANSLATIONS: dict[Any, Any] = {torch.ops.aten.scaled_dot_product_attention.default: _attention}
