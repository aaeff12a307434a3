"""Cuts rows that are sorted by expert into equal blocks, which a `Scan` can step through."""

import onnx_ir as ir

from mhc_export.onnx.builder import Builder


def equal_blocks(
    b: Builder, counts: ir.Value, owners: ir.Value, experts: int | ir.Value
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return the expert of each block, the row in each slot [blocks, size], and each row's slot.

    With P rows and E experts a block holds ceil(P / E) rows, so there are under 2P slots in all,
    and at most min(P, 2E) blocks. No shape depends on the routing. Spare slots hold any row.
    """
    zero, one = (b.constant("value_int", value) for value in (0, 1))
    if isinstance(experts, int):
        last, choices = (b.constant("value_int", value) for value in (experts - 1, experts))
    else:
        last, choices = b.Sub(experts, one), experts
    count = b.Squeeze(b.Shape(owners), b.ints(0))
    size = b.Div(b.Add(count, last), choices)
    spare = b.Sub(size, one)
    blocks = b.Div(b.Add(count, b.Mul(choices, spare)), size)
    room = b.Mul(b.Div(b.Add(counts, spare), size), size)  # each expert's slots
    shifts = b.CumSum(b.Sub(room, counts), zero, exclusive=1)  # from its rows to its slots

    starts = b.Unsqueeze(b.Mul(b.Range(zero, blocks, one), size), b.ints(1))
    passed = b.Cast(b.GreaterOrEqual(starts, b.CumSum(room, zero)), to=ir.DataType.INT64)
    chosen = b.Min(b.ReduceSum(passed, b.ints(1), keepdims=0), last)
    firsts = b.Sub(starts, b.Unsqueeze(b.Gather(shifts, chosen), b.ints(1)))
    source = b.Min(b.Add(firsts, b.Range(zero, size, one)), b.Sub(count, one))
    return chosen, source, b.Add(b.Range(zero, count, one), b.Gather(shifts, owners))
