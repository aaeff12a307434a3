"""The steps from a traced and captured model to an ONNX model in memory."""

import onnx_ir as ir

from mhc_export.capture.result import Captured
from mhc_export.failures import quiet
from mhc_export.onnx import cleanup
from mhc_export.onnx.conditions import Conditions, conditions_of
from mhc_export.onnx.nodes import add_functions
from mhc_export.onnx.translate import translate
from mhc_export.progress import step
from mhc_export.trace.tracing import Traced


def convert(traced: Traced, captured: Captured) -> tuple[ir.Model, Conditions]:
    """The ONNX model, still without guards, and the conditions on sizes that it needs.

    Its weights are the program's own tensors, not copies. Raises InputError, naming the op, if a
    step has no right translation.
    """
    with step("Translating to ONNX"):
        model = translate(captured, traced.translations)
        with quiet():
            cleanup.simplify(model)
        conditions = conditions_of(traced)
        cleanup.name(model, traced.input_names, traced.output_names, conditions.axis_names)
        for value, axes in zip(model.graph.inputs, traced.axes, strict=True):
            value.shape = ir.Shape([*axes, *(value.shape or ())[len(axes) :]])
        add_functions(model)
    return model, conditions
