"""Scalar expressions in a normal form, so that spellings of one formula compare equal.

An expression describes one token, and one position h along the width. It is a sum of products
of atoms. Atoms are interned, so equal atoms are the same object.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping
from enum import IntEnum, auto
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

_MAX_PRODUCT_TERMS = 1024
_MAX_EXPONENT = 20


class NoMatchError(Exception):
    """Something is not mHC. The message says why."""


class Fn(IntEnum):
    """The kinds of atom, each with its arguments."""

    INPUT = auto()  # name, index: one value for each token
    STREAM = auto()  # name, index: one value for each token and h
    WEIGHT = auto()  # a constant tensor [H]
    SUM = auto()  # a product of streams and weights, summed over h
    GROUP = auto()  # an expression in brackets, to carry an exponent
    RATIO = auto()  # numerator, denominator
    SIGMOID = auto()  # an expression
    EXP = auto()  # an expression
    LOG = auto()  # an expression
    MAX = auto()  # a set of expressions


class Atom:
    __slots__ = ("__weakref__", "age", "args", "fn", "varies")

    def __init__(self, fn: Fn, args: tuple[Any, ...]) -> None:
        self.fn, self.args, self.age = fn, args, next(_clock)
        self.varies = fn is Fn.STREAM or fn is Fn.WEIGHT  # whether it depends on h


Product = frozenset[tuple[Atom, float]]  # atoms with their exponents
ONE: Product = frozenset()

_clock = itertools.count()
_atoms: WeakValueDictionary[Hashable, Atom] = WeakValueDictionary()


def _intern(fn: Fn, *args: Hashable) -> Atom:
    key = (fn, *args)
    found = _atoms.get(key)
    if found is None:
        found = _atoms[key] = Atom(fn, args)
    return found


class Expr:
    """A sum of products. A term that was multiplied by zero stays: it shows the structure."""

    __slots__ = ("_age", "_hash", "terms")

    def __init__(self, terms: Mapping[Product, float]) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._age: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: "Expr") -> "Expr":
        # c − log s is −log(s / eᶜ), as when Sinkhorn's marginals are not 1.
        for a, b in ((self, other), (other, self)):
            if a.is_number and 0 < abs(a.constant) < _MAX_EXPONENT:
                logarithm, factor = b.multiple_of(Fn.LOG)
                if logarithm and factor == -1:
                    return log(logarithm.args[0].scaled(math.exp(-a.constant))).scaled(-1)
        return total((self, other))

    def __sub__(self, other: "Expr") -> "Expr":
        return self + other.scaled(-1)

    def __mul__(self, other: "Expr") -> "Expr":
        if self is ABSENT or other is ABSENT:
            return ABSENT
        for a, b in ((self, other), (other, self)):
            if b.is_number:
                return a.scaled(b.constant)
        for a, b in ((self, other), (other, self)):
            group, factor = b.multiple_of(Fn.GROUP, -1)
            if group and factor > 0 and not a.varies:
                return _ratio(a, group.args[0] if factor == 1 else group.args[0].scaled(1 / factor))
        if len(self.terms) * len(other.terms) > _MAX_PRODUCT_TERMS:
            raise NoMatchError("its formula is too long")
        terms: dict[Product, float] = {}
        for (p, c), (q, d) in itertools.product(self.terms.items(), other.terms.items()):
            exponents = dict(p)
            for base, exponent in q:
                exponents[base] = exponents.get(base, 0) + exponent
            _accumulate(terms, frozenset(item for item in exponents.items() if item[1]), c * d)
        return Expr(terms)._unbracketed()

    def scaled(self, factor: float) -> "Expr":
        return Expr({p: c * factor for p, c in self.terms.items() if p or factor})

    @property
    def constant(self) -> float:
        return self.terms.get(ONE, 0.0)

    @property
    def variable(self) -> "Expr":
        """All but the constant term."""
        return Expr({p: c for p, c in self.terms.items() if p})

    @property
    def age(self) -> int:
        """That of its newest atom."""
        if self._age is None:
            self._age = max((f.age for product in self.terms for f, _ in product), default=-1)
        return self._age

    @property
    def is_number(self) -> bool:
        return not any(self.terms)

    @property
    def varies(self) -> bool:
        return any(factor.varies for product in self.terms for factor, _ in product)

    def only(self, fn: Fn, exponent: float = 1) -> Atom | None:
        """The atom, if the expression is exactly one atom of this kind to this power."""
        found, factor = self.multiple_of(fn, exponent)
        return found if factor == 1 else None

    def multiple_of(self, fn: Fn, exponent: float = 1) -> tuple[Atom | None, float]:
        """As `only`, with any coefficient."""
        if len(self.terms) != 1:
            return None, 0.0
        ((product, coefficient),) = self.terms.items()
        return sole(product, fn, exponent), coefficient

    def _unbracketed(self) -> "Expr":
        group, factor = self.multiple_of(Fn.GROUP)
        return group.args[0].scaled(factor) if group else self


ABSENT = Expr({})  # a zero that is no weight's value, so its products leave no term


def sole(product: Product, fn: Fn, exponent: float = 1) -> Atom | None:
    """The atom, if the product is exactly one atom of this kind to this power."""
    if len(product) == 1:
        ((factor, power),) = product
        if factor.fn is fn and power == exponent:
            return factor
    return None


def _accumulate(terms: dict[Product, float], product: Product, coefficient: float) -> None:
    value = terms.get(product, 0.0) + coefficient
    if value == 0 and (coefficient or not product):
        terms.pop(product, None)
    else:
        terms[product] = value


def number(value: float) -> Expr:
    if not math.isfinite(value):
        raise NoMatchError("it uses a constant that is NaN or infinite")
    return Expr({ONE: float(value)} if value else {})


def atom(fn: Fn, *args: Hashable, exponent: float = 1) -> Expr:
    return Expr({frozenset([(_intern(fn, *args), exponent)]): 1.0})


def weight(values: Any) -> Expr:
    return Expr({frozenset([(Atom(Fn.WEIGHT, (values,)), 1)]): 1.0})


def total(expressions: Iterable[Expr]) -> Expr:
    terms: dict[Product, float] = {}
    for expression in expressions:
        for product, coefficient in expression.terms.items():
            _accumulate(terms, product, coefficient)
    return Expr(terms)


def _per_token(x: Expr) -> Expr:
    if x.varies:
        raise NoMatchError("it applies a non-linear function to the streams")
    return x


def _ratio(numerator: Expr, denominator: Expr) -> Expr:
    """Repeated divisions nest, oldest divisor first, which keeps Sinkhorn's rounds readable."""
    inner = numerator.only(Fn.RATIO)
    if inner and inner.args[1].age > denominator.age:
        return atom(Fn.RATIO, _ratio(inner.args[0], denominator), inner.args[1])
    return atom(Fn.RATIO, numerator, denominator)


