"""Makes maxima, minima and sorts treat NaN as PyTorch does.

In PyTorch a NaN wins every maximum and minimum, and sorts above all numbers. ONNX leaves that
open, and runtimes mostly pass over it. The argument `stock` is onnxscript's translation.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from onnxscript import opset18
from torch.fx import Graph, Node

op: Any = opset18
aten = torch.ops.aten

_SOFTMAXES = (aten.softmax.int, aten._softmax.default)


def spare_softmax_shifts(graph: Graph) -> None:
    """Mark each maximum in `softmax(x - max(x))`, so that it gets no test for NaN.

    The softmax spreads a NaN over its row anyway.
    """
    for node in graph.nodes:
        if node.target in (aten.amax.default, aten.max.dim) and _only_shifts(node):
            node.kwargs = {**node.kwargs, "spread_later": True}


def _only_shifts(node: Node) -> bool:
    """Tell whether the maximum `node` is only subtracted from its input, before a softmax."""
    if len(node.args) != 3 or node.args[2] is not True:
        return False
    x, dim, _ = node.args
    parts = [part for part in node.users if part.target is operator.getitem and part.users]
    if any(part.args[1] for part in parts):  # the indices are used
        return False
    return all(
        shift.target is aten.sub.Tensor
        and shift.args == (x, peak)
        and all(u.target in _SOFTMAXES and dim in (u.args[1], [u.args[1]]) for u in shift.users)
        for peak in (parts if node.target is aten.max.dim else [node])
        for shift in peak.users
    )


def _constant(value: float, x: Any) -> Any:
    return op.Constant(value=ir.tensor(value, dtype=x.dtype))


def _like(x: Any, value: Any) -> Any:
    """Give `value` the type and the shape of `x`, which onnxscript's translations read."""
    value.dtype, value.shape = x.dtype, x.shape
    return value


def _marks(x: Any) -> Any:
    """Return 1 for each NaN, and 0 for each number."""
    return _like(x, op.Cast(op.IsNaN(x), to=x.dtype))


def _axes(x: Any, dim: Any) -> Any:
    axes = [dim] if isinstance(dim, int) else list(dim or ())
    return op.Constant(value_ints=axes) if axes and len(x.shape) else None


def _holds_nan(x: Any, dim: Any, keepdim: bool) -> Any:
    """Find where `x` has a NaN along `dim`, from a sum of magnitudes, which is the quickest."""
    return op.IsNaN(op.ReduceSum(op.Abs(_widened(x)), _axes(x, dim), keepdims=int(keepdim)))


def _widened(x: Any) -> Any:
    """Cast bf16, for which ONNX has few ops, to fp32. That changes no comparison."""
    if x.dtype is not ir.DataType.BFLOAT16:
        return x
    wide = op.Cast(x, to=ir.DataType.FLOAT)
    wide.dtype, wide.shape = ir.DataType.FLOAT, x.shape
    return wide


def _with_nan(values: Any, where: Any, x: Any) -> Any:
    """Put NaN into `values`, which were chosen from `x`, and give them the type of `x`."""
    if x.dtype is not ir.DataType.BFLOAT16:
        return op.Where(where, _constant(math.nan, x), values)
    wide = op.Cast(values, to=ir.DataType.FLOAT)
    return op.Cast(op.Where(where, op.Constant(value_float=math.nan), wide), to=x.dtype)


