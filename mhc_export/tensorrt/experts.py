"""Rewrites a mixture's experts as a `Scan` over blocks of a fixed number of rows.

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

from mhc_export.onnx.builder import Builder
from mhc_export.tensorrt.stacks import stacked

# At about this many rows a product takes as long as reading its matrix, so that the spare rows of
# a block cost little even when one token is decoded.
_BLOCK_ROWS = 128
_SPARE_ROWS = 1 << 15  # in all blocks together. With more than 256 experts the blocks get smaller.
_INDEX = ir.DataType.INT64


class _Layout(NamedTuple):
    """Where a mixture's rows go."""

    owners: ir.Value  # [blocks]: the expert of each block
    sources: ir.Value  # [blocks, size]: the row in each slot; a spare slot has any row
    slots: ir.Value  # [rows]: the slot of each row


def rewrite_experts(model: ir.Model) -> None:
    """Replace each of the three forms. What they leave unused is for a later pass to remove."""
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
    parts = [_source(product, MatMul=0) for product in concat.inputs]
    rows, counts = _source(parts[0], Split=0), _source(parts[0], Split=1)
    if counts is None or ir.convenience.get_const_tensor(counts) is not None:
        return
    split = parts[0].producer()
    if parts != list(split.outputs) or any(n.attributes.get_int("axis") for n in (split, concat)):
        return
    matrices = tuple(_source(product, MatMul=1) for product in concat.inputs)
    shapes = {tuple(value.shape or ()) for value in matrices}
    if len(shapes) > 1 or len(shapes.pop()) != 2 or len(parts[0].shape or ()) != 2:
        return
    if counts not in layouts:
        layouts[counts] = _layout(b, counts, _length(b, rows), len(parts))
    if matrices not in stacks:
        stacks[matrices] = stacked(b, matrices)

    inner = Builder(f"{concat.outputs[0].name}.expert")
    state = ir.val(f"{concat.outputs[0].name}.state", ir.DataType.FLOAT, [1])
    block = ir.val(f"{concat.outputs[0].name}.block", matrices[0].dtype)
    owner = ir.val(f"{concat.outputs[0].name}.owner", _INDEX, [])
    # The parser fails on a Scan that has no state, and the builder on one that scans out a Concat.
    outputs = [inner.Neg(state)]
    outputs[0].type = state.type
    for band in stacks[matrices]:
        matrix = inner.Gather(band, owner)
        outputs.append(inner.MatMul(block, matrix))
        matrix.type = outputs[-1].type = block.type
    body = ir.Graph([state, block, owner], outputs, nodes=inner.nodes, name=f"{block.name}.body")
    start = b.constant("value_floats", (0.0,))
    bands = _scan(b, start, body, rows, layouts[counts])
    result = b.Flatten(bands[0] if len(bands) == 1 else b.Concat(*bands, axis=2), axis=2)
    result = b.Gather(result, layouts[counts].slots)
    ir.convenience.replace_nodes_and_values(
        concat.graph, concat, [concat], b.nodes, concat.outputs, [result]
    )


def _replace_scan(b: Builder, gather: Any, layouts: dict[ir.Value, _Layout]) -> None:
    """Give new blocks to the Scan whose rows `gather` puts back in order, if there is one.

    The Scan's body stays, and so do the steps between the two.
    """
    products, slots = gather.inputs
    flat = _source(products, Gather=0) or products  # FP4's columns may be put in order first
    joined = _source(flat, Flatten=0)
    scanned = _source(joined, Concat=0) or joined
    rows = _source(_source(scanned, Scan=1), Gather=0)
    # Each form shows how it was routed in how it finds its slots.
    counts = _source(_source(slots, Add=1, Gather=0, CumSum=0), Sub=1)
    chosen = _source(slots, Add=0, Mul=0, Gather=1)
    ranks = _source(slots, Add=1)
    hits = _source(ranks, Squeeze=0, GatherElements=0, CumSum=0)
    routing = counts or (hits and chosen)
    if rows is None or routing is None:
        return
    scan = scanned.producer()
    body = scan.attributes.pop("body").as_graph()
    if routing not in layouts:
        stack = next(use.node.inputs[0] for use in body.inputs[2].uses())
        if counts is not None:
            layouts[routing] = _layout(b, counts, _length(b, rows), stack.shape[0])
        else:
            layouts[routing] = _unsorted_layout(b, chosen, hits, ranks, stack.shape[0])
    bands = _scan(b, scan.inputs[0], body, rows, layouts[routing])
    scan.prepend(b.nodes)
    ir.convenience.replace_all_uses_with(scan.outputs[1:], bands)
    scan.graph.remove(scan, safe=True)
    gather.replace_input_with(1, layouts[routing].slots)
    for value in (joined, flat, products):
        value.shape = None


