"""Chooses the input sizes at which a whole model is checked, within a budget.

The budget counts work, not seconds, so the same model is always checked at the same sizes.
"""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mhc_export.sizes.contract import Sizes
from mhc_export.trace.tracing import Traced
from mhc_export.trace.valid_sizes.costs import CostModel
from mhc_export.trace.valid_sizes.search import Search

_LONG = 131  # always run, memory permitting: odd, and past two chunks of 64 tokens
_MOST_BATCH = 19
_LARGE_BATCHES = (_LONG, 67, 35)  # the first whose inputs fit in memory is run

# In multiply-adds: what export may spend, and what each run costs before its first token.
_BUDGET, _BUDGET_PER_NODE, _BUDGET_PER_WEIGHT = 10**9, 16 * 10**6, 16
_RUN_PER_NODE, _RUN_PER_WEIGHT = 15 * 10**5, 4
# In elements: export's largest tensor is a share of the weights, between these limits.
_LEAST_MEMORY, _MOST_MEMORY, _WEIGHTS_SHARE = 1 << 24, 1 << 27, 256
_MOST_INPUTS = 1 << 27  # the elements of all inputs of one run of export's check


@dataclass(frozen=True)
class Effort:
    """The limits of a check: how much it may spend, and which sizes it looks for."""

    work: int  # the budget, as a multiple of export's
    memory: int  # the largest tensor and the sum of the inputs, as a multiple of export's
    reach: int  # the length to try where the graph suggests none that is longer
    around: tuple[int, ...]  # the offsets from each edge
    draws: int  # how many random sizes are run
    most_runs: int  # how many sizes around edges are run
    corners: bool = False  # also run each axis long while the others are least
    scores_logits: bool = False  # also measure how well the file's predictions agree


EXPORT = Effort(work=1, memory=1, reach=259, around=(1, 0), draws=2, most_runs=10)
VERIFY = Effort(
    work=64,
    memory=4,
    reach=2113,
    around=(1, 0, -1),
    draws=6,
    most_runs=36,
    corners=True,
    scores_logits=True,
)


@dataclass(frozen=True)
class SizePlan:
    """The sizes at which a check runs the file."""

    sizes: list[Sizes]  # a short one, the other basic ones, and then the rest by their cost
    unreached: dict[str, int]  # for each axis, the nearest edge beyond the budget
    work: Callable[[Sizes], int]  # of one run, in multiply-adds


def plan_sizes(traced: Traced, search: Search, graph: CostModel, effort: Effort) -> SizePlan:
    """Choose the basic sizes, the longest affordable, both sides of each edge, and random ones.

    An edge is a length at which the graph's behaviour changes: a window, a chunk, a top-k, or the
    end of the valid range, as set by a table of positions.
    """
    valid, budget = search.contract, _Budget(traced, graph, effort)
    short, basic = search.short, _basic(search)
    if not basic:
        return SizePlan([], {}, budget.work)
    found = list(basic)
    edges = {}
    for axis, (_, upper) in valid.ranges.items():
        edges[axis] = {edge for edge in valid.edges.get(axis, ()) if not upper or edge < upper}
        edges[axis] |= {upper} if upper else set()

    def take(wanted: Sizes, share: float) -> bool:
        """Add the valid sizes nearest to `wanted` if the budget allows, and say whether it did.

        The budget is asked first too, as finding valid sizes draws inputs, which may not fit in
        memory.
        """
        if not budget.allows(wanted, share):
            return False
        sizes = search.nearest(wanted)
        if sizes not in found:
            if not (valid.allows(sizes) and budget.allows(sizes, share)):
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
    for axis in short if effort.corners and len(short) > 1 else ():
        take(search.least | {axis: _LONG}, 1 / 2)
    draw = random.Random(0)
    for _ in range(effort.draws):
        tops = {axis: longest[axis] if axis in lengths else _MOST_BATCH for axis in short}
        take({axis: round(max(top, 1) ** draw.uniform(0.3, 0.8)) for axis, top in tops.items()}, 1)
    if "batch" in short.keys() - lengths:  # what is called a batch may be a sequence
        fitting = (n for n in _LARGE_BATCHES if budget.holds_inputs(short | {"batch": n}))
        take(short | {"batch": next(fitting, _MOST_BATCH)}, 1)
    longest = {axis: max(sizes[axis] for sizes in found) for axis in short}

    beyond = {axis: [edge for edge in edges[axis] if edge > longest[axis]] for axis in short}
    unreached = {axis: min(rest) for axis, rest in beyond.items() if rest}
    return SizePlan(basic + sorted(found[len(basic) :], key=graph.cost), unreached, budget.work)


def _basic(search: Search) -> list[Sizes]:
    """Return the sizes that are run whatever they cost.

    These are short sizes, the example's, all axes at their least, each axis at its least, and each
    size that was added to the trace. An axis that has only one size among them gets a second,
    however long that is.
    """
    valid, found = search.contract, list[Sizes]()

    def wanted() -> Iterator[Sizes]:
        yield from (search.nearest(search.short), search.loaded.sizes, search.nearest(search.least))
        added = ((axis, size) for axis, sizes in valid.added.items() for size in sizes)
        for axis, size in dict.fromkeys((*search.least.items(), *added)):
            yield search.nearest(search.short | {axis: size})
        for axis in search.short:
            if len(seen := {sizes[axis] for sizes in found}) == 1:
                others = (size for size in valid.around(axis, min(seen)) if size not in seen)
                for size in itertools.islice(others, 1):
                    yield search.nearest(search.short | {axis: size})

    for sizes in wanted():
        if sizes not in found and valid.allows(sizes):
            found.append(sizes)
    return found


class _Budget:
    """Tracks the work that a check may still spend. One run may take a `share` of it."""

    def __init__(self, traced: Traced, graph: CostModel, effort: Effort) -> None:
        nodes = len(traced.program.graph.nodes)
        weights = sum(tensor.numel() for tensor in traced.program.state_dict.values())
        self.graph, self.each_run = graph, nodes * _RUN_PER_NODE + weights * _RUN_PER_WEIGHT
        work = _BUDGET + nodes * _BUDGET_PER_NODE + weights * _BUDGET_PER_WEIGHT
        memory = min(max(weights // _WEIGHTS_SHARE, _LEAST_MEMORY), _MOST_MEMORY)
        self.left, self.memory = effort.work * work, effort.memory * memory
        self.most_inputs = effort.memory * _MOST_INPUTS

    def work(self, sizes: Sizes) -> int:
        return self.graph.cost(sizes).work + self.each_run

    def holds_inputs(self, sizes: Sizes) -> bool:
        return self.graph.cost(sizes).inputs <= self.most_inputs

    def allows(self, sizes: Sizes, share: float) -> bool:
        fits = self.graph.cost(sizes).largest <= self.memory and self.holds_inputs(sizes)
        return fits and self.work(sizes) <= share * max(self.left, 1)

    def spend(self, sizes: Sizes) -> None:
        self.left -= self.work(sizes)