def _of_floats(mend: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper that uses `mend` only where a NaN could be lost."""

    def either(stock: Any, x: Any, *args: Any, spread_later: bool = False, **kwargs: Any) -> Any:
        if spread_later or not x.dtype.is_floating_point():
            return stock(x, *args, **kwargs)
        return mend(stock, x, *args, **kwargs)

    return either


def _extreme(
    name: str, x: Any, dim: Any = None, keepdim: bool = False, spread_later: bool = False
) -> Any:
    """Write amax or amin. onnxscript's translations fail if no axes are given."""
    result = getattr(op, name)(x, _axes(x, dim), keepdims=int(keepdim))
    if spread_later or not x.dtype.is_floating_point():
        return result
    return _with_nan(result, _holds_nan(x, dim, keepdim), x)


def _of_all(stock: Any, x: Any) -> Any:
    """Write the maximum or minimum of a whole tensor."""
    return _with_nan(stock(x), _holds_nan(x, None, False), x)


def _place(stock: Any, x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    """Write argmax or argmin, which give the place of the first NaN if there is one."""
    first = stock(_winning(stock, x), dim, keepdim)
    return op.Where(_holds_nan(x, dim, keepdim), first, stock(x, dim, keepdim))


def _winning(stock: Any, x: Any) -> Any:
    """Return a tensor whose extremes, as `stock` seeks them, are where `x` holds NaN."""
    marks = _marks(_widened(x))
    return _like(marks, op.Neg(marks)) if "min" in stock.name else marks


def _value_and_place(stock: Any, x: Any, dim: int, keepdim: bool = False) -> Any:
    found, (value, place) = _holds_nan(x, dim, keepdim), stock(x, dim, keepdim)
    _, first = stock(_winning(stock, x), dim, keepdim)
    return _with_nan(value, found, x), op.Where(found, first, place)


def _pool(stock: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    result, marked = stock(x, *args, **kwargs), stock(_marks(x), *args, **kwargs)
    indexed = isinstance(result, tuple | list)
    found = op.Greater(marked[0] if indexed else marked, _constant(0, x))
    values = _with_nan(result[0] if indexed else result, found, x)
    return (values, op.Where(found, marked[1], result[1])) if indexed else values


def _keys(x: Any) -> Any:
    """Return what to sort by: infinity for NaN, and the largest finite number for infinity."""
    x = _widened(x)
    capped = op.Min(x, _constant(torch.finfo(to_torch_dtype(x.dtype)).max, x))
    return _like(x, op.Where(op.IsNaN(x), _constant(math.inf, x), capped))


def _sort(stock: Any, x: Any, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
    if not len(x.shape):
        return stock(x, dim, *args, **kwargs)
    _, order = stock(_keys(x), dim, *args, **kwargs)
    return op.GatherElements(x, order, axis=dim), order


def _topk(stock: Any, x: Any, k: Any, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
    def top(keys: Any, axis: int) -> Any:
        return stock(keys, k, axis, *args, **kwargs)

    return _sort(top, x, dim)


def _scatter(
    stock: Any, x: Any, dim: int, index: Any, source: Any, reduce: str, **options: Any
) -> Any:
    result = stock(x, dim, index, source, reduce, **options)
    if reduce not in ("amax", "amin"):
        return result
    marked = stock(_marks(x), dim, index, _marks(source), "amax", **options)
    return _with_nan(result, op.Greater(marked, _constant(0, x)), x)


def _sign(stock: Any, x: Any) -> Any:
    """Write sign. PyTorch gives 0 for a NaN, where ONNX keeps it."""
    return op.Where(op.IsNaN(x), _constant(0, x), stock(x))


_POOLS = [f"max_pool{rank}d{form}" for rank in (1, 2, 3) for form in ("", "_with_indices")]

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.amax.default: partial(_extreme, "ReduceMax"),
    aten.amin.default: partial(_extreme, "ReduceMin"),
}
WRAPPERS: dict[Any, Callable[..., Any]] = {
    target: _of_floats(mend)  # type: ignore[arg-type]
    for mend, targets in {
        _of_all: (aten.max.default, aten.min.default),
        _place: (aten.argmax.default, aten.argmin.default),
        _value_and_place: (aten.max.dim, aten.min.dim),
        _pool: [getattr(aten, name).default for name in _POOLS],
        _sort: (aten.sort.default,),
        _topk: (aten.topk.default,),
        _scatter: (aten.scatter_reduce.two,),
        _sign: (aten.sign.default,),
    }.items()
    for target in targets
}
