"""Arithmetic on the sizes of axes, as plain data that a file can store.

A term is a number, the name of an axis, or a tuple of an operation and its operands. So
`("eq", ("mod", "seq", 3), 0)` says that 3 divides `seq`.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Term = int | float | str | tuple[Any, ...]
Operations = Mapping[str, Callable[..., Any]]

_LONGEST_SIZE = 200  # characters; it comes from a file, which is not trusted
_HIGHEST_POWER = 8
OPERATIONS: dict[str, Callable[..., Any]] = {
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
    **{"noteq": "ne", "lte": "le", "gte": "ge"},
    **{"div": "truediv", "inttruediv": "truediv", "floattruediv": "truediv"},
    **{"cleandiv": "floordiv", "ceiling": "ceil", "ceiltoint": "ceil", "floortoint": "floor"},
    **{"roundtoint": "round", "trunctoint": "trunc", "tofloat": "float"},
}


def operation(name: str) -> str:
    """Return our name for an operation of sympy, torch or Python, or raise ValueError."""
    ours = _SYNONYMS.get(name.lower(), name.lower())
    if ours not in OPERATIONS:
        raise ValueError(name)
    return ours


def evaluate(term: Term, sizes: Mapping[str, Any], operations: Operations = OPERATIONS) -> Any:
    """Return the value of `term`, as Python computes it. Raises KeyError if an axis has no size."""
    if isinstance(term, tuple):
        return operations[term[0]](*(evaluate(operand, sizes, operations) for operand in term[1:]))
    return sizes[term] if isinstance(term, str) else term


def parts(term: Term) -> Iterator[Term]:
    """Yield `term` and every term inside it."""
    yield term
    for operand in term[1:] if isinstance(term, tuple) else ():
        yield from parts(operand)


def axes_in(term: Term) -> set[str]:
    """Return the axes that `term` depends on."""
    return {part for part in parts(term) if isinstance(part, str)}


def mapped(term: Any, axes: Mapping[str, Term]) -> Term:
    """Return `term` with the given `axes` replaced. As in JSON, lists may stand for tuples."""
    if isinstance(term, tuple | list):
        return operation(term[0]), *(mapped(operand, axes) for operand in term[1:])
    return axes.get(term, term) if isinstance(term, str) else +term


def parse(text: str) -> Term | None:
    """Read the size that an ONNX shape gives as text, such as `(seq + 3)//4`.

    The result is None unless the text is short arithmetic on axes and int64 numbers.
    """
    try:
        term = read(text) if len(text) <= _LONGEST_SIZE else None
    except ValueError:
        return None
    numbers = (part for part in parts(term or 0) if isinstance(part, int | float))
    return term if all(type(n) is int and n < 1 << 63 for n in numbers) else None


def read(text: str) -> Term:
    """Read a Python expression on sizes, and run none of it. Raises ValueError if it is none.

    A chain of lookups becomes one name, so `L['x'].size()[0]` is the axis `L.x.size.0`.
    """
    try:
        return _read(ast.parse(text, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(text) from error


def _read(node: ast.expr) -> Term:
    match node:
        case ast.Constant(value=int(number) | float(number)):
            return number
        case ast.UnaryOp(op=ast.USub()):
            return "mul", -1, _read(node.operand)
        case ast.UnaryOp(op=ast.Not()):
            return "not", _read(node.operand)
        case ast.BinOp(op=ast.Sub()):
            return "add", _read(node.left), ("mul", -1, _read(node.right))
        case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=int(power))):
            if not 0 < power <= _HIGHEST_POWER or "**" in ast.unparse(node.left):
                raise ValueError("a power that would take too long to work out")
            return "mul", *[_read(node.left)] * power
        case ast.BinOp(left=a, op=op, right=b) | ast.Compare(left=a, ops=[op], comparators=[b]):
            return operation(type(op).__name__), _read(a), _read(b)
        case ast.BoolOp():
            return operation(type(node.op).__name__), *map(_read, node.values)
        case ast.Call(func=ast.Name(id="abs"), args=[inner]) if "abs" not in ast.unparse(inner):
            return "max", _read(inner), ("mul", -1, _read(inner))
        case ast.Call(args=[_, *_], keywords=[]):
            name = re.sub(r"^(math\.|torch\.sym_)", "", _name(node.func))
            return operation(name), *map(_read, node.args)
    return _name(node)


def _name(node: ast.expr) -> str:
    match node:
        case ast.Name():
            return node.id
        case ast.Attribute():
            return f"{_name(node.value)}.{node.attr}"
        case ast.Subscript(slice=ast.Constant(value=int(key) | str(key))):
            return f"{_name(node.value)}.{key}"
        case ast.Call(args=[], keywords=[]):
            return _name(node.func)
    raise ValueError(ast.dump(node))
