"""Mends the translations of operators that only move elements."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.core import aten_index
from torch import Tensor
from torch.nn import functional

from mhc_export.torch_internals.symbolic import is_never_negative, statically_known_true
from mhc_export.translator.operators.recording import record

op: Any = opset18
aten = torch.ops.aten


def _squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Any:
    """Squeeze the axes that have size 1. Asking for each size records a guard on it."""
    if not x.ndim:
        return aten.alias(x)
    asked = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    gone = [axis for axis in asked if x.shape[axis] == 1]
    if isinstance(dim, int) and gone:
        return NotImplemented
    for axis in sorted((axis % x.ndim for axis in gone), reverse=True):
        x = x.squeeze(axis)
    return aten.alias(x)


def _split_evenly(x: Tensor, size: int, dim: int = 0) -> Any:
    """Split into the number of parts that the trace saw, so that no ONNX sequence is needed."""
    length = x.shape[dim]
    before = max(int((length + size - 1) // size) - 1, 0)
    return x.split_with_sizes([*[size] * before, length - before * size], dim)


def _split(x: Any, sizes: Sequence[Any], dim: int = 0) -> Any:
    inputs = [x, _vector(sizes)]
    return list(record(ir.node("Split", inputs, {"axis": dim}, num_outputs=len(sizes))))


def _vector(sizes: Sequence[Any]) -> Any:
    """Join fixed and dynamic sizes into one tensor."""
    if all(isinstance(size, int) for size in sizes):
        return op.Constant(value=ir.tensor(sizes, dtype=ir.DataType.INT64))
    parts = (_vector([n]) if isinstance(n, int) else op.Unsqueeze(n, [0]) for n in sizes)
    return op.Concat(*parts, axis=0)


def _reshape(x: Any, shape: Sequence[Any]) -> Any:
    """Reshape with `allowzero`, without which an empty axis would take the input's size."""
    return op.Reshape(x, _vector(shape), allowzero=1)


def _index(x: Any, indices: Sequence[Any]) -> Any:
    """Write a single index as a `Gather`. onnxscript would transpose twice."""
    (axis, index), *others = ((i, index) for i, index in enumerate(indices) if index is not None)
    if others or index.dtype not in (ir.DataType.INT64, ir.DataType.INT32):
        return aten_index(x, indices)
    return op.Gather(x, index, axis=axis)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Leave out tensors of shape [0], which PyTorch accepts beside others of any rank."""
    rank = max(tensor.ndim for tensor in tensors)
    kept = [tensor for tensor in tensors if tensor.ndim == rank]
    if len(kept) == len(tensors):
        return NotImplemented
    return torch.cat(kept, dim).to(torch.cat(list(tensors), dim).dtype)


def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Broadcast `source` to the shape of `x`, which onnxscript omits."""
    return source.to(x.dtype).expand(x.shape).clone()


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """Roll by a shift that depends on a size, which onnxscript cannot."""
    if all(isinstance(shift, int) for shift in shifts):
        return NotImplemented
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        x = x.index_select(axis, (torch.arange(x.shape[axis]) - shift) % x.shape[axis])
    return x


def _pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """Pad before cutting where a width is negative, as PyTorch does. ONNX cuts first."""
    if mode == "constant":
        return _pad_integers(x, pad, value or 0)
    if mode == "circular":
        return _pad_around(x, pad)
    if not any(isinstance(width, int) and width < 0 for width in pad):
        return NotImplemented
    grown = functional.pad(x, [torch.sym_max(width, 0) for width in pad], mode)
    return functional.pad(grown, [torch.sym_min(width, 0) for width in pad])


def _pad_around(x: Tensor, pad: Sequence[int]) -> Tensor:
    """Pad circularly by indexing, as `Pad` cannot wrap at our opset. Negative widths cut first."""
    x = functional.pad(x, [torch.sym_min(width, 0) for width in pad])
    for place in range(len(pad) // 2):
        before, after = (torch.sym_max(width, 0) for width in pad[2 * place : 2 * place + 2])
        length = x.shape[-1 - place]
        x = x.index_select(-1 - place, torch.arange(-before, length + after) % length)
    return x


def _pad_integers(x: Tensor, pad: Sequence[int], value: Any = 0) -> Any:
    """Pad integers with `Concat`, since the CUDA provider's `Pad` takes none."""
    if x.dtype not in (torch.int32, torch.int64) or not all(map(is_never_negative, pad)):
        return NotImplemented
    for place, width in enumerate(pad):
        if not isinstance(width, int) or width:
            axis = x.ndim - 1 - place // 2
            border = x.new_full((*x.shape[:axis], width, *x.shape[axis + 1 :]), value)
            x = torch.cat((x, border) if place % 2 else (border, x), axis)
    return x.clone()


def _scatter(
    target: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, *rest: Any, **options: Any
) -> Any:
    """Fit a scatter to ONNX, which needs an axis and one value for each index, and has no mean."""
    if not x.ndim:
        flat = (x.view(1), 0, index.view(-1), source.view(-1))
        return target(*flat, *rest, **options).view(())
    if not all(map(statically_known_true, map(operator.eq, index.shape, source.shape))):
        for axis, size in enumerate(index.shape):
            source = source.index_select(axis, torch.arange(size))
        return target(x, dim, index, source, *rest, **options)
    if rest != ("mean",):
        return NotImplemented
    total, count = (
        target(own, dim, index, given, "sum", **options)
        for own, given in ((x, source), (torch.ones_like(x), torch.ones_like(source)))
    )
    return total / count if x.is_floating_point() else total // count


def _nonzero(x: Tensor) -> Any:
    if not x.ndim:
        raise NotImplementedError("its input has no axes")
    return NotImplemented


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.split_with_sizes.default: _split,
    aten.index.Tensor: _index,
    aten.reshape.default: _reshape,
    aten.sym_numel.default: lambda x: op.Size(x),
}

REWRITES: dict[Any, Callable[..., Any]] = {
    aten.squeeze.default: _squeeze,
    aten.squeeze.dim: _squeeze,
    aten.squeeze.dims: _squeeze,
    aten.split.Tensor: _split_evenly,
    aten.unsafe_split.Tensor: _split_evenly,
    aten.cat.default: _cat,
    aten.copy.default: _copy,
    aten.roll.default: _roll,
    aten.pad.default: _pad,
    aten.constant_pad_nd.default: _pad_integers,
    aten.nonzero.default: _nonzero,
    # ONNX's TopK puts the first of equal elements first.
    aten.sort.stable: lambda x, *, stable, dim=-1, descending=False: x.sort(dim, descending),
    **{
        target: partial(_scatter, target)
        for target in (aten.scatter.src, aten.scatter_add.default, aten.scatter_reduce.two)
    },
}
