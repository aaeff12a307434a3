"""Turns the relations of a trace into a contract: tight ranges, and as few relations as can be."""

import bisect
from collections.abc import Iterable, Sequence
from typing import Any

import sympy

from mhc_export.options import Range
from mhc_export.progress import log
from mhc_export.sizes.contract import Contract, Sizes
from mhc_export.trace.valid_sizes.proofs import Ranges, always, never
from mhc_export.trace.valid_sizes.relations import fails_at, stored_form, symbol, text_of

_LISTED = 256  # ranges up to this long are gone through size by size
_FAR = 1 << 31  # an upper limit is looked for below this


def contract_from(ranges: Ranges, relations: Iterable[Any], example: Sizes) -> Contract:
    """Return the tightest ranges that `relations` allow, and the relations that still matter."""
    relations = [r for r in dict.fromkeys(relations) if r is not sympy.true]
    ranges = {axis: _tightened(axis, ranges[axis], relations, example[axis]) for axis in ranges}
    kept = []
    for relation in (r for r in relations if not _implied(r, ranges)):
        try:
            kept.append(stored_form(relation))
        except ValueError:
            log.warning("%s cannot be checked in ONNX, so its axes are fixed.", text_of(relation))
            names = (free.name for free in relation.free_symbols)
            ranges |= {axis: Range(example[axis], example[axis]) for axis in names}
    return Contract(ranges, tuple(kept), example)


def _tightened(axis: str, limit: Range, relations: Sequence[Any], traced: int) -> Range:
    """Narrow the range of one axis by its own relations. The `traced` size stays inside it."""
    own = [r for r in relations if r.free_symbols == {symbol(axis)}]

    def none_in(sizes: Range) -> bool:
        return any(never(relation, {axis: sizes}) for relation in own)

    lower, upper = limit
    while lower < traced and any(fails_at(relation, {axis: lower}) for relation in own):
        lower += 1
    candidates = range(traced, _FAR if upper is None else upper)
    if candidates and none_in(Range(candidates.stop, upper)):
        index = bisect.bisect_left(candidates, True, key=lambda n: none_in(Range(n + 1, upper)))
        upper = candidates[index]
    return Range(lower, upper)


def _implied(relation: Any, ranges: Ranges) -> bool:
    """Return True only if `relation` holds throughout `ranges`, and so needs no guard."""
    if always(relation, ranges):
        return True
    axis, *others = (free.name for free in relation.free_symbols)
    lower, upper = ranges[axis]
    if others:
        return False
    if upper is not None and upper - lower <= _LISTED:
        return not any(fails_at(relation, {axis: size}) for size in range(lower, upper + 1))
    # Such as `seq == 1 or seq > 1`.
    return not fails_at(relation, {axis: lower}) and always(
        relation, {axis: Range(lower + 1, upper)}
    )
