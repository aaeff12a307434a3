"""A file's record of whether the rows of a batch were shown to be independent of each other.

A server may join requests into one batch only if they are. Other tools copy metadata when they
rewrite a graph, and a rewrite can tie rows together: dynamic quantisation takes one scale for the
whole batch. So the record names the ops that it was measured on, and holds for no others.
"""

import hashlib
import json
from collections import Counter
from pathlib import Path

import onnx
import onnx_ir as ir

KEY = "mhc_export.rows"


def append(path: Path, model: ir.Model, independent: bool | None) -> None:
    """Add the record to the draft at `path`, which holds `model`. None records nothing.

    Protobuf merges messages that follow each other, so the weights are not written again.
    """
    if independent is None:
        return
    addition = onnx.ModelProto()
    record = {"independent": independent, "ops": _digest(model)}
    addition.metadata_props.add(key=KEY, value=json.dumps(record))
    with path.open("ab") as file:
        file.write(addition.SerializeToString())


def read(model: ir.Model) -> bool | None:
    """Whether rows were independent. None if that was not measured on this very graph."""
    try:
        record = json.loads(model.metadata_props[KEY])
        return record["independent"] is True if record["ops"] == _digest(model) else None
    except (KeyError, ValueError, TypeError):
        return None


def _digest(model: ir.Model) -> str:
    counts = Counter(f"{node.domain}.{node.op_type}" for node in model.graph.all_nodes())
    return hashlib.sha256(json.dumps(counts, sort_keys=True).encode()).hexdigest()[:16]
