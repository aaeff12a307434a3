"""Chooses the input sizes at which a whole model is checked, within a budget.

The budget counts work, not seconds, so the same model is always checked at the same sizes.
"""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from mhc_export.onnx import ranges
from mhc_export.onnx.conditions import conditions_of
from mhc_export.onnx.guards import describe
from mhc_export.onnx.limits import Limits, Point, doubtful, limits
from mhc_export.options import Range
from mhc_export.parity.graph_sizes import GraphSizes, Sizes
from mhc_export.trace.loaded import named_sizes
from mhc_export.trace.tracing import Traced

_SHORT = (2, 5, 3, 7)  # by axis, so that they differ
_LONG = 131  # always run, memory permitting: odd, and past two chunks of 64 tokens
_MOST_BATCH = 19
_SEARCHED = 1024  # how far from a wanted size to look for a valid one
_SAMPLED = 32  # how many of those to draw inputs for

# In multiply-adds: what export may spend, and what each run costs before its first token.
_BUDGET, _BUDGET_PER_NODE, _BUDGET_PER_WEIGHT = 10**9, 16 * 10**6, 16
_RUN_PER_NODE, _RUN_PER_WEIGHT = 15 * 10**5, 4
# In elements: export's largest tensor is a share of the weights, between these limits.
_LEAST_MEMORY, _MOST_MEMORY, _WEIGHTS_SHARE = 1 << 24, 1 << 27, 256


@dataclass(frozen=True)
class Effort:
    """How far a check goes."""

    work: int  # times export's budget
    memory: int  # times export's largest tensor
    reach: int  # the length to try where the graph suggests none that is longer
    around: tuple[int, ...]  # the offsets from each edge
    draws: int  # of random sizes
    most_runs: int  # at edges


EXPORT = Effort(work=1, memory=1, reach=259, around=(1, 0), draws=2, most_runs=10)
VERIFY = Effort(work=64, memory=4, reach=2113, around=(1, 0, -1), draws=6, most_runs=36)


@dataclass(frozen=True)
class Probes:
    """The sizes to run."""

    basic: list[Sizes]  # whatever they cost; the first is short
    further: list[Sizes]
    unreached: dict[str, int]  # for each axis, the nearest edge beyond the budget