def power(x: Expr, exponent: float) -> Expr:
    if exponent in (1, 2):
        return x if exponent == 1 else x * x
    if len(_per_token(x).terms) == 1:
        ((product, coefficient),) = x.terms.items()
        # (a²)^½ is not a, so only bracketed factors, whose exponents are never even, distribute.
        if coefficient > 0 and all(f.fn is Fn.GROUP and e % 2 for f, e in product):
            raised = frozenset((f, e * exponent) for f, e in product)
            return Expr({raised: coefficient**exponent})._unbracketed()
    if exponent == -1 and x.constant == 1 and (e := x.variable.only(Fn.EXP)):
        return sigmoid(e.args[0].scaled(-1))
    return atom(Fn.GROUP, x, exponent=exponent)


def sigmoid(x: Expr) -> Expr:
    return atom(Fn.SIGMOID, _per_token(x))


def log(x: Expr) -> Expr:
    return atom(Fn.LOG, _per_token(x))


def absolute(x: Expr) -> Expr:
    if not _is_positive(x):
        raise NoMatchError("it takes the magnitude of what may be negative")
    return x


@lru_cache(maxsize=4096)  # each round of Sinkhorn asks about the one before
def _is_positive(x: Expr) -> bool:
    return all(c >= 0 for c in x.terms.values()) and all(
        f.fn in (Fn.EXP, Fn.SIGMOID) or (f.fn is Fn.RATIO and all(map(_is_positive, f.args)))
        for product in x.terms
        for f, _ in product
    )


def maximum(expressions: Iterable[Expr]) -> Expr:
    return atom(Fn.MAX, frozenset(map(_per_token, expressions)))


def exp(x: Expr) -> Expr:
    """exp(a − log b) becomes exp(a) / b, which gives the log domain the same normal form."""
    logarithm, factor = x.multiple_of(Fn.LOG)
    if logarithm:
        return power(logarithm.args[0], factor)
    rest = dict(_per_token(x).terms)
    logs = [(f, p) for p, c in rest.items() if c == -1 and (f := sole(p, Fn.LOG))]
    for _, product in logs:
        del rest[product]
    result = atom(Fn.EXP, Expr(rest))
    for divisor, _ in sorted(logs, key=lambda item: item[0].age):
        result = atom(Fn.RATIO, result, divisor.args[0])
    return result


def sum_over_width(x: Expr) -> Expr:
    terms: dict[Product, float] = {}
    for product, coefficient in x.terms.items():
        summed = frozenset(item for item in product if item[0].varies)
        outside = product - summed
        if not summed or any(factor.fn is not Fn.GROUP for factor, _ in outside):
            raise NoMatchError("it sums something other than the streams over the width")
        _accumulate(terms, outside | {(_intern(Fn.SUM, summed), 1)}, coefficient)
    return Expr(terms)
