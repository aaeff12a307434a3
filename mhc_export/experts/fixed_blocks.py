"""Rewrites a mixture's experts for TensorRT, as a `Scan` over blocks of a fixed number of rows.

A file has its experts in one of three forms, none of which TensorRT takes at a released size:

- A `Split` of the rows by their counts, which makes shapes from data.
- For packed weights, a `Scan` whose number and size of blocks are both dynamic. The builder plans
  memory for the product of their maxima.
- In files of 0.1.0, such a `Scan` for any weights, over rows that are not sorted by expert.

Here each block holds rows of one expert, and the number of blocks follows from the number of rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from mhc_export.experts.stacks import stacked
from mhc_export.onnx.builder import Builder
from mhc_export.onnx.patterns import length_of, rows_in_steps, source

# At about this many rows a product takes as long as reading its matrix, so that the spare rows of
# a block cost little even when one token is decoded.
_BLOCK_ROWS = 128
_INDEX = ir.DataType.INT64


class _Layout(NamedTuple):
    """How a mixture's rows are divided into blocks."""

    owners: ir.Value  # [blocks]: the expert of each block
    places: ir.Value  # [blocks, size]: the row in each slot. Spare slots point past the last row.
    length: ir.Value  # the number of rows


class _Step(NamedTuple):
    """The nodes that multiply one block of rows by its expert's matrix."""

    nodes: Sequence[ir.Node]
    block: ir.Value
    owner: ir.Value
    products: Sequence[ir.Value]  # bands of columns


def rewrite_experts(model: ir.Model) -> None:
    """Replace experts in any of the three forms. The old nodes stay, unused, for a later pass."""
    layouts: dict[ir.Value, _Layout] = {}  # a mixture's projections share one
    stacks: dict[tuple[ir.Value, ...], list[ir.Value]] = {}  # and layers may share weights
    for index, node in enumerate(list(model.graph)):
        b = Builder(f"blocks{index}_")
        if node.domain == "" and node.op_type == "Concat":
            _replace_split(b, node, layouts, stacks)
        elif node.domain == "" and node.op_type == "Gather":
            _replace_scan(b, node, layouts)


def _replace_split(
    b: Builder,
    concat: Any,
    layouts: dict[ir.Value, _Layout],
    stacks: dict[tuple[ir.Value, ...], list[ir.Value]],
) -> None:
    """Replace Concat(MatMul(part, matrix) for each part of Split(rows, counts)), if it is that."""
    parts = [source(product, ("MatMul", 0)) for product in concat.inputs]
    rows, counts = source(parts[0], ("Split", 0)), source(parts[0], ("Split", 1))
    if counts is None or ir.convenience.get_const_tensor(counts) is not None:
        return
    split = parts[0].producer()
    if parts != list(split.outputs) or any(n.attributes.get_int("axis") for n in (split, concat)):
        return
    matrices = tuple(source(product, ("MatMul", 1)) for product in concat.inputs)
    shapes = {tuple(value.shape or ()) for value in matrices}
    if len(shapes) > 1 or len(shapes.pop()) != 2 or len(parts[0].shape or ()) != 2:
        return
    if counts not in layouts:
        layouts[counts] = _layout(b, counts, length_of(b, rows), len(parts))
    if matrices not in stacks:
        stacks[matrices] = stacked(b, matrices)

    inner = Builder(f"{concat.outputs[0].name}.expert")
    block = ir.val(f"{concat.outputs[0].name}.block", matrices[0].dtype)
    owner = ir.val(f"{concat.outputs[0].name}.owner", _INDEX, [])
    products = [inner.MatMul(block, inner.Gather(band, owner)) for band in stacks[matrices]]
    for node in inner.nodes:
        node.outputs[0].type = block.type
    step = _Step(inner.nodes, block, owner, products)
    b.replace(concat, _by_blocks(b, rows, layouts[counts], step, matrices[0].shape[1]))


