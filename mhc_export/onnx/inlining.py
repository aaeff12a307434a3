"""Replaces each mHC node with its function body, for runtimes that have no functions."""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from mhc_export.onnx.builder import Builder
from mhc_export.spec import DOMAIN


def inline(model: ir.Model) -> None:
    """Leave only standard ops in `model`. Kernel libraries then have nothing to take over."""
    common.InlinePass()(model)
    model.opset_imports.pop(DOMAIN, None)
    for index, node in enumerate(list(model.graph.all_nodes())):
        if node.op_type == "Scan" and node.attributes.keys() == {"body", "num_scan_inputs"}:
            _as_loop(node, f"scan{index}_")
    # OpenVINO fails on a loop body that returns one of its inputs as it is.
    common.OutputFixPass()(model)
    common.NameFixPass()(model)


def _as_loop(scan: Any, prefix: str) -> None:
    """Rewrite a Scan as a Loop, since OpenVINO fails to allocate the tensors of some Scans."""
    body = scan.attributes.pop("body").value
    count = len(scan.inputs) - scan.attributes.get_int("num_scan_inputs")
    step, b = Builder(f"{prefix}step"), Builder(prefix)
    index = ir.val(f"{prefix}index", ir.DataType.INT64, [])
    going = ir.val(f"{prefix}going", ir.DataType.BOOL, [])
    for item, whole in zip(body.inputs[count:], scan.inputs[count:], strict=True):
        item.replace_all_uses_with(step.Gather(whole, index), replace_graph_outputs=True)
    body.insert_before(body[0], step.nodes)
    body.inputs[:] = [index, going, *body.inputs[:count]]
    body.outputs[:] = [going, *body.outputs]
    steps = b.Squeeze(b.Shape(scan.inputs[count], end=1))
    inputs = [steps, b.Constant(value=ir.tensor(True)), *scan.inputs[:count]]
    results = b.node("Loop", inputs, len(scan.outputs), body=body)
    ir.convenience.replace_nodes_and_values(
        scan.graph, scan, [scan], b.nodes, scan.outputs, results
    )
