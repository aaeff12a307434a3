"""Has the rules for sums, extremes, norms and softmax."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from mhc_export.capture.algebra import NoMatchError
from mhc_export.capture.grid import Grid, concatenate
from mhc_export.capture.recorder import NOT_LINEAR
from mhc_export.capture.semantics.call import Call, rule
from mhc_export.gates.program import Code


@rule("sum", "mean")
def _sum(call: Call) -> Grid:
    reduce = call.mean if call.name == "mean" else call.sum
    return reduce(call.grid(), call.dims()).reshape(call.shape)


@rule("cumsum", "cumprod")
def _running(call: Call) -> Grid:
    x, ((d,), over_width) = call.grid(), call.grid().along(call.dims())
    if over_width:
        raise NoMatchError("it mixes values along the width")
    parts = [x.take(d, [position]) for position in range(x.shape[d])]
    return concatenate(list(accumulate(parts, call.add if call.name == "cumsum" else call.mul)), d)


@rule("amax", "max", "amin", "min")
def _extreme(call: Call) -> Grid | list[Grid]:
    sign = 1 if call.name.endswith("max") else -1
    if "other" in call.args:
        return call.apply(Code.MAX if sign > 0 else Code.MIN, *call.args.values())
    peak = call.mul(call.largest(call.mul(call.grid(), sign), call.dims()), sign)
    if isinstance(call.shape, list):  # the second result, the indices, is refused by its dtype
        return [peak.reshape(shape) for shape in call.shape]
    return peak.reshape(call.shape)


@rule("logsumexp", "special_logsumexp")
def _logsumexp(call: Call) -> Grid:
    peak = call.largest(call.grid(), call.dims())
    sums = call.sum(call.apply(Code.EXP, call.sub(call.grid(), peak)), call.dims())
    return call.add(call.apply(Code.LOG, sums), peak).reshape(call.shape)


@rule("log_softmax", "_log_softmax", "special_log_softmax")
def _log_softmax(call: Call) -> Grid:
    return call.softmax(Code.LOG_SOFTMAX, call.grid(), call.args["dim"])


@rule("softmax", "_softmax", "special_softmax")
def _softmax(call: Call) -> Grid:
    return call.softmax(Code.SOFTMAX, call.grid(), call.args["dim"])


@rule("linalg_vector_norm", "linalg_matrix_norm", "linalg_norm", "norm")
def _norm(call: Call) -> Any:
    x, dims, order = call.grid(), call.dims(), call.args.get("ord", call.args.get("p"))
    matrix = call.name in ("linalg_norm", "linalg_matrix_norm") and len(dims) > 1
    if order in (None, "fro"):
        order = 2
    elif matrix or isinstance(order, str) or order <= 0:
        raise NoMatchError("it is not a norm of the elements")
    if order != 2:
        if x.along(dims)[1]:
            raise NoMatchError(NOT_LINEAR)
        x = call.apply(Code.ABS, x)
    if order == math.inf:
        return call.largest(x, dims).reshape(call.shape)
    return call.power(call.sum(call.power(x, order), dims), 1 / order).reshape(call.shape)


def _moments(call: Call, dims: Sequence[int], correction: float = 0) -> tuple[Grid, Grid, Grid]:
    """Return the input less its mean, the mean, and the variance."""
    mean = call.mean(call.grid(), dims)
    centred = call.sub(call.grid(), mean)
    count = math.prod(centred.shape) // math.prod(mean.shape)
    return centred, mean, call.div(call.sum(call.mul(centred, centred), dims), count - correction)


@rule("var", "std", "var_mean", "std_mean")
def _variance(call: Call) -> Grid | list[Grid]:
    correction = call.args.get("correction", call.args.get("unbiased"))
    _, mean, variance = _moments(call, call.dims(), 1 if correction is None else correction)
    spread = call.power(variance, 0.5) if call.name.startswith("std") else variance
    if isinstance(call.shape, list):
        return [spread.reshape(call.shape[0]), mean.reshape(call.shape[1])]
    return spread.reshape(call.shape)


@rule("rms_norm", "layer_norm", "native_layer_norm")
def _normalise(call: Call) -> Grid | list[Grid]:
    x, dims = call.grid(), range(-len(call.args["normalized_shape"]), 0)
    if call.name == "rms_norm":
        mean, spread = x, call.mean(call.mul(x, x), dims)
    else:
        x, mean, spread = _moments(call, dims)
    inverse = call.power(call.add(spread, call.args["eps"]), -0.5)
    weight, bias = call.args["weight"], call.args.get("bias")
    normed = call.mul(call.mul(x, inverse), 1 if weight is None else weight)
    normed = normed if bias is None else call.add(normed, bias)
    return [normed, mean, inverse] if isinstance(call.shape, list) else normed
