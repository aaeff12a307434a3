"""Helpers for TensorRT's rewrites: walking back through a graph, and writing a `Scan`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from mhc_export.onnx.builder import Builder


def source(value: Any, *steps: tuple[str, int]) -> Any:
    """Walk back from `value`, at each step through a standard op to one of its inputs.

    Returns None if the graph has anything else there.
    """
    for op_type, index in steps:
        node = value and value.producer()
        if not node or node.domain or node.op_type != op_type or index >= len(node.inputs):
            return None
        value = node.inputs[index]
    return value


def rows_in_steps(
    b: Builder, body: Builder, inputs: Mapping[ir.Value, ir.Value], rows: Any, shape: ir.Value
) -> ir.Value:
    """Return a tensor of `shape` that a Scan fills, by running the nodes of `body` at each step.

    `inputs` maps each value that a step is given to the tensor that has it for all steps. The first
    tells where that step's `rows` go. The result is the Scan's state, because TensorRT updates a
    state in place and reuses its memory, but keeps a stacked output for the whole run.
    """
    state = ir.val(f"{rows.name}.state", rows.dtype)
    after = body.ScatterND(state, body.Unsqueeze(next(iter(inputs)), body.ints(1)), rows)
    zero = b.Constant(value=ir.tensor(np.zeros(1, rows.dtype.numpy())))
    start = b.Expand(zero, shape)
    graph = ir.Graph([state, *inputs], [after], nodes=body.nodes, name=f"{rows.name}.body")
    result = b.Scan(start, *inputs.values(), body=graph, num_scan_inputs=len(inputs))
    after.type = zero.type = start.type = result.type = state.type
    return result


def length_of(b: Builder, value: ir.Value, axis: int = 0) -> ir.Value:
    """Return the size of one axis of `value`, as a scalar."""
    return b.Gather(b.Shape(value), b.constant("value_int", axis))
