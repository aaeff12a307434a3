"""What one element of a tensor is, for one token and one position h along the width.

It is a polynomial in the streams at h, in stored vectors at h, and in cells of the tape, which
hold all that is not linear. So spellings of one sum over the streams compare equal.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from enum import IntEnum, auto
from typing import NamedTuple

_MAX_PRODUCT_TERMS = 1024


class NoMatchError(Exception):
    """Something is not a hyper-connection. The message says why."""


class AxesError(NoMatchError):
    """A refusal whose cause may be a wrong guess of which axes are the streams and the width."""


class Source(IntEnum):
    """What a factor that varies with the token and with h stands for."""

    STREAM = auto()
    LESS_OWN_MEAN = auto()  # a stream less its mean over the width
    LESS_MEAN = auto()  # a stream less the mean of all the streams
    SUBLAYER = auto()  # the sublayer's output


Stream = tuple[Source, int]


class Term(NamedTuple):
    """A product, with each kind of factor in sorted order."""

    cells: tuple[int, ...] = ()
    streams: tuple[Stream, ...] = ()
    weights: tuple[int, ...] = ()  # numbers of stored vectors [H]
    summed: bool = False  # whether the product of its streams and weights is summed over h

    @property
    def varies(self) -> bool:
        """Whether it depends on h."""
        return not self.summed and bool(self.streams or self.weights)


ONE = Term()


class Expr:
    """A sum of terms, each with its coefficient. `cell` is the tape's cell if it is just that."""

    __slots__ = ("cell", "terms")

    def __init__(self, terms: Mapping[Term, float], cell: int = -1) -> None:
        self.terms, self.cell = terms, cell

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: "Expr") -> "Expr":
        return total((self, other)) if self.terms and other.terms else self if self.terms else other

    def __mul__(self, other: "Expr") -> "Expr":
        for a, b in ((self, other), (other, self)):
            if b.is_number:
                return a.scaled(b.constant)
        if len(self.terms) * len(other.terms) > _MAX_PRODUCT_TERMS:
            raise NoMatchError("its formula is too long")
        terms: dict[Term, float] = {}
        for (p, c), (q, d) in itertools.product(self.terms.items(), other.terms.items()):
            if (p.summed and (q.streams or q.weights)) or (q.summed and (p.streams or p.weights)):
                raise NoMatchError("it joins the streams and their sums in one tensor")
            cells, weights = tuple(sorted(p.cells + q.cells)), tuple(sorted(p.weights + q.weights))
            term = Term(cells, tuple(sorted(p.streams + q.streams)), weights, p.summed or q.summed)
            terms[term] = terms.get(term, 0.0) + c * d
        return Expr(terms)

    def scaled(self, factor: float) -> "Expr":
        """This times a number."""
        if factor == 1:
            return self
        return Expr({term: c * factor for term, c in self.terms.items() if factor})

    @property
    def constant(self) -> float:
        """The term that is only a number."""
        return self.terms.get(ONE, 0.0)

    @property
    def variable(self) -> "Expr":
        """All but the constant term."""
        return Expr({term: c for term, c in self.terms.items() if term != ONE})

    @property
    def is_number(self) -> bool:
        """Whether it has no factor at all."""
        return self.cell < 0 and len(self.terms) == (ONE in self.terms)

    @property
    def is_sum(self) -> bool:
        """Whether it has sums over h, which are not on the tape yet."""
        return self.cell < 0 and any(term.summed for term in self.terms)

    @property
    def varies(self) -> bool:
        """Whether it depends on h."""
        return self.cell < 0 and any(term.varies for term in self.terms)


def number(value: float) -> Expr:
    """A constant of the formula."""
    if not math.isfinite(value):
        raise NoMatchError("it uses a constant that is NaN or infinite")
    return Expr({ONE: float(value)} if value else {})


def of_cell(cell: int) -> Expr:
    """The value of one cell of the tape."""
    return Expr({Term((cell,)): 1.0}, cell)


def of_stream(source: Source, index: int = 0) -> Expr:
    """The value of one stream at h."""
    return Expr({Term(streams=((source, index),)): 1.0})


def total(expressions: Iterable[Expr]) -> Expr:
    """The sum."""
    terms: dict[Term, float] = {}
    for expression in expressions:
        for term, coefficient in expression.terms.items():
            terms[term] = terms.get(term, 0.0) + coefficient
    return Expr({term: coefficient for term, coefficient in terms.items() if coefficient})


def coefficients(x: Expr, streams: Iterable[Stream]) -> tuple[list[Expr], Expr]:
    """w and the rest, where `x` is Σ w[i] · streams[i] + rest, and no w depends on h."""
    found: dict[tuple[Stream, ...], dict[Term, float]] = {(stream,): {} for stream in streams}
    rest = {}
    for term, coefficient in x.terms.items():
        if term.streams in found and not term.weights and not term.summed:
            found[term.streams][Term(term.cells)] = coefficient
        else:
            rest[term] = coefficient
    return [_simplified(terms) for terms in found.values()], Expr(rest)


def _simplified(terms: dict[Term, float]) -> Expr:
    if len(terms) == 1:
        ((term, coefficient),) = terms.items()
        if len(term.cells) == 1 and coefficient == 1:
            return of_cell(term.cells[0])
    return Expr(terms)
