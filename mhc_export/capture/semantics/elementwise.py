"""Has the rules for elementwise arithmetic, activations and comparisons."""

import math
from collections.abc import Callable
from typing import Any

import torch

from mhc_export.capture.algebra import NoMatchError
from mhc_export.capture.grid import Grid, Operand
from mhc_export.capture.semantics.call import Call, rule
from mhc_export.gates.program import Code

# The results of comparisons are truth values, held as 1 and 0.
COMPARISONS = frozenset({"lt", "gt", "le", "ge"})

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_STEPS = {
    "abs": Code.ABS, "exp": Code.EXP, "log": Code.LOG, "sqrt": Code.SQRT, "tanh": Code.TANH,
    "sigmoid": Code.SIGMOID, "special_expit": Code.SIGMOID, "erf": Code.ERF, "sin": Code.SIN,
    "cos": Code.COS, "maximum": Code.MAX, "minimum": Code.MIN,
}  # fmt: skip


def clamp(c: Call, x: Grid, low: Operand | None, high: Operand | None = None) -> Grid:
    """Hold `x` between the bounds that are given."""
    for code, bound in ((Code.MAX, low), (Code.MIN, high)):
        endless = isinstance(bound, float) and bound == (
            -math.inf if code is Code.MAX else math.inf
        )
        x = x if bound is None or endless else c.apply(code, x, bound)
    return x


def _above(c: Call, x: Grid, limit: float, then: Operand, otherwise: Operand) -> Grid:
    return c.apply(Code.WHERE, c.apply(Code.LESS, limit, x), then, otherwise)


def _at_most(c: Call, a: Operand, b: Operand) -> Grid:
    """Record a ≤ b, which is false if either is NaN."""
    ordered = c.apply(Code.LESS, c.apply(Code.MIN, c.apply(Code.MIN, a, b), 0.0), 1.0)
    return c.apply(Code.LESS, c.apply(Code.LESS, b, a), ordered)


def _expm1(c: Call, x: Grid) -> Grid:
    """Record exp(x) − 1, in a form that does not cancel near 0."""
    return c.mul(c.apply(Code.TANH, c.mul(x, 0.5)), c.add(c.apply(Code.EXP, x), 1.0))


def _log1p(c: Call, x: Grid) -> Grid:
    """Record log(1 + x), with the part of x that the sum rounds away added back."""
    small = clamp(c, x, -0.5, 1.0)  # beyond these the sum loses nothing that matters
    rounded = c.add(small, 1.0)
    lost = c.div(c.sub(small, c.sub(rounded, 1.0)), rounded)
    return c.add(c.apply(Code.LOG, c.add(x, 1.0)), lost)


def _elu(c: Call, x: Grid, alpha: float, scale: float = 1, input_scale: float = 1) -> Grid:
    negative = _expm1(c, c.mul(clamp(c, x, None, 0.0), input_scale))
    return c.mul(c.add(clamp(c, x, 0.0), c.mul(negative, alpha)), scale)


def _gelu(c: Call, x: Grid, approximate: str) -> Grid:
    if approximate == "tanh":
        inner = c.mul(c.add(x, c.mul(c.power(x, 3), 0.044715)), math.sqrt(2 / math.pi))
        step = c.apply(Code.TANH, inner)
    else:
        step = c.apply(Code.ERF, c.mul(x, math.sqrt(0.5)))
    return c.mul(c.mul(x, 0.5), c.add(step, 1.0))


def _softplus(c: Call, x: Grid, beta: float, threshold: float) -> Grid:
    scaled = c.mul(x, beta)
    return _above(c, scaled, threshold, x, c.div(c.apply(Code.SOFTPLUS, scaled), beta))


def _hardsigmoid(c: Call, x: Grid) -> Grid:
    return c.div(clamp(c, c.add(x, 3.0), 0.0, 6.0), 6.0)


def _log_sigmoid(c: Call, x: Grid) -> Grid:
    return c.mul(c.apply(Code.SOFTPLUS, c.mul(x, -1)), -1)


