"""Tries a file on made-up inputs, to see whether the rows of its batches are independent."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from mhc_export.errors import MhcError
from mhc_export.parity import independence
from mhc_export.parity.running import open_wide
from mhc_export.progress import log, step
from mhc_export.tensorrt.profile import BATCH, Axes

_LENGTHS = (8, 64)  # of the other axes; a file may take only multiples of some number
_MOVES = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_LOOKUPS = {"Gather", "GatherND", "GatherBlockQuantized"}


def try_batch(model: ir.Model, path: Path) -> bool | None:
    """Whether the rows along `batch` are independent. None if no trial could tell."""
    try:
        with step("Trying a batch"), open_wide(path) as runner:
            for length in _LENGTHS:
                try:
                    verdict = independence.rows_independent(runner.run, _feeds(model, length))
                except MhcError as error:
                    log.debug("No batch of length %d could be tried: %s", length, error)
                    continue
                if verdict is not None:
                    return verdict
    except MhcError as error:
        log.debug("No batch could be tried: %s", error)
    return None


def _feeds(model: ir.Model, length: int) -> dict[str, np.ndarray]:
    axes, generator = Axes(model), np.random.default_rng(0)
    shapes, feeds = axes.shapes_at(axes.near(length, {BATCH: independence.ROWS})), {}
    for value in model.graph.inputs:
        if (name := str(value.name)) not in shapes:
            continue
        if axes.dtypes[name].is_floating_point():
            drawn: np.ndarray = generator.standard_normal(shapes[name])
        elif rows := _table_rows(value):
            drawn = generator.integers(rows, size=shapes[name])
        else:  # perhaps a mask, which must hide some tokens and leave most of them
            drawn = generator.random(shapes[name]) < 0.8
        feeds[name] = drawn.astype(axes.dtypes[name].numpy())
    return feeds


def _table_rows(indices: ir.Value) -> int | None:
    """The length of the shortest table in which these integers are looked up."""
    lengths, waiting = [], [indices]
    while waiting:
        for node, index in waiting.pop().uses():
            table = node.inputs[0]
            if node.op_type in _MOVES and index == 0:
                waiting += node.outputs
            elif node.op_type in _LOOKUPS and index == 1 and table is not None and table.shape:
                lengths.append(table.shape[node.attributes.get_int("axis", 0)])
    return min((length for length in lengths if isinstance(length, int)), default=None)
