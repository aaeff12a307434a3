"""Finds where a whole ONNX graph first departs from the model, by the inputs of its mHC nodes."""

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
from torch import Tensor
from torch.fx import Node

from mhc_export.capture.observe import run_observed
from mhc_export.capture.result import Captured
from mhc_export.errors import MhcError
from mhc_export.onnx import precision, storage
from mhc_export.parity.site_checks import paired
from mhc_export.runtimes import Backend, open_runner
from mhc_export.spec import Slot, Spec
from mhc_export.tensors import to_numpy, to_torch
from mhc_export.trace.tracing import Traced

# Shares of a tensor's largest value. They only place a failure that another check has found.
_FP32_DRIFT, _NARROW_DRIFT = 1e-3, 5e-2


def first_drift(traced: Traced, captured: Captured, path: Path) -> tuple[str, str] | None:
    """The first site that gets other inputs than in PyTorch, and how; None if none is found."""
    model = storage.load(path)
    narrow = precision.narrow_types(model)
    if narrow:
        precision.widen(model, keep_mhc=False)
    for site, node in paired(captured, model, path):
        for slot, value in zip(site.spec.op.inputs, node.inputs, strict=True):
            if value and not slot.is_parameter:
                shown = ir.Value(name=f"{site.node}:{slot.value}", type=value.type)
                model.graph.append(ir.node("Identity", [value], outputs=[shown]))
                model.graph.outputs.append(shown)
    feeds = (t.float() if narrow and t.is_floating_point() else t for t in traced.example)
    try:
        with storage.variant(model, path) as opened:
            runner = open_runner(opened, Backend.PORTABLE, lean=True)
            got = runner.run(dict(zip(traced.input_names, map(to_numpy, feeds), strict=True)))
    except MhcError:
        return None  # the whole-model check reports why the file does not run
    found: list[tuple[str, str]] = []

    def compare(node: Node, spec: Spec, inputs: Mapping[Slot, Tensor]) -> None:
        for slot in (slot for slot in inputs if not slot.is_parameter):
            wanted, actual = inputs[slot].float(), to_torch(got[f"{node.name}:{slot.value}"])
            error = (actual.reshape(wanted.shape) - wanted).abs().max()
            if not error <= (_NARROW_DRIFT if narrow else _FP32_DRIFT) * wanted.abs().max():
                found.append((node.name, f"its input {slot.value} is off by {error:.2g}"))

    run_observed(captured.program, [tensor.clone() for tensor in traced.example], compare)
    return found[0] if found else None
