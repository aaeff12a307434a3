"""Times contenders in turns, so that a change in the machine's load reaches them all."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

# Runs the work so many times, and returns when it is done.
Repeat = Callable[[int], None]

_ROUNDS = 7
_NAP_SECONDS, _MOST_NAPS = 0.005, 60


@dataclass(frozen=True)
class Timing:
    """The microseconds that one run took: the median of the rounds, and their extremes."""

    median: float
    fastest: float
    slowest: float


def interleaved(contenders: Mapping[str, Repeat], seconds: float) -> dict[str, Timing]:
    """Time each contender for about `seconds` in all, and at least once in each round."""
    counts = {name: _count(repeat, seconds / _ROUNDS) for name, repeat in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, repeat in contenders.items():
            _settle()
            if counts[name] > 1:
                repeat(counts[name] // 2)  # wakes its threads and fills the caches
            samples[name].append(1e6 * _seconds(repeat, counts[name]) / counts[name])
    return {name: Timing(statistics.median(s), min(s), max(s)) for name, s in samples.items()}


def _seconds(repeat: Repeat, count: int) -> float:
    start = time.perf_counter()
    repeat(count)
    return time.perf_counter() - start


def _count(repeat: Repeat, seconds: float) -> int:
    """Return how many runs take `seconds`, once compilation and first allocations are over."""
    repeat(2)
    _settle()
    count = 1
    while (taken := _seconds(repeat, count)) < seconds / 2:
        count *= 4
    return math.ceil(count * seconds / taken)


def _settle() -> None:
    """Wait until the last contender's threads stop spinning: they would slow the next one."""
    for _ in range(_MOST_NAPS):
        used = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - used < _NAP_SECONDS / 10:
            return
