"""Restates what torch knows about its own symbols as sympy relations between named axes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
from torch.export import ExportedProgram

from mhc_export.sizes.contract import Relation
from mhc_export.sizes.terms import Term, operation
from mhc_export.torch_internals.symbolic import FloorDiv
from mhc_export.trace import shapes
from mhc_export.trace.loaded import Axes


def symbol(axis: str) -> Any:
    """Return the sympy symbol that stands for the size of `axis`."""
    return sympy.Symbol(axis, integer=True, nonnegative=True)


def symbols_by_axes(program: ExportedProgram, axes: Sequence[Axes]) -> dict[Any, Any]:
    """Solve for each of torch's symbols in terms of the axes.

    The size of an axis is a symbol, or is linear in one, such as 2·s + 1.
    """
    solved: dict[Any, Any] = {}
    for axis, size in sorted(shapes.named_axes(program, axes), key=lambda a: not a[1].is_Symbol):
        unknown = size.free_symbols - solved.keys()
        if len(unknown) == 1:
            (free,) = unknown
            offset, term = size.as_independent(free, as_Add=True)
            solved[free] = FloorDiv(symbol(axis) - offset.xreplace(solved), term.coeff(free))
    return solved


def in_axes(program: ExportedProgram, axes: Sequence[Axes], claims: Iterable[Any]) -> list[Any]:
    """Restate `claims` about torch's symbols as relations between axes, and add the axes' ties."""
    env, solved = shapes.shape_env(program), symbols_by_axes(program, axes)
    sizes = [(symbol(axis), size) for axis, size in shapes.named_axes(program, axes)]
    relations = [sympy.Eq(*pair) for pair in sizes] + [env.replace(c) for c in claims if env]
    restated = (sympy.sympify(relation).xreplace(solved) for relation in relations)
    known = {axis for axis, _ in sizes}
    # What is left with another symbol depends on values, not on shapes.
    return list(dict.fromkeys(r for r in restated if r.free_symbols and r.free_symbols <= known))


def fails_at(relation: Any, sizes: Mapping[str, int]) -> bool:
    """Return whether `sizes` make `relation` false, whatever the other axes are."""
    try:
        values = {symbol(axis): sympy.Integer(size) for axis, size in sizes.items()}
        return sympy.sympify(relation.xreplace(values)) is sympy.false
    except ZeroDivisionError:
        return True


def stored_form(relation: Any) -> Relation:
    """Return `relation` as a file keeps it. Raises ValueError if no term can express it."""
    return Relation(text_of(relation), _term(relation))


def text_of(relation: Any) -> str:
    """Return a relation as users see it, in the report and in the name of its guard."""
    if isinstance(relation, sympy.Or):
        return " or ".join(sorted(map(text_of, relation.args)))
    sign = getattr(relation, "rel_op", None)
    return f"{relation.lhs} {sign} {relation.rhs}" if sign else str(relation)


def _term(value: Any) -> Term:
    kind = type(value).__name__
    if value.is_Symbol:
        return value.name
    if value.is_Number:
        return int(value) if value.is_Integer else float(value)
    if kind in ("Pow", "PowByNatural") and value.args[1].is_Integer and value.args[1] > 0:
        return "mul", *[_term(value.args[0])] * int(value.args[1])
    return operation(kind), *map(_term, value.args)
