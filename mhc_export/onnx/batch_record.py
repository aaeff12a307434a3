"""A file's record that the rows of its batches were proven to be independent of each other.

A server may join requests into one batch only if they are. Other tools copy metadata when they
rewrite a graph, and a rewrite can tie rows together: dynamic quantisation takes one scale for the
whole batch. So the record names the ops that it was proven for, and holds for no others.
"""

import hashlib
import json
from collections import Counter

import onnx_ir as ir

from mhc_export.onnx import metadata
from mhc_export.onnx.metadata import Key


def write(model: ir.Model) -> None:
    """Record in `model` that its rows were proven independent. Its graph must be final."""
    metadata.write(model, Key.ROWS, _record(model))


def is_proven(model: ir.Model) -> bool:
    """Tell whether `model` has a proof for its present ops.

    Earlier releases recorded only a trial of a few rows, which does not count.
    """
    return metadata.holds(model, Key.ROWS, _record(model))


def _record(model: ir.Model) -> dict[str, bool | str]:
    counts = Counter(f"{node.domain}.{node.op_type}" for node in model.graph.all_nodes())
    digest = hashlib.sha256(json.dumps(counts, sort_keys=True).encode()).hexdigest()[:16]
    return {"independent": True, "proven": True, "ops": digest}
