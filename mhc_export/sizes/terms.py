"""Arithmetic on the sizes of axes, as plain data that a file can store.

A term is a number, the name of an axis, or a tuple of an operation and its operands. So
`("eq", ("mod", "seq", 3), 0)` says that 3 divides `seq`.
"""

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Term = int | float | str | tuple[Any, ...]

_LONGEST_TEXT = 200  # characters; it comes from a file, which is not trusted
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda *values: sum(values),
    "mul": lambda *values: math.prod(values),
    "and": lambda *values: all(values),
    "or": lambda *values: any(values),
    "not": operator.not_,
    "max": max,
    "min": min,
    "ceil": math.ceil,
    "floor": math.floor,
    "trunc": math.trunc,
    "round": lambda value: round(value),
    "float": float,
    **{name: getattr(operator, name) for name in ("truediv", "floordiv", "mod")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
# What sympy, torch and Python's parser call the operations, in lower case.
_SYNONYMS = {
    **{"equality": "eq", "unequality": "ne", "lessthan": "le", "strictlessthan": "lt"},
    **{"greaterthan": "ge", "strictgreaterthan": "gt", "mult": "mul", "pythonmod": "mod"},
    **{"div": "truediv", "inttruediv": "truediv", "floattruediv": "truediv"},
    **{"cleandiv": "floordiv", "ceiling": "ceil", "ceiltoint": "ceil", "floortoint": "floor"},
    **{"roundtoint": "round", "trunctoint": "trunc", "tofloat": "float"},
}


def operation(name: str) -> str:
    """Our name for an operation of sympy, torch or Python. Raises ValueError if it has none."""
    ours = _SYNONYMS.get(name.lower(), name.lower())
    if ours not in _OPERATIONS:
        raise ValueError(name)
    return ours


def evaluate(term: Term, sizes: Mapping[str, int]) -> Any:
    """The value of `term`, as Python computes it. Raises KeyError if `sizes` lacks an axis."""
    if isinstance(term, tuple):
        return _OPERATIONS[term[0]](*(evaluate(operand, sizes) for operand in term[1:]))
    return sizes[term] if isinstance(term, str) else term


def parts(term: Term) -> Iterator[Term]:
    """`term` and every term inside it."""
    yield term
    for operand in term[1:] if isinstance(term, tuple) else ():
        yield from parts(operand)


def axes_in(term: Term) -> set[str]:
    """The axes that `term` depends on."""
    return {part for part in parts(term) if isinstance(part, str)}


def mapped(term: Any, axes: Mapping[str, Term]) -> Term:
    """`term`, or its form in JSON, with some of its axes replaced."""
    if isinstance(term, tuple | list):
        return operation(term[0]), *(mapped(operand, axes) for operand in term[1:])
    return axes.get(term, term) if isinstance(term, str) else +term


def parse(text: str) -> Term | None:
    """Read the size that an ONNX shape gives as text, such as `(seq + 3)//4`, and run none of it.

    The result is None if the text is not such arithmetic.
    """
    try:
        return _read(ast.parse(text, mode="eval").body) if len(text) <= _LONGEST_TEXT else None
    except (SyntaxError, ValueError):
        return None


def _read(node: ast.expr) -> Term:
    match node:
        case ast.Constant(value=int(number)) if number < 1 << 63:
            return number
        case ast.Name(id=name):
            return name
        case ast.UnaryOp(op=ast.USub()):
            return "mul", -1, _read(node.operand)
        case ast.BinOp(op=ast.Sub()):
            return "add", _read(node.left), ("mul", -1, _read(node.right))
        case ast.BinOp():
            return operation(type(node.op).__name__), _read(node.left), _read(node.right)
        case ast.Call(func=ast.Name(id=name), args=[_, *_]):
            return operation(name), *map(_read, node.args)
    raise ValueError(ast.dump(node))
