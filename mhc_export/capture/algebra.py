"""Represents one element of a tensor as a polynomial, for one token and one position h of H.

The factors are the streams at h, stored vectors at h, and cells of the tape (`gates/tape.py`),
which hold all that is not linear. Different spellings of one sum over the streams so compare equal.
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
    """Says what a factor that varies with both the token and h stands for."""

    STREAM = auto()
    LESS_OWN_MEAN = auto()  # a stream less its mean over the width
    LESS_MEAN = auto()  # a stream less the mean of all the streams
    SUBLAYER = auto()  # the sublayer's output


Stream = tuple[Source, int]


class Term(NamedTuple):
    """A product of factors. Each kind of factor is sorted, so that equal products compare equal."""

    cells: tuple[int, ...] = ()
    streams: tuple[Stream, ...] = ()
    weights: tuple[int, ...] = ()  # numbers of stored vectors [H]
    summed: bool = False  # whether the product of its streams and weights is summed over h

    @property
    def varies(self) -> bool:
        """Whether the term depends on h."""
        return not self.summed and bool(self.streams or self.weights)


ONE = Term()


class Expr:
    """A sum of terms, each with its coefficient.

    If the sum is exactly one cell of the tape, `cell` is that cell's number. Otherwise it is -1.
    """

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
        """Multiply the expression by a number."""
        if factor == 1:
            return self
        return Expr({term: c * factor for term, c in self.terms.items() if factor})

    @property
    def constant(self) -> float:
        """The term that is only a number."""
        return self.terms.get(ONE, 0.0)

    @property
    def variable(self) -> "Expr":
        """The expression without its constant term."""
        return Expr({term: c for term, c in self.terms.items() if term != ONE})

    @property
    def is_number(self) -> bool:
        """Whether the expression is a plain number."""
        return self.cell < 0 and len(self.terms) == (ONE in self.terms)

    @property
    def is_sum(self) -> bool:
        """Whether the expression holds sums over h that are not on the tape yet."""
        return self.cell < 0 and any(term.summed for term in self.terms)

    @property
    def varies(self) -> bool:
        """Whether the expression depends on h."""
        return self.cell < 0 and any(term.varies for term in self.terms)


def number(value: float) -> Expr:
    """Make an expression of a constant. A constant that is not finite refuses the match."""
    if not math.isfinite(value):
        raise NoMatchError("it uses a constant that is NaN or infinite")
    return Expr({ONE: float(value)} if value else {})


def of_cell(cell: int) -> Expr:
    """Make an expression of one cell of the tape."""
    return Expr({Term((cell,)): 1.0}, cell)


def of_stream(source: Source, index: int = 0) -> Expr:
    """Make an expression of one stream's value at h."""
    return Expr({Term(streams=((source, index),)): 1.0})


def total(expressions: Iterable[Expr]) -> Expr:
    """Add expressions, and drop the terms that cancel."""
    terms: dict[Term, float] = {}
    for expression in expressions:
        for term, coefficient in expression.terms.items():
            terms[term] = terms.get(term, 0.0) + coefficient
    return Expr({term: coefficient for term, coefficient in terms.items() if coefficient})


def coefficients(x: Expr, streams: Iterable[Stream]) -> tuple[list[Expr], Expr]:
    """Split `x` into Σ w[i] · streams[i] + rest, where no w depends on h. Return w and rest."""
    found: dict[tuple[Stream, ...], dict[Term, float]] = {(stream,): {} for stream in streams}
    rest = {}
    for term, coefficient in x.terms.items():
        if term.streams in found and not term.weights and not term.summed:
            found[term.streams][Term(term.cells)] = coefficient
        else:
            rest[term] = coefficient
    return [_simplified(terms) for terms in found.values()], Expr(rest)


def _simplified(terms: dict[Term, float]) -> Expr:
    """Make an expression of these terms, marked as a cell if it is exactly one."""
    if len(terms) == 1:
        ((term, coefficient),) = terms.items()
        if len(term.cells) == 1 and coefficient == 1:
            return of_cell(term.cells[0])
    return Expr(terms)
