"""Rolls the repeated rounds of a traced formula back into loops."""

from collections.abc import Sequence
from typing import NamedTuple

from mhc_export.gates.program import Code, Step

_LONGEST_ROUND = 96  # steps
_FEWEST_ROUNDS = 3


class _Loop(NamedTuple):
    period: int  # steps in a round
    rounds: int
    carried: list[int]  # the steps before the loop that each round replaces, a period later


def rolled(steps: Sequence[Step], results: Sequence[int]) -> tuple[list[Step], list[int]]:
    """Return equivalent steps that use loops, and the new numbers of the `results`."""
    last_use = list(range(len(steps)))
    for number, step in enumerate(steps):
        for argument in step.args:
            last_use[argument] = number
    for result in results:
        last_use[result] = len(steps)

    done: list[Step] = []
    places: dict[int, int] = {}

    def copy(step: Step, places: dict[int, int]) -> int:
        done.append(step._replace(args=tuple(places[argument] for argument in step.args)))
        return len(done) - 1

    start = 0
    while start < len(steps):
        loop = _loop_at(steps, start, last_use)
        if not loop:
            places[start] = copy(steps[start], places)
            start += 1
            continue
        period, rounds, carried = loop
        carries = {one: copy(Step(Code.CARRY, steps[one].shape, (one,)), places) for one in carried}
        inside = places | carries
        for number in range(start, start + period):
            inside[number] = copy(steps[number], inside)
        copy(Step(Code.REPEAT, (), tuple(one + period for one in carried), (rounds,)), inside)
        places |= {one + rounds * period: carry for one, carry in carries.items()}
        start += rounds * period
    return done, [places[result] for result in results]


def _loop_at(steps: Sequence[Step], start: int, last_use: Sequence[int]) -> _Loop | None:
    """Find the loop with the shortest round that begins at step `start`, if there is one."""
    for period in range(1, min(_LONGEST_ROUND, (len(steps) - start) // _FEWEST_ROUNDS) + 1):
        end = start
        while end + period < len(steps) and _repeats(steps, start, period, end):
            end += 1
        rounds = (end - start) // period + 1
        if rounds < _FEWEST_ROUNDS:
            continue
        pairs = {
            (a, b)
            for number in range(start, start + period)
            for a, b in zip(steps[number].args, steps[number + period].args, strict=True)
        }
        carried = sorted(a for a, b in pairs if a < start <= b)
        if not carried or any((a, a) in pairs for a in carried):
            continue
        if any(steps[one].shape != steps[one + period].shape for one in carried):
            continue
        # Only the carried values outlive a loop. Rounds whose other values are used stay outside.
        for count in range(rounds, _FEWEST_ROUNDS - 1, -1):
            stop = start + count * period
            if all(last_use[n] < stop or n - count * period in carried for n in range(start, stop)):
                return _Loop(period, count, carried)
    return None


def _repeats(steps: Sequence[Step], start: int, period: int, number: int) -> bool:
    """Whether the next round has this step again, on its own values or the same constants."""
    step, again = steps[number], steps[number + period]
    if step._replace(args=len(step.args)) != again._replace(args=len(again.args)):  # type: ignore[arg-type]
        return False
    previous_round = number - (number - start) % period - period
    return all(
        a == b < start or (b == a + period and a >= previous_round)
        for a, b in zip(step.args, again.args, strict=True)
    )