def _replace_scan(b: Builder, gather: Any, layouts: dict[ir.Value, _Layout]) -> None:
    """Replace the Scan whose rows `gather` puts back in order, if there is one."""
    products, slots = gather.inputs
    flat = source(products, ("Gather", 0)) or products  # FP4's columns may be put in order first
    joined = source(flat, ("Flatten", 0))
    scanned = source(joined, ("Concat", 0)) or joined
    rows = source(scanned, ("Scan", 1), ("Gather", 0))
    # Sorted rows find their slots from `counts`. Unsorted ones use `chosen`, `hits` and `ranks`.
    counts = source(slots, ("Add", 1), ("Gather", 0), ("CumSum", 0), ("Sub", 1))
    chosen = source(slots, ("Add", 0), ("Mul", 0), ("Gather", 1))
    ranks = source(slots, ("Add", 1))
    hits = source(ranks, ("Squeeze", 0), ("GatherElements", 0), ("CumSum", 0))
    routing = counts or (hits and chosen)
    width = (gather.outputs[0].shape or [None])[-1]
    if rows is None or routing is None or not isinstance(width, int):
        return
    body = scanned.producer().attributes["body"].as_graph()
    (state, block, owner), (_, *bands) = body.inputs, body.outputs
    if routing not in layouts:
        stack = next(use.node.inputs[0] for use in owner.uses())
        if counts is not None:
            layouts[routing] = _layout(b, counts, length_of(b, rows), stack.shape[0])
        else:
            layouts[routing] = _unsorted_layout(b, chosen, hits, ranks, stack.shape[0])
    step = _Step([node for node in body if state not in node.inputs], block, owner, bands)
    block.type = gather.outputs[0].type
    body.outputs.clear()
    body.inputs.clear()
    body.remove(step.nodes)
    result = _by_blocks(b, rows, layouts[routing], step, width)
    if products is not flat:
        result = b.Gather(result, products.producer().inputs[1], axis=1)
    b.replace(gather, result)


def _by_blocks(b: Builder, rows: ir.Value, layout: _Layout, step: _Step, width: int) -> ir.Value:
    """Return each row's product, [rows, width]. A step reads and writes its rows in place."""
    body = Builder(f"{step.block.name}_")
    places = ir.val(f"{step.block.name}.places", _INDEX, [_BLOCK_ROWS])
    last = b.Sub(layout.length, b.constant("value_int", 1))
    block = body.Gather(rows, body.Min(places, last))
    step.block.replace_all_uses_with(block)
    body.nodes += step.nodes
    product = step.products[0] if len(step.products) == 1 else body.Concat(*step.products, axis=1)
    block.type = product.type = step.block.type

    length = b.Unsqueeze(layout.length, b.ints(0))
    shape = b.Concat(b.Add(length, b.ints(_BLOCK_ROWS)), b.ints(width), axis=0)
    inputs = {places: layout.places, step.owner: layout.owners}
    result = rows_in_steps(b, body, inputs, product, shape)
    return b.Slice(result, b.ints(0), length, b.ints(0))


def _layout(b: Builder, counts: ir.Value, length: ir.Value, experts: int) -> _Layout:
    """Lay out `length` rows that are sorted by expert, of which each expert has `counts`.

    Only an expert that has rows leaves slots spare, and fewer than a block's worth. That bounds the
    blocks for any routing, and gives one token as many blocks as it has experts.
    """
    numbers = (0, 1, _BLOCK_ROWS, _BLOCK_ROWS - 1, experts, experts - 1)
    zero, one, size, spare, choices, last = (b.constant("value_int", n) for n in numbers)
    blocks = b.Div(b.Add(length, b.Mul(b.Min(length, choices), spare)), size)
    room = b.Mul(b.Div(b.Add(counts, spare), size), size)  # each expert's slots
    shifts = b.CumSum(b.Sub(room, counts), zero, exclusive=1)  # from its rows to its slots

    starts = b.Unsqueeze(b.Mul(b.Range(zero, blocks, one), size), b.ints(1))
    passed = b.Cast(b.GreaterOrEqual(starts, b.CumSum(room, zero)), to=_INDEX)
    owners = b.Min(b.ReduceSum(passed, b.ints(1)), last)
    places = b.Add(b.Sub(starts, b.Gather(shifts, owners)), b.ints(*range(_BLOCK_ROWS)))
    filled = b.Less(places, b.Gather(b.CumSum(counts, zero), owners))
    places = b.Where(filled, places, _past_the_end(b, length))
    return _Layout(b.Squeeze(owners, b.ints(1)), places, length)


def _unsorted_layout(
    b: Builder, chosen: ir.Value, hits: ir.Value, ranks: ir.Value, experts: int
) -> _Layout:
    """Lay out rows in any order. Row i is number `ranks[i]` of those of expert `chosen[i]`.

    `hits` is `chosen` in one-hot form.
    """
    zero, one = (b.constant("value_int", n) for n in (0, 1))
    counts, length = b.ReduceSum(hits, b.ints(0), keepdims=0), length_of(b, chosen)
    sorted_places = b.Add(b.Gather(b.CumSum(counts, zero, exclusive=1), chosen), ranks)
    order = b.Concat(chosen, _past_the_end(b, length), axis=0)  # `chosen` is all overwritten
    order = b.ScatterElements(order, sorted_places, b.Range(zero, length, one))
    owners, places, _ = _layout(b, counts, length, experts)
    return _Layout(owners, b.Gather(order, places), length)


def _past_the_end(b: Builder, length: ir.Value) -> ir.Value:
    """Return one block of places after the last row, where spare slots may be written."""
    return b.Add(length, b.ints(*range(_BLOCK_ROWS)))