def probe_sizes(
    traced: Traced, valid: Limits, added: Sequence[Point], graph: GraphSizes, effort: Effort
) -> Probes:
    """The basic sizes, then the longest affordable, both sides of each edge, and random ones.

    An edge is a length at which the graph's behaviour changes: a window, a chunk, a top-k, or the
    end of the valid range, as set by a table of positions.
    """
    search, budget = Search(traced, valid), _Budget(traced, graph, effort)
    short, basic = search.short, search.basic(added)
    if not basic:
        return Probes([], [], {})
    found = list(basic)
    edges = {axis: set[int]() for axis in short} | graph.edges(short)
    for axis, (_, upper) in valid.ranges.items():
        edges[axis] = {edge for edge in edges[axis] if not upper or edge < upper}
        edges[axis] |= {upper} if upper else set()

    def take(wanted: Sizes, share: float) -> bool:
        """Asks twice, since finding valid sizes draws inputs, which may not fit in memory."""
        if not budget.allows(wanted, share):
            return False
        sizes = search.nearest(wanted)
        if sizes not in found:
            if not (search.allows(sizes) and budget.allows(sizes, share)):
                return False
            found.append(sizes)
            budget.spend(sizes)
        return True

    lengths = [axis for axis in short if axis != "batch" or edges[axis]]
    for axis in lengths:
        target = max(effort.reach, max(edges[axis], default=0) * 5 // 4 + 1)
        length = min(target, valid.ranges[axis].upper or target)
        while length > short[axis]:
            share = 1 / (1 + len(lengths)) if length > _LONG else float("inf")
            # A batch of one has no padding, which a little more length does not make up for.
            others = (short,) if _LONG < length <= 2 * _LONG else (short, search.least)
            if any(take(rest | {axis: length}, share) for rest in others):
                break
            length = max(length * 4 // 5, _LONG * (length > _LONG))
    longest = {axis: max(sizes[axis] for sizes in found) for axis in short}

    sides = [
        (axis, edge + offset)
        for edge, axis in sorted(((e, axis) for axis in lengths for e in edges[axis]), reverse=True)
        for offset in effort.around
        if edge + offset < longest[axis]
    ]
    most = len(found) + effort.most_runs
    for axis, length in sides:
        if len(found) < most:
            take(short | {axis: length}, 1 / 2)
    draw = random.Random(0)
    for _ in range(effort.draws):
        tops = {axis: longest[axis] if axis in lengths else _MOST_BATCH for axis in short}
        take({axis: round(max(top, 1) ** draw.uniform(0.3, 0.8)) for axis, top in tops.items()}, 1)
    if "batch" in short.keys() - lengths:  # what is called a batch may be a sequence
        take(short | {"batch": _LONG}, 1)
    longest = {axis: max(sizes[axis] for sizes in found) for axis in short}

    beyond = {axis: [edge for edge in edges[axis] if edge > longest[axis]] for axis in short}
    unreached = {axis: min(rest) for axis, rest in beyond.items() if rest}
    return Probes(basic, sorted(found[len(basic) :], key=graph.cost), unreached)


def claimed_limits(traced: Traced, model: ir.Model) -> tuple[Limits, list[Point]]:
    """The sizes that the file `model` says it takes, and those of them beyond the trace.

    Translating may add conditions to `traced`, so call this after it.
    """
    conditions, claimed = conditions_of(traced), ranges.read(model)
    guards = {node.name for node in model.graph if (node.name or "").startswith(ranges.MARK)}
    inputs = (value for value in model.graph.inputs if not value.is_initializer())
    for axes, value in zip(traced.axes, inputs, strict=True):
        for axis, size in zip(axes, value.shape or (), strict=False):
            if isinstance(axis, str) and isinstance(size, int):
                claimed[axis] = Range(size, size)
    for axis, size in conditions.traced_sizes.items():
        if f"{ranges.MARK} {axis} == {size}" in guards:
            claimed[axis] = Range(size, size)

    def is_added(axis: str, size: int) -> bool:
        broken = {f"{ranges.MARK} {describe(r)}" for r in conditions.broken_by({axis: size})}
        return claimed.get(axis, Range(0)).holds(size) and not broken & guards

    added = [point for point in doubtful(traced.ranges, conditions) if is_added(*point)]
    valid = limits(traced.ranges, conditions, added)
    known = {axis: claimed.get(axis, limit) for axis, limit in valid.ranges.items()}
    return Limits(known, valid.conditions), added


class _Budget:
    """What is left to spend. A run may take a `share` of it."""

    def __init__(self, traced: Traced, graph: GraphSizes, effort: Effort) -> None:
        nodes = len(traced.program.graph.nodes)
        weights = sum(tensor.numel() for tensor in traced.program.state_dict.values())
        self.graph, self.each_run = graph, nodes * _RUN_PER_NODE + weights * _RUN_PER_WEIGHT
        work = _BUDGET + nodes * _BUDGET_PER_NODE + weights * _BUDGET_PER_WEIGHT
        memory = min(max(weights // _WEIGHTS_SHARE, _LEAST_MEMORY), _MOST_MEMORY)
        self.left, self.memory = effort.work * work, effort.memory * memory

    def allows(self, sizes: Sizes, share: float) -> bool:
        work, largest, _ = self.graph.cost(sizes)
        return largest <= self.memory and work + self.each_run <= share * max(self.left, 1)

    def spend(self, sizes: Sizes) -> None:
        self.left -= self.graph.cost(sizes).work + self.each_run


class Search:
    """Finds valid sizes near wanted ones."""

    def __init__(self, traced: Traced, valid: Limits) -> None:
        self.traced, self.conditions, self.ranges = traced, valid.conditions, valid.ranges
        traced_at = self.conditions.traced_sizes
        self.short = {
            axis: size + (size == traced_at[axis])
            for axis, size in zip(traced_at, itertools.cycle(_SHORT))
        }
        self.least = {axis: self.ranges[axis].lower for axis in traced_at}

    def basic(self, added: Sequence[Point]) -> list[Sizes]:
        """Short sizes, the example's, each axis least, all least, and each of those `added`."""
        points = (*self.least.items(), *added)
        wanted = [self.least, *(self.short | {axis: size} for axis, size in points)]
        found = [self.nearest(self.short), self.traced.sizes, *map(self.nearest, wanted)]
        return [s for index, s in enumerate(found) if s not in found[:index] and self.allows(s)]

    def allows(self, sizes: Mapping[str, int]) -> bool:
        """Whether the file must accept `sizes`. Axes that are left out are passed over."""
        inside = all(self.ranges[axis].holds(size) for axis, size in sizes.items())
        return inside and not self.conditions.broken_by(sizes)

    def nearest(self, wanted: Sizes) -> Sizes:
        """Start at the traced sizes, which are valid, and move one axis at a time."""
        sizes = {axis: self._clipped(axis, n) for axis, n in self.conditions.traced_sizes.items()}
        # Shrinking first keeps the inputs that are drawn on the way small.
        for axis in sorted(wanted, key=lambda axis: wanted[axis] > sizes[axis]):
            for size in itertools.islice(self._around(axis, wanted[axis]), _SAMPLED):
                # Sampling brings along the axes that follow from this one.
                moved = named_sizes(self.traced.axes, self.traced.sample(sizes | {axis: size}))
                if self.allows(moved):
                    sizes = moved
                    break
        return sizes

    def _clipped(self, axis: str, size: int) -> int:
        lower, upper = self.ranges[axis]
        return max(lower, size if upper is None else min(size, upper))

    def _around(self, axis: str, target: int) -> Iterator[int]:
        target = self._clipped(axis, target)
        for distance in range(_SEARCHED):
            for size in dict.fromkeys((target + distance, target - distance)):
                if self.allows({axis: size}):
                    yield size
