"""Decides whether a relation between sizes holds throughout the ranges of its axes.

torch records conditions such as `(seq + -seq % 8) % 8 == 0`, which no size breaks. Those that are
proved here need no guard, and are not shown to the user. An unproved one is merely kept.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import sympy

from mhc_export.options import Range
from mhc_export.torch_internals.symbolic import ValueRanges, bound_sympy
from mhc_export.trace.valid_sizes.relations import symbol

Ranges = Mapping[str, Range]

_LARGEST = 1 << 60  # torch writes "to the end" as a size above this
_LONGEST_PERIOD = 128
_DIVISIONS = ("FloorDiv", "CleanDiv", "Mod", "PythonMod")


def always(relation: Any, ranges: Ranges) -> bool:
    """Return True only if `relation` holds at all sizes in `ranges`."""
    return _evident(relation, ranges) or any(
        all(_evident(*case) for case in _cases(relation, ranges, free.name))
        for free in sorted(relation.free_symbols, key=str)
    )


def never(relation: Any, ranges: Ranges) -> bool:
    """Return True only if `relation` holds at no size in `ranges`."""
    return _truth(relation, ranges).upper is sympy.false


def _evident(relation: Any, ranges: Ranges) -> bool:
    """Return whether interval arithmetic proves `relation`, once minima and maxima are settled."""

    def settled(term: Any) -> Any:
        sign = 1 if _kind(term) == "Max" else -1
        wins = (a for a in term.args if all(holds(sign * (a - b) >= 0) for b in term.args))
        return next(wins, term)

    def holds(claim: Any) -> bool:
        return _truth(claim, ranges).lower is sympy.true

    relation = relation.replace(lambda term: _kind(term) in ("Min", "Max"), settled)
    relation = relation.replace(_divides_by_number, _whole_parts_removed)
    return holds(relation) or (
        relation.is_Relational
        and holds(relation.func(sympy.factor_terms(sympy.expand(relation.lhs - relation.rhs)), 0))
    )


def _cases(relation: Any, ranges: Ranges, axis: str) -> Iterator[tuple[Any, Ranges]]:
    """Split a proof into cases: by the remainders of `axis`, or else at each of its thresholds."""
    size, (lower, upper) = symbol(axis), ranges[axis]
    terms = {term for term in sympy.preorder_traversal(relation) if term.has(size)}
    period = math.lcm(*(int(term.args[1]) for term in terms if _divides_by_number(term)))
    if 1 < period <= _LONGEST_PERIOD:
        for first in range(
            lower, lower + period if upper is None else min(lower + period, upper + 1)
        ):
            steps = Range(0, None if upper is None else (upper - first) // period)
            yield relation.xreplace({size: period * size + first}), {**ranges, axis: steps}
        return
    numbers = {a for t in terms if _kind(t) in ("Min", "Max") for a in t.args if a.is_Integer}
    cuts = sorted(int(number) for number in numbers if ranges[axis].holds(int(number)))
    for start, stop in zip([lower, *cuts], [*cuts, upper], strict=True):
        yield relation, {**ranges, axis: Range(start, stop)}


def _kind(term: Any) -> str:
    return type(term).__name__


def _divides_by_number(term: Any) -> bool:
    return _kind(term) in _DIVISIONS and term.args[1].is_Integer and bool(term.args[1] > 0)


def _whole_parts_removed(term: Any) -> Any:
    """Simplify a division: (8n + 3) // 8 becomes n, and (8n + 3) % 8 becomes 3."""
    dividend, divisor = term.args
    rest, multiples = sympy.expand(dividend).as_coeff_Add()
    quotient = sympy.expand(multiples / divisor)
    if not (quotient.is_integer and rest.is_Integer):
        return term
    return rest % divisor if _kind(term).endswith("Mod") else quotient + rest // divisor


def _truth(relation: Any, ranges: Ranges) -> Any:
    """Return the interval of truth values that `relation` may take."""
    bounds = {
        symbol(axis): ValueRanges(lower, _LARGEST if upper is None else upper)
        for axis, (lower, upper) in ranges.items()
    }
    return bound_sympy(sympy.sympify(relation), bounds)
