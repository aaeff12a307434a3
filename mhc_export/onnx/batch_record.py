"""A file's record that the rows of its batches were proven to be independent of each other.

A server may join requests into one batch only if they are. Other tools copy metadata when they
rewrite a graph, and a rewrite can tie rows together: dynamic quantisation takes one scale for the
whole batch. So the record names the ops that it was proven for, and holds for no others.
"""

import hashlib
import json
from collections import Counter

import onnx_ir as ir

KEY = "mhc_export.rows"


def write(model: ir.Model) -> None:
    """Record the proof in `model`, whose graph must be final."""
    model.metadata_props[KEY] = _record(model)


def is_proven(model: ir.Model) -> bool:
    """Whether the proof is for this very graph. An earlier release's trial does not count."""
    return model.metadata_props.get(KEY) == _record(model)


def _record(model: ir.Model) -> str:
    counts = Counter(f"{node.domain}.{node.op_type}" for node in model.graph.all_nodes())
    digest = hashlib.sha256(json.dumps(counts, sort_keys=True).encode()).hexdigest()[:16]
    return json.dumps({"independent": True, "proven": True, "ops": digest})