def _scan(
    b: Builder, start: ir.Value, body: ir.Graph, rows: ir.Value, layout: _Layout
) -> Sequence[ir.Value]:
    """Run `body`, which takes a state, a block and its expert, on each block.

    The body is changed to gather its own rows, so that no padded copy of them all is made.
    """
    block = body.inputs[1]
    sources = ir.val(f"{block.name}.sources", _INDEX, [None])
    own = ir.val(f"{block.name}.rows", block.dtype)
    block.replace_all_uses_with(own)
    body.inputs[1] = sources
    body.insert_before(body[0], ir.node("Gather", [rows, sources], outputs=[own], name=own.name))
    inputs = [start, layout.sources, layout.owners]
    return b.node("Scan", inputs, len(body.outputs), body=body, num_scan_inputs=2)[1:]


def _layout(b: Builder, counts: ir.Value, length: ir.Value, experts: int) -> _Layout:
    """Lay out `length` rows that are sorted by expert, of which each expert has `counts`.

    Only an expert that has rows leaves slots spare, and fewer than a block's worth. That bounds the
    blocks for any routing, and gives one token as many blocks as it has experts.
    """
    rows = max(min(_BLOCK_ROWS, _SPARE_ROWS // experts), 1)
    numbers = (0, 1, rows, rows - 1, experts, experts - 1)
    zero, one, size, spare, choices, last = (b.constant("value_int", n) for n in numbers)
    blocks = b.Div(b.Add(length, b.Mul(b.Min(length, choices), spare)), size)
    room = b.Mul(b.Div(b.Add(counts, spare), size), size)  # each expert's slots
    shifts = b.CumSum(b.Sub(room, counts), zero, exclusive=1)  # from its rows to its slots

    starts = b.Unsqueeze(b.Mul(b.Range(zero, blocks, one), size), b.ints(1))
    passed = b.Cast(b.GreaterOrEqual(starts, b.CumSum(room, zero)), to=_INDEX)
    owners = b.Min(b.ReduceSum(passed, b.ints(1)), last)
    slots = b.Add(starts, b.ints(*range(rows)))
    sources = b.Sub(slots, b.Gather(shifts, owners))
    # Each slot writes its number at its row. Spare slots write past the last row.
    filled = b.Less(sources, b.Gather(b.CumSum(counts, zero), owners))
    places = b.Where(filled, sources, b.Add(slots, length))
    written = _written(b, b.Add(length, b.Mul(blocks, size)), places, slots)
    return _Layout(
        owners=b.Squeeze(owners, b.ints(1)),
        sources=b.Min(sources, b.Sub(length, one)),
        slots=b.Slice(written, b.ints(0), b.Unsqueeze(length, b.ints(0))),
    )


def _unsorted_layout(
    b: Builder, chosen: ir.Value, hits: ir.Value, ranks: ir.Value, experts: int
) -> _Layout:
    """Lay out rows in any order. Row i is number `ranks[i]` of those of expert `chosen[i]`.

    `hits` is `chosen` in one-hot form.
    """
    zero, one = (b.constant("value_int", n) for n in (0, 1))
    counts, length = b.ReduceSum(hits, b.ints(0), keepdims=0), _length(b, chosen)
    places = b.Add(b.Gather(b.CumSum(counts, zero, exclusive=1), chosen), ranks)
    order = _written(b, length, places, b.Range(zero, length, one))
    owners, sources, slots = _layout(b, counts, length, experts)
    return _Layout(owners, b.Gather(order, sources), b.Gather(slots, places))


def _written(b: Builder, length: ir.Value, places: ir.Value, values: ir.Value) -> ir.Value:
    """A vector of this length with `values` at `places`, which all differ."""
    zeros = b.Expand(b.ints(0), b.Unsqueeze(length, b.ints(0)))
    return b.ScatterND(zeros, b.Reshape(places, b.ints(-1, 1)), b.Reshape(values, b.ints(-1)))


def _length(b: Builder, value: ir.Value) -> ir.Value:
    return b.Gather(b.Shape(value), b.constant("value_int", 0))


def _source(value: Any, **steps: int) -> Any:
    """Walk back from `value`, at each step through an op to one of its inputs.

    Returns None if the graph has anything else there.
    """
    for op_type, index in steps.items():
        node = value and value.producer()
        if (
            node is None
            or (node.domain, node.op_type) != ("", op_type)
            or index >= len(node.inputs)
        ):
            return None
        value = node.inputs[index]
    return value
