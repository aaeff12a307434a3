"""Turns the times of a sweep into the rules by which a library chooses its schedules."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from mhc_export.codegen.cuda_candidates import AUTO, Rule, Shape, Single
from mhc_export.spec import Spec
from mhc_export.tuning.sweep import Findings, Schedule, name_of

# A smaller gain than this may be noise, and is not worth leaving the better-tried schedule.
_LEAST_GAIN = 0.03


def winner(found: Findings, tokens: int, schedules: Sequence[Schedule], early: bool) -> Schedule:
    """Choose the fastest schedule behind a GEMM that never failed. `early` admits early reads."""
    times = found.behind_gemm.get(tokens, {})
    best: Schedule = AUTO
    to_beat = times.get(AUTO, -math.inf) * (1 - _LEAST_GAIN)
    for schedule in schedules:
        name = name_of(schedule)
        allowed = early or not (isinstance(schedule, Shape) and schedule.early)
        if allowed and found.passed(name) and times.get(name, math.inf) < to_beat:
            best, to_beat = schedule, times[name]
    return best


def rules_for(spec: Spec, found: Findings, schedules: Sequence[Schedule]) -> Iterator[Rule]:
    """Yield rules that give each winner the lengths up to the geometric middle to the next one.

    A winner with early weights is followed by the best for calls whose weights are not constant.
    """
    timed = sorted(found.behind_gemm)
    ends = {low: math.isqrt(low * high) for low, high in pairwise(timed)}

    def winners(tokens: int) -> tuple[Schedule, ...]:
        both = (winner(found, tokens, schedules, early) for early in (True, False))
        return tuple(dict.fromkeys(both))

    for chosen, counts in groupby(timed, winners):
        last = max(counts)
        # If longer calls did not fit in memory, a kernel for decoding must not get them.
        end = ends.get(last, last if any(isinstance(s, Single) for s in chosen) else None)
        yield from (Rule(spec, end, schedule) for schedule in chosen)
