"""What each ATen op does to symbolic tensors. An op with no rule here ends a region."""

import math
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
import torch

from mhc_export.capture import algebra, aten
from mhc_export.capture.algebra import Expr, NoMatchError
from mhc_export.capture.grid import Axis, Factor, Grid, Operand, combine, concatenate, small


@dataclass(frozen=True)
class Call:
    """One node, with grids, constants and numbers for its arguments."""

    target: Any
    name: str
    args: dict[str, Any]
    shape: Any  # of the result; a list of shapes if there are several
    streams: int
    width: int
    max_cells: int

    def grid(self, key: str = "input") -> Grid:
        if not isinstance(self.args[key], Grid):
            raise NoMatchError(f"mHC has no {self.name} of this form")
        return self.args[key]

    def add(self, a: Operand, b: Operand) -> Grid:
        return combine(np.add, a, b, self.max_cells)

    def mul(self, a: Operand, b: Operand) -> Any:
        if isinstance(a, Grid) or isinstance(b, Grid):
            return (
                a if isinstance(b, int) and b == 1 else combine(np.multiply, a, b, self.max_cells)
            )
        return _wide(a) * _wide(b)

    def dims(self) -> Sequence[int]:
        """The dimensions that a reduction names."""
        dim = self.args.get("dim")
        return [dim] if isinstance(dim, int) else dim or range(len(self.grid().dims))


Rule = Callable[[Call], Grid | list[Grid]]
RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _wide(x: Any) -> Any:
    return x.double() if isinstance(x, torch.Tensor) else x


def _power(x: Operand, exponent: float) -> Operand:
    if isinstance(x, Grid):
        return x.map(lambda cell: algebra.power(cell, exponent))
    return torch.as_tensor(x, dtype=torch.float64) ** exponent


# Moving elements


@_rule(*aten.RESHAPES)
def _reshape(call: Call) -> Grid:
    if call.args.get("train") and call.args["p"]:
        raise NoMatchError("it is a dropout in training mode")
    if isinstance(call.args.get("dtype"), torch.dtype) and call.name not in aten.CASTS:
        raise NoMatchError("it reinterprets bits")
    return call.grid().reshape(call.shape)


@_rule(*aten.PERMUTES)
def _permute(call: Call) -> Grid:
    # Run the op on a tensor whose sizes tell its dimensions apart.
    marked = torch.empty([d + 2 for d in range(len(call.grid().dims))], device="meta")
    moved = call.target(marked, *list(call.args.values())[1:])
    return call.grid().permute([size - 2 for size in moved.shape])


def _expanded(call: Call, grid: Grid, shape: Sequence[int]) -> Grid:
    grid = grid.padded(len(shape))
    for d, (old, new) in enumerate(zip(grid.shape, shape, strict=True)):
        if old == new:
            continue
        if new == call.width != call.streams and grid.size(Axis.WIDTH) == 1:
            grid = grid.with_dim(d, (Factor(Axis.WIDTH, new),), grid.cells)
        elif grid.cells.size * new <= call.max_cells:
            grid = grid.with_dim(d, small(new), grid.cells.repeat(new, d))
        else:
            raise NoMatchError("it makes more copies than mHC has gates")
    return grid


@_rule(*aten.EXPANDS)
def _expand(call: Call) -> Grid:
    return _expanded(call, call.grid(), call.shape)


