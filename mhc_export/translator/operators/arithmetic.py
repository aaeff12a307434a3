"""Mends the translations of elementwise operators and reductions."""

import math
import string
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mhc_export.translator.operators.sizes import floor_divide

aten = torch.ops.aten

_EXPONENT_BITS = 6  # any higher power of an integer but 0, 1 and -1 overflows


def _promoted(a: Any, b: Any) -> list[Tensor]:
    dtype = torch.result_type(a, b)
    return [
        x.to(dtype) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype) for x in (a, b)
    ]


def _divide(a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    """Divide with rounding. onnxscript does it in fp32, and makes 1 // 0.1 be 10, not 9."""
    if rounding_mode is None:
        return a / b
    a, b = _promoted(a, b)
    if not a.is_floating_point():
        return aten.floor_divide(a if rounding_mode == "floor" else a - torch.fmod(a, b), b)
    if rounding_mode == "trunc":
        return (a / b).trunc()
    wide = torch.promote_types(a.dtype, torch.float32)
    x, y = a.to(wide), b.to(wide)
    return torch.where(y == 0, x / y, ((x - x % y) / y).round()).to(a.dtype)


def _floor_divide(a: Any, b: Any) -> Any:
    real = torch.result_type(a, b).is_floating_point
    return _divide(a, b, rounding_mode="floor") if real else NotImplemented


def _remainder(a: Any, b: Any) -> Any:
    """Take the remainder from fmod, since a - floor(a / b) · b is off where a / b rounds up."""
    if not torch.result_type(a, b).is_floating_point:
        tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
        return NotImplemented if tensors else torch.remainder(*_promoted(a, b))
    a, b = _promoted(a, b)
    rest = torch.fmod(a, b)
    return torch.where(rest.sign() * b < 0, rest + b, rest)


def _power(base: Any, exponent: Any) -> Any:
    """Raise integers to a power by squaring. Runtimes use floats, and lose the last digits."""
    if torch.result_type(base, exponent) not in (torch.int32, torch.int64):
        return NotImplemented
    if isinstance(exponent, int):
        root = _power(base, exponent // 2) if exponent > 1 else torch.ones_like(base)
        return root * root * base if exponent % 2 else root * root
    base, exponent = _promoted(base, exponent)
    result, square = torch.ones_like(base), base
    for bit in range(_EXPONENT_BITS):
        result = torch.where(exponent // 2**bit % 2 > 0, result * square, result)
        square = square * square
    return result * ((base.abs() == 1) | (exponent // 2**_EXPONENT_BITS == 0))


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """Compute atan2 from atan, since onnxscript gives -π on the negative axis."""
    y, x = (value * 1.0 for value in _promoted(y, x))
    y_sign, x_sign = (torch.where(value + 1 / value < 0, -1, 1) for value in (y, x))
    ratio = torch.where(x.abs() == y.abs(), x.sign() * y.sign(), y / x)
    return ratio.atan() + ((x_sign < 0) * y_sign).to(x.dtype) * math.pi


def _on_integers(result: Callable[[Tensor], Tensor], x: Tensor) -> Any:
    """Give integers the `result` of an operator that ONNX defines on floats alone."""
    return NotImplemented if x.is_floating_point() or x.is_complex() else result(x)


def _softmax(target: Any, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """Cast to `dtype` before the softmax. onnxscript casts afterwards, and so rounds first."""
    return NotImplemented if dtype in (None, x.dtype) else target(x.to(dtype), dim)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Any:
    """Normalise a vector element by element. torch's own rule would sum over all of it."""
    return v * (g / v.abs()) if v.ndim == 1 and dim == 0 else NotImplemented


def _vector_norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, **rest: Any
) -> Any:
    """Mend the norm of a scalar, the infinite orders, and `keepdim` with no axes."""
    if not x.ndim:
        return aten.linalg_vector_norm(x[None], ord, **rest)
    if abs(ord) == math.inf:  # as amax and amin, which keep a NaN
        sizes = x.to(rest.get("dtype") or x.dtype).abs()
        return (sizes.amax if ord > 0 else sizes.amin)(dim or list(range(x.ndim)), keepdim)
    if dim or not keepdim:
        return NotImplemented
    return aten.linalg_vector_norm(x, ord, list(range(x.ndim)), keepdim, **rest)


def _linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, **_: Any) -> Any:
    """Space integers as PyTorch does: truncate both ends, and count from the nearer in fp64."""
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return NotImplemented
    first, last = (
        (x if isinstance(x, Tensor) else torch.full((), x, dtype=torch.float64)).long().double()
        for x in (start, end)
    )
    index, step = torch.arange(steps), (last - first) / torch.sym_max(steps - 1, 1)
    from_first = index < torch.sym_max(steps // 2, 1)
    return torch.where(from_first, first + step * index, last - step * (steps - 1 - index)).to(
        dtype
    )


def _einsum(stock: Any, equation: str, tensors: Any, path: Any = None) -> Any:
    """Spell an ellipsis in letters where ONNX cannot take it.

    In ONNX an ellipsis has one length in all operands, and is never summed.
    """
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spans = [len(x.shape) - len(term) + 3 for term, x in zip(terms, tensors, strict=True)]
    lengths = {span for term, span in zip(terms, spans, strict=True) if "..." in term}
    if not lengths or (len(lengths) == 1 and ("..." in result or not arrow)):
        return stock(equation, tensors)
    spare = "".join(c for c in string.ascii_letters if c not in equation)[: max(lengths)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, spans, strict=True)]
    return stock(f"{','.join(terms)}->{result.replace('...', spare)}", tensors)


def _imprecise(*_: Any) -> Any:
    raise NotImplementedError("ONNX has only Erf, which loses the tail of the distribution")


TRANSLATIONS: dict[Any, Callable[..., Any]] = {aten.floor_divide.default: floor_divide}
WRAPPERS: dict[Any, Callable[..., Any]] = {aten.einsum.default: _einsum}

REWRITES: dict[Any, Callable[..., Any]] = {
    aten.div.Tensor_mode: _divide,
    aten.div.Scalar_mode: _divide,
    aten.divide.Tensor: torch.div,
    aten.subtract.Tensor: torch.sub,
    aten.multiply.Tensor: torch.mul,
    aten.floor_divide.default: _floor_divide,
    aten.remainder.Tensor: _remainder,
    aten.remainder.Scalar: _remainder,
    aten.remainder.Scalar_Tensor: _remainder,
    aten.pow.Tensor_Tensor: _power,
    aten.pow.Tensor_Scalar: _power,
    aten.pow.Scalar: _power,
    aten.atan2.default: _atan2,
    aten.angle.default: partial(_on_integers, lambda x: (x < 0) * math.pi),
    aten.isfinite.default: partial(_on_integers, lambda x: x == x),
    aten.isinf.default: partial(_on_integers, lambda x: x != x),
    aten.isnan.default: partial(_on_integers, lambda x: x != x),
    **{
        rounding.default: partial(_on_integers, torch.clone)
        for rounding in (aten.ceil, aten.floor, aten.round, aten.trunc)
    },
    aten.softmax.int: partial(_softmax, torch.softmax),
    aten.log_softmax.int: partial(_softmax, torch.log_softmax),
    aten._weight_norm.default: _weight_norm,
    aten.linalg_vector_norm.default: _vector_norm,
    **{
        getattr(aten.linspace, form): _linspace
        for form in ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
    },
    aten.special_erfcx.default: _imprecise,
    aten.special_log_ndtr.default: _imprecise,
}