# Each takes the call and then the op's arguments. The first of those comes from the streams.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "neg": lambda c, x: c.mul(x, -1),
    "square": lambda c, x: c.mul(x, x),
    "rsqrt": lambda c, x: c.power(x, -0.5),
    "reciprocal": lambda c, x: c.div(1.0, x),
    "exp2": lambda c, x: c.apply(Code.EXP, c.mul(x, math.log(2))),
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda c, x: c.div(c.apply(Code.LOG, x), math.log(2)),
    "sign": lambda c, x: c.sub(c.apply(Code.LESS, 0.0, x), c.apply(Code.LESS, x, 0.0)),
    "relu": lambda c, x: clamp(c, x, 0.0),
    "relu6": lambda c, x: clamp(c, x, 0.0, 6.0),
    "leaky_relu": lambda c, x, slope: _above(c, x, 0.0, x, c.mul(x, slope)),
    "threshold": lambda c, x, limit, value: c.apply(Code.WHERE, _at_most(c, x, limit), value, x),
    "elu": _elu,
    "selu": lambda c, x: _elu(c, x, _SELU_ALPHA, _SELU_SCALE),
    "celu": lambda c, x, alpha: _elu(c, x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": lambda c, x: c.mul(x, c.apply(Code.SIGMOID, x)),
    "mish": lambda c, x: c.mul(x, c.apply(Code.TANH, c.apply(Code.SOFTPLUS, x))),
    "softplus": _softplus,
    "log_sigmoid": _log_sigmoid,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda c, x: c.mul(x, _hardsigmoid(c, x)),
    "clamp_min": clamp,
    "clamp_max": lambda c, x, high: clamp(c, x, None, high),
    **dict.fromkeys(("clamp", "clip", "hardtanh"), clamp),
}


@rule(*_STEPS)
def _step(call: Call) -> Grid:
    return call.apply(_STEPS[call.name], *call.args.values())


@rule(*_FUNCTIONS)
def _function(call: Call) -> Grid:
    return _FUNCTIONS[call.name](call, call.grid(), *list(call.args.values())[1:])


@rule(*COMPARISONS)
def _compare(call: Call) -> Grid:
    a, b = call.args.values()
    low, high = (a, b) if call.name in ("lt", "le") else (b, a)
    strict = call.name in ("lt", "gt")
    return call.apply(Code.LESS, low, high) if strict else _at_most(call, low, high)


@rule("where")
def _where(call: Call) -> Grid:
    return call.apply(Code.WHERE, *call.args.values())


@rule("masked_fill")
def _masked_fill(call: Call) -> Grid:
    x, mask, value = call.args.values()
    return call.apply(Code.WHERE, mask, value, x)


@rule("pow")
def _pow(call: Call) -> Any:
    base, exponent = call.args["input"], call.args["exponent"]
    if isinstance(exponent, int | float):
        return call.power(call.grid(), exponent)
    if isinstance(base, Grid):
        if call.recorder.tape.is_never_negative(call.recorder.cells(base.cells)):
            return _exp_of_product(call, exponent, call.apply(Code.LOG, base))
    elif (torch.as_tensor(base) > 0).all():
        logarithm = base.double().log() if isinstance(base, torch.Tensor) else math.log(base)
        return _exp_of_product(call, exponent, logarithm)
    raise NoMatchError("its exponent is a tensor, and its base may be negative")


def _exp_of_product(c: Call, a: Operand, b: Operand) -> Grid:
    """Record exp(a · b). It is 1 if either is 0, even if the other is infinite, as 0 ** 0 is."""
    product = c.mul(a, b)
    for factor in (a, b):
        product = c.apply(Code.WHERE, factor, product, 0.0)
    return c.apply(Code.EXP, product)


@rule("add", "sub", "subtract", "rsub")
def _add(call: Call) -> Grid:
    a, b = call.args["input"], call.args["other"]
    if call.name == "rsub":
        a, b = b, a
    return call.add(a, call.mul(b, call.args["alpha"]), 1 if call.name == "add" else -1)


@rule("mul", "multiply")
def _mul(call: Call) -> Grid:
    return call.mul(call.args["input"], call.args["other"])


@rule("div", "divide", "true_divide")
def _div(call: Call) -> Grid:
    if call.args.get("rounding_mode"):
        raise NoMatchError("it rounds to whole numbers")
    return call.div(call.args["input"], call.args["other"])


@rule("hypot")
def _hypot(call: Call) -> Any:
    """Record sqrt(a² + b²) through the ratio of the sides, whose own squares could overflow."""
    sides = [
        call.apply(Code.ABS, side) if isinstance(side, Grid) else abs(side)
        for side in call.args.values()
    ]
    short, long = call.apply(Code.MIN, *sides), call.apply(Code.MAX, *sides)
    ratio = call.apply(Code.WHERE, call.apply(Code.LESS, short, long), call.div(short, long), 1.0)
    return call.mul(long, call.power(call.add(call.power(ratio, 2), 1.0), 0.5))


@rule("addcmul")
def _addcmul(call: Call) -> Grid:
    product = call.mul(call.args["tensor1"], call.args["tensor2"])
    return call.add(call.args["input"], call.mul(product, call.args["value"]))


@rule("lerp")
def _lerp(call: Call) -> Grid:
    start, end, weight = call.args.values()
    rest = call.sub(1.0, weight) if isinstance(weight, Grid) else 1 - call.power(weight, 1)
    return call.add(call.mul(start, rest), call.mul(end, weight))
