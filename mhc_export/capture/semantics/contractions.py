"""Has the rules for matrix products. Each is read as an einsum: a broadcast product and a sum."""

import string
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

from mhc_export.capture.algebra import AxesError, NoMatchError
from mhc_export.capture.grid import ACROSS_TOKENS, Grid
from mhc_export.capture.semantics.call import Call, rule


@cache
def _labels(equation: str, ranks: tuple[int, ...]) -> tuple[list[list[Any]], list[Any]]:
    """Parse an einsum's equation into the labels of each operand and of the result.

    The axes under an ellipsis get negative numbers as labels.
    """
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
    inner = list(dict.fromkeys(label for own in labels for label in own if label not in result))
    aligned = []
    for x, own in zip(operands, labels, strict=True):
        if len(set(own)) < len(own):
            raise NoMatchError("it takes a diagonal")
        moved = x.permute([own.index(label) for label in result + inner if label in own])
        sizes = dict(zip(own, x.shape, strict=True))
        aligned.append(moved.reshape([sizes.get(label, 1) for label in result + inner]))
    product = reduce(call.mul, aligned)
    if not isinstance(product, Grid):
        raise NoMatchError("it multiplies constants")
    return call.sum(product, range(len(result), len(product.dims))).reshape(call.shape)


def _matmul(call: Call, a: Any, b: Any) -> Grid:
    row, column = "i" * (len(a.shape) > 1), "j" * (len(b.shape) > 1)
    return _einsum(call, f"...{row}k,...k{column}->...{row}{column}", [a, b])


@rule("einsum")
def _einsum_rule(call: Call) -> Grid:
    return _einsum(call, call.args["equation"], call.args["tensors"])


@rule("matmul", "mm", "bmm", "mv")
def _matmul_rule(call: Call) -> Grid:
    return _matmul(call, *call.args.values())


@rule("addmm", "baddbmm")
def _addmm(call: Call) -> Grid:
    bias, a, b, beta, alpha = call.args.values()
    return call.add(call.mul(_matmul(call, a, b), alpha), call.mul(bias, beta))


@rule("linear")
def _linear(call: Call) -> Grid:
    x, weight, bias = call.args.values()
    product = _matmul(call, x, weight.permute(list(range(len(weight.shape)))[::-1]))
    return product if bias is None else call.add(product, bias)


@rule("conv1d", "conv2d", "conv3d", "convolution")
def _pointwise_convolution(call: Call) -> Grid:
    args, weight, bias = call.args, call.args["weight"], call.args["bias"]
    places = len(weight.shape) - 2
    same_size = call.shape[-places:] == call.grid().shape[-places:]
    padded = not isinstance(args["padding"], str) and any(args["padding"])
    if set(weight.shape[2:]) != {1} or padded or not same_size:
        raise AxesError(ACROSS_TOKENS)
    if args["groups"] != 1 or args.get("transposed"):
        raise NoMatchError("its convolution is grouped or transposed")
    axes = "xyz"[:places]
    product = _einsum(
        call, f"oc,...c{axes}->...o{axes}", [weight.reshape(weight.shape[:2]), call.grid()]
    )
    return (
        product if bias is None else call.add(product, bias.reshape([*bias.shape, *[1] * places]))
    )


@rule("linalg_vecdot")
def _vecdot(call: Call) -> Grid:
    return call.sum(call.mul(call.args["x"], call.args["y"]), call.dims()).reshape(call.shape)


@rule("tensordot", "inner")
def _tensordot(call: Call) -> Grid:
    a, b, *dims = call.args.values()
    a_dims, b_dims = dims or ([-1], [-1])
    left = list(string.ascii_lowercase[: len(a.shape)])
    right = list(string.ascii_uppercase[: len(b.shape)])
    for i, j in zip(a_dims, b_dims, strict=True):
        right[j] = left[i]
    kept = [label for label in left + right if (label in left) != (label in right)]
    return _einsum(call, f"{''.join(left)},{''.join(right)}->{''.join(kept)}", [a, b])
