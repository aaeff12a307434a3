"""Writes Python's arithmetic on sizes in ONNX.

onnxscript rounds `//` towards zero and holds Python's floats in fp32, so that `-(-n // 4)` and
`int(n * 0.29)` come out differently. Here integers are int64 and floats are fp64.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

from mhc_export.torch_internals.symbolic import is_never_negative

op: Any = opset18

_INT, _DOUBLE = ir.DataType.INT64, ir.DataType.DOUBLE
_UNROUNDED = "mhc_export.unrounded"


def floor_divide(a: Any, b: Any) -> Any:
    """Return `a // b` for integer tensors of one type. `Div` alone rounds towards zero."""
    return op.Div(op.Sub(a, op.Mod(a, b)), b)


def _is_real(number: Any) -> bool:
    if isinstance(number, ir.Value):
        return bool(number.dtype and number.dtype.is_floating_point())
    return isinstance(number, float)


def _as(dtype: ir.DataType, number: Any) -> Any:
    if not isinstance(number, ir.Value):
        return op.Constant(value=ir.tensor(number, dtype=dtype))
    number = number.meta.get(_UNROUNDED, number)
    return number if number.dtype is dtype else op.Cast(number, to=dtype)


def _float(exact: Any) -> Any:
    """Round to fp32, as the translator expects of a float, and keep the fp64 value for `_as`."""
    rounded = op.Cast(exact, to=ir.DataType.FLOAT)
    rounded.meta[_UNROUNDED] = exact
    return rounded


def _arithmetic(on_integers: Any, on_reals: Any) -> Callable[..., Any]:
    """Make a translation that uses `on_reals` for floats, or always if `on_integers` is None."""

    def translation(*numbers: Any) -> Any:
        if on_integers is None or any(map(_is_real, numbers)):
            return _float(on_reals(*(_as(_DOUBLE, number) for number in numbers)))
        return on_integers(*(_as(_INT, number) for number in numbers))

    return translation


def _comparison(compare: Any) -> Callable[..., Any]:
    def translation(a: Any, b: Any) -> Any:
        dtype = _DOUBLE if _is_real(a) or _is_real(b) else _INT
        return compare(_as(dtype, a), _as(dtype, b))

    return translation


def _rounding(to_whole: Any) -> Callable[..., Any]:
    def translation(number: Any, digits: int | None = None) -> Any:
        if digits is not None:
            raise NotImplementedError("rounding to a number of digits")
        return op.Cast(to_whole(_as(_DOUBLE, number)) if _is_real(number) else number, to=_INT)

    return translation


def _bitwise(on_booleans: Any, on_integers: Any) -> Callable[..., Any]:
    def translation(*numbers: Any) -> Any:
        boolean = ir.DataType.BOOL
        if all(isinstance(n, bool) or getattr(n, "dtype", None) is boolean for n in numbers):
            return on_booleans(*(_as(boolean, number) for number in numbers))
        return on_integers(*(_as(_INT, number) for number in numbers))

    return translation


def _floordiv(a: Any, b: Any) -> Any:
    """Write `a // b`, as a single `Div` if neither size can be negative."""

    def natural(number: Any) -> bool:
        if not isinstance(number, ir.Value):
            return number >= 0
        source: Any = (producer := number.producer()) and producer.meta.get("node")
        return bool(source) and is_never_negative(source.meta["val"])

    return _arithmetic(op.Div if natural(a) and natural(b) else floor_divide, None)(a, b)


def _real_remainder(a: Any, b: Any) -> Any:
    rest = op.Mod(a, b, fmod=1)
    return op.Where(op.Less(op.Mul(rest, b), _as(_DOUBLE, 0)), op.Add(rest, b), rest)


def _power_of_two(exponent: Any) -> Any:
    return op.Pow(_as(_INT, 2), exponent)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    operator.add: _arithmetic(op.Add, op.Add),
    operator.sub: _arithmetic(op.Sub, op.Sub),
    operator.mul: _arithmetic(op.Mul, op.Mul),
    operator.truediv: _arithmetic(None, op.Div),
    operator.floordiv: _floordiv,
    operator.mod: _arithmetic(op.Mod, _real_remainder),
    operator.pow: _arithmetic(op.Pow, op.Pow),
    operator.neg: _arithmetic(op.Neg, op.Neg),
    operator.pos: _arithmetic(op.Identity, op.Identity),
    operator.abs: _arithmetic(op.Abs, op.Abs),
    operator.lshift: _arithmetic(lambda a, b: op.Mul(a, _power_of_two(b)), None),
    operator.rshift: _arithmetic(lambda a, b: floor_divide(a, _power_of_two(b)), None),
    operator.and_: _bitwise(op.And, op.BitwiseAnd),
    operator.or_: _bitwise(op.Or, op.BitwiseOr),
    operator.xor: _bitwise(op.Xor, op.BitwiseXor),
    operator.eq: _comparison(op.Equal),
    operator.ne: _comparison(lambda a, b: op.Not(op.Equal(a, b))),
    operator.lt: _comparison(op.Less),
    operator.le: _comparison(op.LessOrEqual),
    operator.gt: _comparison(op.Greater),
    operator.ge: _comparison(op.GreaterOrEqual),
    math.floor: _rounding(op.Floor),
    math.ceil: _rounding(op.Ceil),
    math.trunc: _rounding(op.Identity),
    round: _rounding(op.Round),
    torch.sym_int: _rounding(op.Identity),
    torch.sym_float: _arithmetic(None, op.Identity),
    torch.sym_sqrt: _arithmetic(None, op.Sqrt),  # type: ignore[attr-defined]
    torch.sym_max: _arithmetic(op.Max, op.Max),
    torch.sym_min: _arithmetic(op.Min, op.Min),
}
