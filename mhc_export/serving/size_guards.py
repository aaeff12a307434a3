"""Makes a packaged file refuse the requests on which a tensor would reach 2³¹ elements.

ONNX Runtime's CUDA kernels crash or give wrong results there, and a server's config cannot bound
an axis. So the limit goes into the graph, as guards on the sizes of its inputs.
"""

import ast
import math
import operator
from collections.abc import Callable, Collection
from typing import Any

import onnx_ir as ir
import sympy
from onnx_ir.passes.common import NameFixPass

from mhc_export.onnx.conditions import Conditions, symbol
from mhc_export.onnx.guards import add_guards
from mhc_export.onnx.limits import Limits
from mhc_export.onnx.volumes import LIMIT, LONGEST_EXPRESSION, Volumes

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}
_FUNCTIONS = {"min": sympy.Min, "max": sympy.Max, "floor": sympy.floor, "ceiling": sympy.ceiling}


def guard_volumes(model: ir.Model, volumes: Volumes) -> bool:
    """Guard `model` against sizes at which one of `volumes` is too large. Tells if any can be."""
    axes = {str(a) for v in model.graph.inputs for a in v.shape or () if not isinstance(a, int)}
    factors: dict[Any, int] = {}  # each product of dynamic axes, and its largest fixed factor
    for shape in volumes.shapes:
        dynamic = sympy.Mul(*(_size(str(a), axes) for a in shape if not isinstance(a, int)))
        fixed = math.prod(a for a in shape if isinstance(a, int))
        if dynamic.free_symbols and fixed > 0:
            factors[dynamic] = max(fixed, factors.get(dynamic, 1))
    relations = (sympy.Le(size, (LIMIT - 1) // n, evaluate=False) for size, n in factors.items())
    if factors:
        add_guards(model, Limits({}, Conditions(tuple(sorted(relations, key=str)), {}, {})))
        NameFixPass()(model)
    return bool(factors)


def _size(text: str, axes: Collection[str]) -> Any:
    """An axis's size in terms of the inputs' `axes`, or 1 if the file does not give it."""
    if text in axes:
        return symbol(text)
    if len(text) > LONGEST_EXPRESSION:
        return 1
    try:
        return _term(ast.parse(text, mode="eval").body, axes)
    except (SyntaxError, ValueError, TypeError):
        return 1


def _term(node: ast.expr, axes: Collection[str]) -> Any:
    """The text comes from the file, so it is read and never evaluated."""
    match node:
        case ast.Constant(value=int(number)) if number < LIMIT:
            return sympy.Integer(number)
        case ast.Name(id=name) if name in axes:
            return symbol(name)
        case ast.UnaryOp(op=ast.USub()):
            return -_term(node.operand, axes)
        case ast.BinOp(op=ast.Div() | ast.FloorDiv(), right=ast.Constant(value=int(n))) if n:
            quotient = _term(node.left, axes) / n
            return quotient if isinstance(node.op, ast.Div) else sympy.floor(quotient)
        case ast.BinOp() if type(node.op) in _ARITHMETIC:
            return _ARITHMETIC[type(node.op)](_term(node.left, axes), _term(node.right, axes))
        case ast.Call(func=ast.Name(id=name), args=[_, *_]) if name.lower() in _FUNCTIONS:
            return _FUNCTIONS[name.lower()](*(_term(operand, axes) for operand in node.args))
    raise ValueError(ast.dump(node))
