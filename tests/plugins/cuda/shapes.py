"""Small shapes of the candidates, which between them take every path of their kernels."""

import torch

from mhc_export.codegen.cuda_candidates import Feed, Lockstep, Ring, Single, Tuning
from mhc_export.spec import OPS, Slot, Spec
from testkit.cuda.emulator import build
from testkit.problems import BOUNDARY, Problem

(SMALL,) = build.SMALL

# At this size the last block of each has few columns, and some have none.
RING = Ring(blocks=4, held=10, stages=4, lag=2, relays=2)
BULK = Ring(blocks=16, held=24, feed=Feed.BULK_BOTH, loaders=2, prefetch=2, early=True)
GRID = Ring(blocks=3, clustered=False, vectors=2, tile=16, stages=4, lag=2)
SINGLE = Single(blocks=4, held=6, gram=True, apart=True, early=True)
PAIRED = Lockstep(blocks=8, paired=True, prefetch=4)
BOUNDARIES = (RING, BULK, GRID, SINGLE, PAIRED)
HEADS = (
    Ring(blocks=20, clustered=False, stages=5, lag=3, relays=3, feed=Feed.BULK_LOADS),
    Single(blocks=8, vectors=2, held=16),
)


def offering(size, shapes_by_op):
    """A tuning that builds these shapes in, for callers to force."""
    pairs = ((op, shape) for op, shapes in shapes_by_op.items() for shape in shapes)
    return Tuning(tuple((Spec(OPS.get(op, op), size), shape) for op, shape in pairs))


def cancelling(rest):
    """A call in which two streams cancel in the collapse, and the others are `rest` times as large.

    Its last token has no such streams.
    """
    spec, inputs = Problem("MhcPostPreDelayedNorm").make(SMALL, 5)
    streams = inputs[Slot.RESIDUAL]
    streams[:4, 1] = -streams[:4, 0]
    streams[:4, :2] /= rest
    inputs[Slot.COMB][:], inputs[Slot.POST][:], inputs[Slot.PRE][:] = torch.eye(4), 0, 0.5
    return spec, inputs


TUNING = offering(SMALL, {BOUNDARY: BOUNDARIES, "MhcHead": HEADS})
