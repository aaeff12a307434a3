"""Writes running results along an axis as a `Scan`, where ONNX has no op of its own."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

from mhc_export.onnx.builder import Builder
from mhc_export.translator.operators.recording import record

op: Any = opset18
aten = torch.ops.aten


def _running(step: Callable[..., ir.Value], first: float, x: Any, dim: int, dtype: int = -1) -> Any:
    kind = x.dtype if dtype == -1 else ir.DataType(dtype)
    rank, x = len(x.shape), op.Cast(x, to=kind)
    if not rank:
        return x
    axis, b = dim % rank, Builder("running")
    state, item = (ir.val(f"running_{name}", kind) for name in ("state", "item"))
    results = [result := step(b, state, item), b.Identity(result)]
    for value in results:
        value.dtype = kind
    body = ir.Graph([state, item], results, nodes=b.nodes, name="running")
    others = op.Concat(op.Shape(x, end=axis), op.Shape(x, start=axis + 1), axis=0)
    start = op.Expand(op.Constant(value=ir.tensor(first, dtype=kind)), others)
    order = [axis, *range(axis), *range(axis + 1, rank)]
    inputs = [start, op.Transpose(x, perm=order)]
    _, steps = record(ir.node("Scan", inputs, {"body": body, "num_scan_inputs": 1}, num_outputs=2))
    return op.Transpose(steps, perm=[order.index(place) for place in range(rank)])


def _log_of_sum(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Return log(eˣ + eʸ). onnxscript subtracts one maximum for all, and loses small terms."""
    gap = b.Where(b.Equal(x, y), b.CastLike(b.Constant(value_int=0), x), b.Abs(b.Sub(x, y)))
    return b.Add(b.Max(x, y), b.Softplus(b.Neg(gap)))


def _cumprod(x: Any, dim: int, dtype: int = -1) -> Any:
    counted = dtype == -1 and not x.dtype.is_floating_point()
    return _running(
        lambda b, *pair: b.Mul(*pair), 1, x, dim, ir.DataType.INT64 if counted else dtype
    )


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.logcumsumexp.default: partial(_running, _log_of_sum, -math.inf),
    aten.cumprod.default: _cumprod,
}
