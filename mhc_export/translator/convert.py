"""The steps from a traced and captured model to an ONNX model in memory."""

import onnx_ir as ir
from onnx_ir.passes.common import OutputFixPass

from mhc_export.capture.result import Captured
from mhc_export.experts import expert_nodes
from mhc_export.failures import quiet
from mhc_export.onnx import volumes
from mhc_export.onnx.nodes import add_functions
from mhc_export.onnx.precision import narrow_types, widen
from mhc_export.onnx.waiting import drop_waits
from mhc_export.options import Target
from mhc_export.progress import step
from mhc_export.targets import cpu_bodies, cpu_form, cuda_form
from mhc_export.targets.device_sizes import avoid_copies
from mhc_export.trace.tracing import Traced
from mhc_export.translator import carriers, near_norms
from mhc_export.translator.cleanup import simplify
from mhc_export.translator.naming import give_names
from mhc_export.translator.translate import translate
from mhc_export.weights import packed_nodes
from mhc_export.weights.weight_layout import expose_matrices


def convert(traced: Traced, captured: Captured, target: Target | None = None) -> ir.Model:
    """Return the ONNX model, fitted to `target`, and still without the guards on its sizes.

    Its weights are the program's own tensors, not copies. Raises InputError, naming the op, if a
    step has no right translation.
    """
    with step("Translating to ONNX"):
        model = translate(captured, traced.translations)
        with quiet():
            simplify(model)
            carriers.infer_missing_types(model)
            near_norms.protect(model)
            _write_products(model, target)
            _fit_to_kernels(model, target)
            OutputFixPass()(model)
        give_names(model, traced)
        add_functions(model)
        cpu_bodies.add_bodies(model)
        if target is Target.CUDA:
            volumes.on_cuda(model).guard(model)
    return model


def _write_products(model: ir.Model, target: Target | None) -> None:
    """Write the experts and linear layers with the target's own ops, or else standard ones."""
    if target is Target.CPU:
        cpu_form.fit(model)
    elif target is Target.CUDA:
        cuda_form.fit(model)
    expert_nodes.expand(model)
    packed_nodes.keep_packed(model)
    if target is Target.TENSORRT:
        drop_waits(model)
    expose_matrices(model)


def _fit_to_kernels(model: ir.Model, target: Target | None) -> None:
    """Give each node element types that the runtime has a kernel for."""
    if target is Target.CPU and narrow_types(model):
        widen(model, keep_mhc=True)  # that provider has next to no 16-bit arithmetic
    carriers.carry(model)
    if target is Target.CUDA:
        avoid_copies(model)
