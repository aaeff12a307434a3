"""Reads gates, logits and norms off expressions. Every term must be accounted for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mhc_export.capture.algebra import Expr, Fn, NoMatchError, Product, sole


@dataclass(frozen=True)
class Term:
    """coefficient · R[stream] · Π weights, at one h or summed over all."""

    coefficient: float
    stream: int
    weights: tuple[Tensor, ...]

    def vector(self, h: int, factor: float = 1.0) -> Tensor:
        result = torch.full((h,), factor, dtype=torch.float64)
        for weight in self.weights:
            result *= weight
        return result


@dataclass(frozen=True)
class Logit:
    """Σ terms / sqrt(mean(R²) + rms_eps) + bias."""

    terms: tuple[Term, ...]
    rms_eps: float
    bias: float


@dataclass(frozen=True)
class Gate:
    """multiplier · sigmoid(logit) + eps, for each stream."""

    logits: tuple[Logit, ...]
    multiplier: float
    eps: float


def same(values: Sequence[float], what: str) -> float:
    """The one value that all of these have."""
    if not all(math.isclose(value, values[0], rel_tol=1e-12) for value in values):
        raise NoMatchError(f"{what} is not the same throughout")
    return values[0]


def read_gate(cells: Sequence[Expr], h: int) -> Gate:
    logits, multipliers, eps = zip(*map(_read_sigmoid, cells), strict=True)
    return Gate(
        tuple(read_logit(logit, len(cells), h) for logit in logits),
        same(multipliers, "the gate's multiplier"),
        same(eps, "the gate's eps"),
    )


def _read_sigmoid(x: Expr) -> tuple[Expr, float, float]:
    """z, k and eps, where `x` is k · sigmoid(z) + eps."""
    ((product, k), *others) = x.variable.terms.items() or [(frozenset(), 0.0)]
    found = {factor.fn: factor.args[0] for factor, exponent in product if exponent == 1}
    z, eps = found.pop(Fn.SIGMOID, None), x.constant
    if z and not others and len(product) == 1 + len(found):
        if found == {Fn.EXP: z.scaled(-1)}:  # eᶻ / (1 + eᶻ)
            z = found.pop(Fn.EXP)
        if k < 0 <= eps + k:  # 1 − sigmoid(−z)
            z, k, eps = z.scaled(-1), -k, eps + k
        if not found and eps >= 0:
            return z, k, eps
    raise NoMatchError("the gate is not a multiple of a sigmoid, plus an eps")


def read_logit(x: Expr, m: int, h: int) -> Logit:
    terms, eps = [], []
    for product, coefficient in x.variable.terms.items():
        rest, gain, term_eps = _without_norm(product, m, h)
        projection = sole(rest, Fn.SUM)
        if not projection:
            raise NoMatchError("the logits are not a projection of the normalised streams")
        terms.append(_read_term(projection.args[0], coefficient * gain))
        eps.append(term_eps)
    if not terms:
        raise NoMatchError("the logits do not depend on the streams")
    return Logit(tuple(terms), same(eps, "rms_eps"), x.constant)


def read_rms_norm(x: Expr, h: int) -> tuple[Term, float]:
    """The weight and eps of an RMSNorm of a single stream."""
    if len(x.terms) != 1:
        raise NoMatchError("it is not an RMSNorm")
    ((product, coefficient),) = x.terms.items()
    rest, gain, eps = _without_norm(product, 1, h)
    return _read_term(rest, coefficient * gain), eps


def stream_weights(x: Expr, m: int) -> list[Expr] | None:
    """w, if `x` is Σ_i w[i] · R[i] with weights that do not depend on h."""
    weights: list[dict[Product, float]] = [{} for _ in range(m)]
    for product, coefficient in x.terms.items():
        varying = frozenset(item for item in product if item[0].varies)
        stream = sole(varying, Fn.STREAM)
        if not stream:
            return None
        weights[stream.args[1]][product - varying] = coefficient
    return [Expr(terms) for terms in weights]


def is_projection(x: Expr) -> bool:
    """Whether it has a weighted sum over the width as a factor."""
    sums = (factor for product in x.terms for factor, _ in product if factor.fn is Fn.SUM)
    return any(inner.fn is Fn.WEIGHT for total in sums for inner, _ in total.args[0])


def has_norm_of_one_stream(x: Expr) -> bool:
    groups = (factor for product in x.terms for factor, _ in product if factor.fn is Fn.GROUP)
    insides = (list(group.args[0].variable.terms) for group in groups)
    return any(len(inside) == 1 and _is_sum_of_squares(inside[0]) for inside in insides)


def _is_sum_of_squares(product: Product) -> bool:
    total = sole(product, Fn.SUM)
    return bool(total and sole(total.args[0], Fn.STREAM, 2))


def _read_term(product: Product, coefficient: float) -> Term:
    weights = frozenset(item for item in product if item[0].fn is Fn.WEIGHT and item[1] == 1)
    stream = sole(product - weights, Fn.STREAM)
    if not stream:
        raise NoMatchError("it is not linear in the streams")
    ordered = sorted((factor for factor, _ in weights), key=lambda factor: factor.age)
    return Term(coefficient, stream.args[1], tuple(factor.args[0] for factor in ordered))


def _without_norm(product: Product, m: int, h: int) -> tuple[Product, float, float]:
    """Write the product as rest · gain · (mean(R²) + eps)^-½; return rest, gain and eps."""
    norms = [item for item in product if item[0].fn is Fn.GROUP and item[1] == -0.5]
    if len(norms) != 1:
        raise NoMatchError("the streams are not divided by sqrt(mean(R²) + eps)")
    inside: Expr = norms[0][0].args[0]
    squares = inside.variable.terms
    if len(squares) != m or not all(map(_is_sum_of_squares, squares)):
        raise NoMatchError("the norm is not the root mean square of all the streams")
    factor = m * h * same(list(squares.values()), "the streams' weight in the norm")
    if factor <= 0 or inside.constant < 0:
        raise NoMatchError("the norm has a negative term")
    return product - {norms[0]}, factor**-0.5, inside.constant / factor