@_rule(*aten.REPEATS)
def _repeat(call: Call) -> Grid:
    interleave = call.name == "repeat_interleave"
    if interleave and (call.args.get("dim") is None or not isinstance(call.args["repeats"], int)):
        raise NoMatchError("it repeats elements unevenly")
    old = call.grid().padded(len(call.shape)).shape
    order = -1 if interleave else 1

    def paired(copies: Iterable[int]) -> list[int]:
        return [n for pair in zip(copies, old, strict=True) for n in pair[::order]]

    copies = [new // size for new, size in zip(call.shape, old, strict=True)]
    spread = call.grid().reshape(paired([1] * len(old)))
    return _expanded(call, spread, paired(copies)).reshape(call.shape)


@_rule(*aten.SPLITS)
def _split(call: Call) -> list[Grid]:
    d, start, parts = call.args["dim"], 0, []
    for shape in call.shape:
        size = 1 if call.name == "unbind" else shape[d]
        parts.append(call.grid().take(d, range(start, start + size)).reshape(shape))
        start += size
    if start != call.grid().shape[d]:
        raise NoMatchError("its parts overlap")
    return parts


@_rule("getitem")
def _getitem(call: Call) -> Grid:
    return call.args["input"][call.args["index"]]


def _positions(call: Call) -> range:
    """What a slice, narrow or select, or its scatter, addresses along its dimension."""
    args = call.args
    whole = range(args["input"].shape[args["dim"]])
    if "index" in args:
        return whole[args["index"] :][:1]
    if "length" in args:
        return whole[args["start"] :][: args["length"]]
    return whole[args["start"] : args["end"] : args["step"]]


@_rule("slice", "narrow", "select")
def _slice(call: Call) -> Grid:
    return call.grid().take(call.args["dim"], _positions(call)).reshape(call.shape)


@_rule("index", "index_select")
def _index(call: Call) -> Grid:
    indices = call.args.get("indices") or [call.args["index"]]
    index = indices[-1]
    simple = all(i is None for i in indices[:-1]) and isinstance(index, torch.Tensor)
    if not simple or index.dtype not in (torch.int32, torch.int64):
        raise NoMatchError("its indices are not one constant list")
    d = call.args.get("dim", len(indices) - 1)
    return call.grid().take(d, index.flatten().tolist()).reshape(call.shape)


@_rule("flip")
def _flip(call: Call) -> Grid:
    return reduce(lambda g, d: g.take(d, range(g.shape[d])[::-1]), call.args["dims"], call.grid())


@_rule("cat", "concat", "concatenate", "stack")
def _join(call: Call) -> Grid:
    d, parts = call.args["dim"], call.args["tensors"]
    if call.name == "stack":
        shape = list(call.shape)
        shape[d] = 1
        parts = [part.reshape(shape) for part in parts]
    return concatenate(parts, d)


@_rule("copy")
def _copy(call: Call) -> Grid:
    return _expanded(call, call.grid("src"), call.shape)


@_rule("select_scatter", "slice_scatter")
def _scatter(call: Call) -> Grid:
    d, positions, whole = call.args["dim"], _positions(call), call.grid()
    shape = list(call.shape)
    shape[d] = len(positions)
    if positions.step != 1:
        raise NoMatchError("it writes with a stride")
    before, after = range(positions.start), range(positions.stop, call.shape[d])
    parts = [call.grid("src").reshape(shape)]
    parts = [whole.take(d, before), *parts] if before else parts
    parts = [*parts, whole.take(d, after)] if after else parts
    return parts[0] if len(parts) == 1 else concatenate(parts, d)


# Elementwise arithmetic

_UNARY: dict[str, Callable[[Expr], Expr]] = {
    "neg": lambda x: x.scaled(-1),
    "square": lambda x: x * x,
    "sqrt": lambda x: algebra.power(x, 0.5),
    "rsqrt": lambda x: algebra.power(x, -0.5),
    "reciprocal": lambda x: algebra.power(x, -1),
    "exp": algebra.exp,
    "log": algebra.log,
    "sigmoid": algebra.sigmoid,
    "special_expit": algebra.sigmoid,
    "tanh": lambda x: algebra.sigmoid(x.scaled(2)).scaled(2) - algebra.number(1),
}


@_rule(*_UNARY)
def _unary(call: Call) -> Grid:
    return call.grid().map(_UNARY[call.name])


@_rule("pow")
def _pow(call: Call) -> Any:
    if not isinstance(call.args["exponent"], int | float):
        raise NoMatchError("its exponent is a tensor")
    return _power(call.grid(), call.args["exponent"])


@_rule("add", "sub", "subtract", "rsub")
def _add(call: Call) -> Grid:
    a, b = call.args["input"], call.args["other"]
    if call.name == "rsub":
        a, b = b, a
    return call.add(a, call.mul(b, call.args["alpha"] * (1 if call.name == "add" else -1)))


@_rule("mul", "multiply")
def _mul(call: Call) -> Grid:
    return call.mul(call.args["input"], call.args["other"])


@_rule("div", "divide", "true_divide")
def _div(call: Call) -> Grid:
    if call.args.get("rounding_mode"):
        raise NoMatchError("it rounds to whole numbers")
    return call.mul(call.args["input"], _power(call.args["other"], -1))


@_rule("addcmul")
def _addcmul(call: Call) -> Grid:
    product = call.mul(call.args["tensor1"], call.args["tensor2"])
    return call.add(call.args["input"], call.mul(product, call.args["value"]))


# Reductions


def _sum(grid: Grid, dims: Iterable[int], mean: bool = False) -> Grid:
    result = grid.reduce(dims, algebra.total)
    count = math.prod(grid.shape) // math.prod(result.shape)
    return result.map(lambda cell: cell.scaled(1 / count)) if mean else result


def _log_sum_exp(call: Call) -> Grid:
    return _sum(call.grid().map(algebra.exp), call.dims()).map(algebra.log)


@_rule("sum", "mean")
def _sum_rule(call: Call) -> Grid:
    return _sum(call.grid(), call.dims(), mean=call.name == "mean").reshape(call.shape)


@_rule("amax", "max")
def _max(call: Call) -> Grid | list[Grid]:
    if "other" in call.args:
        raise NoMatchError("it is a clamp")
    peak = call.grid().reduce(call.dims(), algebra.maximum)
    if isinstance(call.shape, list):  # the second result, the indices, is refused by its dtype
        return [peak.reshape(shape) for shape in call.shape]
    return peak.reshape(call.shape)


@_rule("logsumexp", "special_logsumexp")
def _logsumexp(call: Call) -> Grid:
    return _log_sum_exp(call).reshape(call.shape)


@_rule("log_softmax", "_log_softmax", "special_log_softmax")
def _log_softmax(call: Call) -> Grid:
    return call.add(call.grid(), call.mul(_log_sum_exp(call), -1))


@_rule("softmax", "_softmax", "special_softmax")
def _softmax(call: Call) -> Grid:
    peak = call.grid().reduce(call.dims(), algebra.maximum)
    shifted = call.add(call.grid(), call.mul(peak, -1)).map(algebra.exp)
    return call.mul(shifted, _power(_sum(shifted, call.dims()), -1))


@_rule("linalg_vector_norm", "linalg_norm", "norm")
def _norm(call: Call) -> Any:
    order = call.args.get("ord", call.args.get("p"))
    matrix = call.name == "linalg_norm" and len(call.dims()) > 1
    if order not in (None, "fro") and (order != 2 or matrix):
        raise NoMatchError("it is not the Euclidean norm")
    squares = call.grid().map(lambda cell: cell * cell)
    return _power(_sum(squares, call.dims()).reshape(call.shape), 0.5)


@_rule("rms_norm")
def _rms_norm(call: Call) -> Grid:
    x, weight = call.grid(), call.args["weight"]
    dims = range(-len(call.args["normalized_shape"]), 0)
    mean_square = _sum(x.map(lambda cell: cell * cell), dims, mean=True)
    normed = call.mul(x, _power(call.add(mean_square, call.args["eps"]), -0.5))
    return normed if weight is None else call.mul(normed, weight)


# Contractions: all are an einsum, which is a broadcast product and a sum


@cache
def _labels(equation: str, ranks: tuple[int, ...]) -> tuple[list[list[Any]], list[Any]]:
    """Labels of each operand and of the result. Those under an ellipsis are negative numbers."""
    left, arrow, right = equation.replace(" ", "").partition("->")

    def spell(term: str, rank: int) -> list[Any]:
        head, dots, tail = term.partition("...")
        return [*head, *range(len(head + tail) - rank if dots else 0, 0), *tail]

    operands = [spell(term, rank) for term, rank in zip(left.split(","), ranks, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    dotted = len({label for labels in operands for label in labels if isinstance(label, int)})
    return operands, spell(right, len(right.replace("...", "")) + dotted)


def _einsum(call: Call, equation: str, operands: Sequence[Any]) -> Grid:
    labels, result = _labels(equation, tuple(len(x.shape) for x in operands))
    summed = list(dict.fromkeys(label for own in labels for label in own if label not in result))
    aligned = []
    for x, own in zip(operands, labels, strict=True):
        if len(set(own)) < len(own):
            raise NoMatchError("it takes a diagonal")
        moved = x.permute([own.index(label) for label in result + summed if label in own])
        sizes = dict(zip(own, x.shape, strict=True))
        aligned.append(moved.reshape([sizes.get(label, 1) for label in result + summed]))
    product = reduce(call.mul, aligned)
    if not isinstance(product, Grid):
        raise NoMatchError("it multiplies constants")
    return _sum(product, range(len(result), len(product.dims))).reshape(call.shape)


def _matmul(call: Call, a: Any, b: Any) -> Grid:
    row, column = "i" * (len(a.shape) > 1), "j" * (len(b.shape) > 1)
    return _einsum(call, f"...{row}k,...k{column}->...{row}{column}", [a, b])


@_rule("einsum")
def _einsum_rule(call: Call) -> Grid:
    return _einsum(call, call.args["equation"], call.args["tensors"])


@_rule("matmul", "mm", "bmm", "mv")
def _matmul_rule(call: Call) -> Grid:
    return _matmul(call, *call.args.values())


@_rule("addmm", "baddbmm")
def _addmm(call: Call) -> Grid:
    bias, a, b, beta, alpha = call.args.values()
    return call.add(call.mul(_matmul(call, a, b), alpha), call.mul(bias, beta))


@_rule("linear")
def _linear(call: Call) -> Grid:
    x, weight, bias = call.args.values()
    product = _matmul(call, x, weight.permute(list(range(len(weight.shape)))[::-1]))
    return product if bias is None else call.add(product, bias)


@_rule("linalg_vecdot")
def _vecdot(call: Call) -> Grid:
    return _sum(call.mul(call.args["x"], call.args["y"]), call.dims()).reshape(call.shape)


@_rule("tensordot")
def _tensordot(call: Call) -> Grid:
    a, b, a_dims, b_dims = call.args.values()
    left = list(string.ascii_lowercase[: len(a.shape)])
    right = list(string.ascii_uppercase[: len(b.shape)])
    for i, j in zip(a_dims, b_dims, strict=True):
        right[j] = left[i]
    kept = [label for label in left + right if (label in left) != (label in right)]
    return _einsum(call, f"{''.join(left)},{''.join(right)}->{''.join(kept)}", [a, b])
