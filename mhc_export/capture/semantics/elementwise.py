"""Elementwise arithmetic."""

import math
from collections.abc import Callable
from typing import Any

from mhc_export.capture import algebra
from mhc_export.capture.algebra import Expr, NoMatchError
from mhc_export.capture.grid import (
    Grid,
)
from mhc_export.capture.semantics.call import Call, power, rule

_UNARY: dict[str, Callable[[Expr], Expr]] = {
    "neg": lambda x: x.scaled(-1),
    "square": lambda x: x * x,
    "sqrt": lambda x: algebra.power(x, 0.5),
    "rsqrt": lambda x: algebra.power(x, -0.5),
    "reciprocal": lambda x: algebra.power(x, -1),
    "exp": algebra.exp,
    "exp2": lambda x: algebra.exp(x.scaled(math.log(2))),
    "abs": algebra.absolute,
    "log": algebra.log,
    "log_sigmoid": lambda x: algebra.log(algebra.sigmoid(x)),
    "sigmoid": algebra.sigmoid,
    "special_expit": algebra.sigmoid,
    "tanh": lambda x: algebra.sigmoid(x.scaled(2)).scaled(2) - algebra.number(1),
}


@rule(*_UNARY)
def _unary(call: Call) -> Grid:
    return call.grid().map(_UNARY[call.name])


@rule("pow")
def _pow(call: Call) -> Any:
    if isinstance(base := call.args["input"], int | float) and base > 0:
        return call.grid("exponent").map(lambda x: algebra.exp(x.scaled(math.log(base))))
    if not isinstance(call.args["exponent"], int | float):
        raise NoMatchError("its exponent is a tensor")
    return power(call.grid(), call.args["exponent"])


@rule("add", "sub", "subtract", "rsub")
def _add(call: Call) -> Grid:
    a, b = call.args["input"], call.args["other"]
    if call.name == "rsub":
        a, b = b, a
    return call.add(a, call.mul(b, call.args["alpha"] * (1 if call.name == "add" else -1)))


@rule("mul", "multiply")
def _mul(call: Call) -> Grid:
    return call.mul(call.args["input"], call.args["other"])


@rule("div", "divide", "true_divide")
def _div(call: Call) -> Grid:
    if call.args.get("rounding_mode"):
        raise NoMatchError("it rounds to whole numbers")
    return call.mul(call.args["input"], power(call.args["other"], -1))


@rule("hypot")
def _hypot(call: Call) -> Any:
    return power(call.add(*(power(side, 2) for side in call.args.values())), 0.5)


@rule("addcmul")
def _addcmul(call: Call) -> Grid:
    product = call.mul(call.args["tensor1"], call.args["tensor2"])
    return call.add(call.args["input"], call.mul(product, call.args["value"]))
