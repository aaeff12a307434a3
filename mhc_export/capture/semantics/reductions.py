"""Sums, norms and softmax."""

import math
from collections.abc import Iterable
from typing import Any

from mhc_export.capture import algebra
from mhc_export.capture.algebra import NoMatchError
from mhc_export.capture.grid import (
    Grid,
)
from mhc_export.capture.semantics.call import Call, power, rule


def summed(grid: Grid, dims: Iterable[int], mean: bool = False) -> Grid:
    result = grid.reduce(dims, algebra.total)
    count = math.prod(grid.shape) // math.prod(result.shape)
    return result.map(lambda cell: cell.scaled(1 / count)) if mean else result


def _log_sum_exp(call: Call) -> Grid:
    return summed(call.grid().map(algebra.exp), call.dims()).map(algebra.log)


@rule("sum", "mean")
def _sum_rule(call: Call) -> Grid:
    return summed(call.grid(), call.dims(), mean=call.name == "mean").reshape(call.shape)


@rule("amax", "max")
def _max(call: Call) -> Grid | list[Grid]:
    if "other" in call.args:
        raise NoMatchError("it is a clamp")
    peak = call.grid().reduce(call.dims(), algebra.maximum)
    if isinstance(call.shape, list):  # the second result, the indices, is refused by its dtype
        return [peak.reshape(shape) for shape in call.shape]
    return peak.reshape(call.shape)


@rule("logsumexp", "special_logsumexp")
def _logsumexp(call: Call) -> Grid:
    return _log_sum_exp(call).reshape(call.shape)


@rule("log_softmax", "_log_softmax", "special_log_softmax")
def _log_softmax(call: Call) -> Grid:
    return call.add(call.grid(), call.mul(_log_sum_exp(call), -1))


@rule("softmax", "_softmax", "special_softmax")
def _softmax(call: Call) -> Grid:
    peak = call.grid().reduce(call.dims(), algebra.maximum)
    shifted = call.add(call.grid(), call.mul(peak, -1)).map(algebra.exp)
    return call.mul(shifted, power(summed(shifted, call.dims()), -1))


@rule("linalg_vector_norm", "linalg_matrix_norm", "linalg_norm", "norm")
def _norm(call: Call) -> Any:
    order = call.args.get("ord", call.args.get("p"))
    matrix = call.name in ("linalg_norm", "linalg_matrix_norm") and len(call.dims()) > 1
    if order == 1 and not matrix:
        return summed(call.grid().map(algebra.absolute), call.dims()).reshape(call.shape)
    if order not in (None, "fro") and (order != 2 or matrix):
        raise NoMatchError("it is not the Euclidean norm")
    squares = call.grid().map(lambda cell: cell * cell)
    return power(summed(squares, call.dims()).reshape(call.shape), 0.5)


@rule("var")
def _variance(call: Call) -> Grid:
    if call.args.get("correction", call.args.get("unbiased")) != 0:
        raise NoMatchError("it is a sample variance")
    mean, mean_square = (summed(power(call.grid(), n), call.dims(), mean=True) for n in (1, 2))
    return call.add(mean_square, call.mul(power(mean, 2), -1)).reshape(call.shape)


@rule("rms_norm")
def _rms_norm(call: Call) -> Grid:
    x, weight = call.grid(), call.args["weight"]
    dims = range(-len(call.args["normalized_shape"]), 0)
    mean_square = summed(x.map(lambda cell: cell * cell), dims, mean=True)
    normed = call.mul(x, power(call.add(mean_square, call.args["eps"]), -0.5))
    return normed if weight is None else call.mul(normed, weight)
