"""A saved program's shape guards, which are Python source, worked out without running them."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_export.checkpoint.allowed import RefusedError
from mhc_export.errors import InputError

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "max": lambda *values: functools.reduce(torch.sym_max, values),
    "min": lambda *values: functools.reduce(torch.sym_min, values),
    "abs": abs,
    "round": round,
    "float": torch.sym_float,
    "torch.sym_float": torch.sym_float,
    "torch.sym_max": torch.sym_max,
    "torch.sym_min": torch.sym_min,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
}
_MAX_EXPONENT = 8


def replay(guards: Sequence[str], arguments: dict[str, Any]) -> None:
    """Add `guards` to the shape environment of the fake tensors in `arguments`."""
    for guard in guards:
        try:
            holds = _value(ast.parse(guard, mode="eval").body, arguments)
        except (SyntaxError, ValueError, LookupError, TypeError) as error:
            raise RefusedError(f"the guard {guard[:100]!r}") from error
        if not holds:  # deciding this is what records the guard
            raise InputError(f"breaks its own guard {guard[:100]!r}. Export it again.")


def _value(node: ast.expr, arguments: dict[str, Any]) -> Any:
    def value(child: ast.expr) -> Any:
        return _value(child, arguments)

    def number(child: ast.expr) -> Any:
        result = value(child)
        if not isinstance(result, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            raise TypeError(type(result))
        return result

    match node:
        case ast.Constant(value=constant):
            return constant
        case ast.Name(id="L"):
            return arguments
        case ast.Subscript(value=container, slice=key):
            return value(container)[value(key)]
        case ast.Attribute(value=container, attr=field):
            return value(container)[field]  # named tuples and dataclasses were read as dicts
        case ast.Call(func=ast.Attribute(value=tensor, attr="size"), args=[]):
            return Tensor.size(value(tensor))
        case ast.Call(func=function, args=operands, keywords=[]):
            return _FUNCTIONS[ast.unparse(function)](*map(number, operands))
        case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=int(power))):
            if power <= _MAX_EXPONENT and "**" not in ast.unparse(left):
                return number(left) ** power
        case ast.BinOp(left=a, op=op, right=b) | ast.Compare(left=a, ops=[op], comparators=[b]):
            return _OPERATORS[type(op)](number(a), number(b))
        case ast.UnaryOp(op=op, operand=operand):
            return _OPERATORS[type(op)](number(operand))
        case ast.BoolOp(op=op, values=operands):
            return functools.reduce(_OPERATORS[type(op)], map(number, operands))
    raise ValueError(ast.dump(node))
