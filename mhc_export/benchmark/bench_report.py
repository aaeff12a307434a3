"""What `bench` found."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

from mhc_export.benchmark import LIMIT, OURS, Peer, Through
from mhc_export.benchmark.timing import Timing
from mhc_export.runtimes import Backend


@dataclass(frozen=True)
class Cell:
    """One workload at one size and number of tokens."""

    workload: str
    size: str
    tokens: int
    microseconds: Mapping[str, Timing]  # by contender
    speedups: Mapping[str, float] = field(init=False)  # each peer's median time over ours

    def __post_init__(self) -> None:
        ours = self.microseconds[OURS].median
        ratios = {name: t.median / ours for name, t in self.microseconds.items() if name != OURS}
        object.__setattr__(self, "speedups", ratios)


@dataclass(frozen=True)
class Summary:
    """A peer's time over ours, across one workload's cells."""

    workload: str
    peer: str
    geometric_mean: float
    least: float
    most: float


@dataclass(frozen=True)
class BenchReport:
    """Every cell that was timed, and on what."""

    backend: Backend
    through: Through
    processor: str
    threads: int
    versions: Mapping[str, str]
    cells: tuple[Cell, ...]
    skipped: Mapping[str, str]  # why a peer is missing from some cells
    summaries: tuple[Summary, ...] = field(init=False)

    def __post_init__(self) -> None:
        groups: dict[tuple[str, str], list[float]] = {}
        for cell in self.cells:
            for peer, ratio in cell.speedups.items():
                groups.setdefault((cell.workload, peer), []).append(ratio)
            if {Peer.COPY, Peer.FMA} <= cell.speedups.keys():
                share = max(cell.speedups[Peer.COPY], cell.speedups[Peer.FMA])
                groups.setdefault((cell.workload, LIMIT), []).append(share)
        summaries = (
            Summary(*key, statistics.geometric_mean(ratios), min(ratios), max(ratios))
            for key, ratios in groups.items()
        )
        object.__setattr__(self, "summaries", tuple(summaries))
