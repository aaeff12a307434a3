"""The steps from a traced and captured model to an ONNX model in memory."""

import onnx_ir as ir

from mhc_export.capture.result import Captured
from mhc_export.failures import quiet
from mhc_export.onnx import linear_ops, volumes
from mhc_export.onnx.nodes import add_functions
from mhc_export.options import Target
from mhc_export.progress import step
from mhc_export.trace.shapes import named_axes
from mhc_export.trace.tracing import Traced
from mhc_export.translator import cleanup
from mhc_export.translator.translate import translate


def convert(traced: Traced, captured: Captured, target: Target | None = None) -> ir.Model:
    """The ONNX model, fitted to `target`, and still without the guards of its contract of sizes.

    Its weights are the program's own tensors, not copies. Raises InputError, naming the op, if a
    step has no right translation.
    """
    with step("Translating to ONNX"):
        model = translate(captured, traced.translations)
        with quiet():
            cleanup.simplify(model, target)
        names = {str(size): axis for axis, size in [*named_axes(traced.program, traced.axes)][::-1]}
        cleanup.name(model, traced.input_names, traced.output_names, names)
        for value, axes in zip(model.graph.inputs, traced.axes, strict=True):
            value.shape = ir.Shape([*axes, *(value.shape or ())[len(axes) :]])
        add_functions(model)
        linear_ops.add_bodies(model)
        if target is Target.CUDA:
            volumes.on_cuda(model).guard(model)
    return model
