"""Which shapes of the candidate kernels are worth trying for an op on a GPU.

A family's shapes start from the few ways of dividing H that fit the GPU. Each fills the registers
with weights and shared memory with stages, and is then varied in one or two respects. The budgets
here are estimates: a shape that does not fit after all is refused by the GPU, and one that spills
is only slow.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

from mhc_export.codegen.cuda_candidates import Feed, Lockstep, Ring, Shape, Single
from mhc_export.spec import DType, Spec

_MOST = {"single": 12, "ring": 26, "grid": 16, "lockstep": 6}
_MOST_STAGES = 10
_MOST_GRID_BLOCKS = 36  # each block reads the sums of all the others from L2
_LEAST_USE = 0.8  # the share of a team's lanes that have a column

# A ring's lag and helping warps, unless a change sets them. The later ones take less room.
_RING_ROLES: tuple[dict[str, Any], ...] = (
    {"lag": 2, "relays": 2},
    {"lag": 1, "relays": 1},
    {"lag": 1, "relays": 1, "loaders": 0},
)
# What is changed in a ring, the most promising first.
_RING_CHANGES: tuple[dict[str, Any], ...] = (
    {},
    {"feed": Feed.BULK_LOADS},
    {"feed": Feed.BULK_BOTH, "loaders": 2, "relays": 1},
    {"lag": 1, "relays": 1},
    {"lag": 4},
    {"prefetch": 2},
    {"early": True},
    {"tile": 16, "lag": 1, "relays": 1},
    {"loaders": 2, "relays": 1},
    {"feed": Feed.BULK_BOTH},
    {"loaders": 0, "relays": 1},
    {"feed": Feed.BULK_LOADS, "prefetch": 2},
    {"lag": 3, "relays": 3},
    {"held": 0},
    {"stages": 4},
    {"feed": Feed.BULK_LOADS, "lag": 1, "relays": 1, "loaders": 2, "prefetch": 2},
    {"tile": 16},
)


@dataclass(frozen=True)
class Gpu:
    """The facts about a GPU that decide which shapes to try, and identify its kind."""

    name: str
    architecture: int
    processors: int
    shared_bytes: int  # the most that one block may have


H100 = Gpu("NVIDIA H100 80GB HBM3", 90, 132, 227 * 1024)


def shapes_for(spec: Spec, gpu: Gpu) -> list[Shape]:
    """Return up to 60 shapes to try, or none for an op that the candidates do not cover."""
    size, program = spec.size, spec.op.program
    covered = size.m <= 4 and 0 < spec.op.rows(size.m) <= 32 and not (program and program.centred)
    if not covered or size.h * size.dtype.itemsize % 16:
        return []
    space = _Space(spec, gpu)
    families: dict[str, Iterable[Shape]] = {"grid": space.rings(space.grids())}
    if gpu.architecture >= 90:
        clustered = {"single": space.singles(), "ring": space.rings(space.clusters())}
        families = clustered | families | {"lockstep": space.locksteps()}
    return [s for name, all_ in families.items() for s in islice(dict.fromkeys(all_), _MOST[name])]


def _ceil(amount: int, unit: int) -> int:
    return -(-amount // unit)


def _registers(warps: int) -> int:
    """Return the registers for each thread of a block. A quarter processor has 512 for a lane."""
    return min(512 // _ceil(warps, 4) // 8 * 8, 255)


class _Space:
    """Estimates the registers and shared memory that one op's shapes take on one GPU."""

    def __init__(self, spec: Spec, gpu: Gpu) -> None:
        self._spec, self._gpu = spec, gpu
        self._m, self._h = spec.size.m, spec.size.h
        self._rows = spec.op.rows(self._m)
        self._columns = 64 // spec.size.dtype.itemsize  # that a warp takes at once
        program = spec.op.program
        self._groups = program.groups if program else 1
        # Splitting streams into bf16 parts takes registers, and so does each sum of squares.
        self._surcharge = (0 if spec.size.dtype is DType.BF16 else 16) + 8 * (self._groups - 1)

    def clusters(self) -> list[Ring]:
        """Return the best ways for a cluster to divide H."""
        sizes = product((16, 8, 4), (1, 2))
        return self._best(Ring(blocks=blocks, vectors=vectors) for blocks, vectors in sizes)

    def grids(self) -> list[Ring]:
        """Return the best ways to divide H so that whole teams fill the processors."""
        processors, found = self._gpu.processors, []
        for vectors, warps in product((1, 2), range(2, 13)):
            blocks = _ceil(self._h, warps * vectors * self._columns)
            busy = processors // blocks * blocks
            if 1 < blocks <= _MOST_GRID_BLOCKS and busy >= 0.8 * processors:
                found.append(Ring(blocks=blocks, vectors=vectors, clustered=False))
        return self._best(dict.fromkeys(found))

    def rings(self, bases: list[Ring]) -> Iterator[Ring]:
        """Yield each base with each change that fits. A better base gets more of the changes."""
        pairs = product(enumerate(bases, 1), enumerate(_RING_CHANGES, 1))
        for (_, base), (_, change) in sorted(pairs, key=lambda pair: pair[0][0] * pair[1][0]):
            if ring := self._fitted(base, change):
                yield ring

    def singles(self) -> Iterator[Single]:
        """Yield every choice for the best division of H, and the most promising for the others."""
        op, size = self._spec.op, self._spec.size
        gram = op.norm and size.dtype is not DType.FP32
        comb = op.has_pre and op.has_comb
        sizes = [Single(blocks=b, vectors=v) for b, v in product((16, 8, 4), (1, 2))]
        sizes = [single for single in sizes if self._divides(single, most_warps=15)]
        choices = list(product((gram, False), (comb, False), (True, False)))
        for place, base in enumerate(sizes):
            for gram, apart, early in choices[:2] if place else choices:
                single = replace(base, gram=gram, apart=apart, early=early)
                # A program's two clusters may share rows.
                rows = max(2 * self._m, self._m**2) if apart and not op.program else self._rows
                busy = 56 + self._surcharge + (16 + 24 * op.has_post) * base.vectors
                held, weight_bytes = self._place_weights(single, rows, 1, busy)
                if weight_bytes + 48 * 1024 <= self._gpu.shared_bytes:
                    yield replace(single, held=held)

    def locksteps(self) -> Iterator[Lockstep]:
        """Yield pairs of blocks where they may fit, and deeper prefetching than the standard's."""
        if self._spec.op.program:
            return  # the kernel takes only some programs
        for paired, prefetch, blocks in product((True, False), (2, 4), (16, 8)):
            warps = _ceil(self._h, blocks * self._columns)
            weight_bytes = warps * self._fragments(self._rows) * 512
            fits = (weight_bytes + 16 * 1024) * (1 + paired) <= self._gpu.shared_bytes
            is_standard = not paired and prefetch == 2
            if fits and warps <= (8 if paired else 16) and not is_standard:
                yield Lockstep(blocks=blocks, paired=paired, prefetch=prefetch)

    def _warps(self, shape: Ring | Single) -> int:
        return _ceil(self._h, shape.blocks * shape.vectors * self._columns)

    def _divides(self, shape: Ring | Single, most_warps: int) -> bool:
        lanes = self._warps(shape) * shape.blocks * shape.vectors * self._columns
        return self._warps(shape) <= most_warps and self._h >= _LEAST_USE * lanes

    def _best(self, bases: Iterable[Ring]) -> list[Ring]:
        """Choose three bases that fit, by the depth of their ring.

        Among equals, those win that have about eight worker warps and leave few processors idle.
        """
        ranks = {}
        for base in bases:
            if self._divides(base, most_warps=14) and (ring := self._fitted(base, {})):
                idle = self._gpu.processors % base.blocks / self._gpu.processors
                ranks[base] = (-min(ring.stages, 5), abs(self._warps(base) - 8) + 10 * idle)
        return sorted(ranks, key=lambda base: ranks[base])[:3]

    def _fragments(self, rows: int) -> int:
        """Count the fragments of `fn` that one vector of a lane needs."""
        return self._m * self._columns // 16 * _ceil(rows, 8)

    def _place_weights(
        self, shape: Ring | Single, rows: int, helpers: int, busy: int
    ) -> tuple[int, int]:
        """Return how many fragments fit beside `busy` registers, and the bytes of the rest."""
        warps, count = self._warps(shape), shape.vectors * self._fragments(rows)
        held = max(0, min(count, (_registers(warps + helpers) - busy) // 4))
        return held, (count - held) * warps * 512

    def _fitted(self, base: Ring, change: dict[str, Any]) -> Ring | None:
        """Apply `change` to `base`, with the most lag and helping warps that there is room for."""
        for roles in _RING_ROLES:
            ring = replace(base, **roles | change)
            sound = ring.lag % ring.relays == 0 and (ring.loaders > 0 or ring.relays == 1)
            if sound and (filled := self._filled(ring, change)):
                return filled
        return None

    def _filled(self, ring: Ring, change: dict[str, Any]) -> Ring | None:
        """Give a ring as many held weights and stages as fit, or return None if too few do."""
        op, sm90 = self._spec.op, self._gpu.architecture >= 90
        if (
            (not sm90 and (ring.feed or ring.prefetch))
            or (ring.early and not ring.clustered)
            or (ring.feed is Feed.BULK_BOTH and not (op.has_post and op.has_pre))
        ):
            return None
        warps, packs = self._warps(ring), ring.vectors * ring.tile // 8
        helpers = ring.loaders + ring.relays + op.has_pre
        busy = 64 + self._surcharge + 4 * ring.lag * packs + (24 + 16 * op.has_post) * (packs - 1)
        busy += 4 * (ring.feed is Feed.BULK_BOTH and warps + helpers > 12)
        if busy > _registers(warps + helpers):
            return None
        held, weight_bytes = self._place_weights(ring, self._rows, helpers, busy)
        if "held" in change:
            held, weight_bytes = 0, weight_bytes + held * warps * 512

        # These follow `RingKernel::Shared`.
        quads = _ceil(self._rows, 4) + _ceil(self._groups + 1, 4)
        owned = _ceil(ring.tile, ring.blocks)
        common = quads if op.program else 2
        inboxes = 2 * ring.lag * ring.blocks * (ring.tile * common + owned * (quads - common))
        sums = ((ring.lag * warps + ring.relays) * ring.tile + 16 * owned) * quads
        fixed = weight_bytes + 16 * (inboxes * ring.clustered + sums) + warps * ring.vectors * 128
        stage = ring.tile * ((self._m + op.has_post) * warps * ring.vectors * 64 + 64 + 96)
        fitting = (self._gpu.shared_bytes - fixed - 3 * 1024) // stage
        stages = min(fitting, change.get("stages", _MOST_STAGES))
        # One stage is projected, `lag` wait for their collapse, and at least one loads.
        return replace(ring, held=held, stages=stages) if stages >= ring.lag + 2 else None
