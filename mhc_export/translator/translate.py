"""Writes a captured program as ONNX nodes, which still refer to the program's own weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from mhc_export.capture.result import Captured, Site
from mhc_export.errors import InputError
from mhc_export.failures import quiet
from mhc_export.onnx.builder import IR_VERSION, OPSET
from mhc_export.onnx.nodes import make_node
from mhc_export.onnx.precision import exact_scalars
from mhc_export.ops import OP_OF_TARGET, overload
from mhc_export.torch_internals.exporter import (
    ConversionError,
    ONNXRegistry,
    add_opset_imports,
    registry_of,
    translate_graph,
)
from mhc_export.translator import operators
from mhc_export.translator.folding import FOLDED
from mhc_export.translator.lowering import lowered, untranslatable
from mhc_export.translator.operators.extremes import spare_softmax_shifts
from mhc_export.translator.operators.recording import record
from mhc_export.weights.weight_layout import LARGEST_NAMELESS, NAMELESS, Weight

_SUBGRAPH_DOMAIN = "pkg.torch.__subgraph__"


def translate(captured: Captured, translations: Mapping[Any, Callable[..., Any]]) -> ir.Model:
    """Return the ONNX graph of a captured program, before any clean-up.

    `translations` gives onnxscript functions for further ops, as torch.onnx.export takes.
    """
    with quiet():
        mhc: dict[Any, Any] = {overload(site.spec.op): _site_node for site in captured.sites}
        own = {**operators.TRANSLATIONS, **translations, **mhc}
        registry = registry_of(OPSET, own, operators.DECOMPOSED, operators.WRAPPERS)
        program, module = lowered(captured.program, registry)
    _refuse_unknown_ops(module, registry)
    spare_softmax_shifts(module.graph)
    for node, site in zip(_site_calls(module), captured.sites, strict=True):
        # torch hands this keyword on to `_site_node`.
        node.kwargs = {"site": lambda site=site: site}  # type: ignore[dict-item]

    model = ir.Model(ir.Graph([], [], nodes=[], name="main"), ir_version=IR_VERSION)
    with quiet(), exact_scalars(model):
        _translate_module(module, model.graph, model, registry)
    add_opset_imports(model)
    _bind(model.graph, program, module)
    return model


def _site_calls(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if node.target in OP_OF_TARGET]


def _site_node(*inputs: ir.Value, site: Callable[[], Site]) -> Any:
    """Translate one call of an mHC op. `site` returns what capture found there."""
    node = make_node(site().spec, inputs, site().node)
    # The translator renames whichever node gives the result, so that is an Identity.
    results = [onnxscript.opset18.Identity(value) for value in record(node)]
    return results if len(results) > 1 else results[0]


def _refuse_unknown_ops(module: GraphModule, registry: ONNXRegistry) -> None:
    unknown = {
        str(node.target)
        for part in module.modules()
        for node in part.graph.nodes  # type: ignore[union-attr]
        if node.op == "call_function" and not registry.is_registered(node.target)
    }
    if unknown:
        raise InputError(
            f"uses {', '.join(sorted(unknown))}, for which ONNX has no translation. "
            "Rewrite that step with other ops."
        )


def _translate_module(
    module: GraphModule, graph: ir.Graph | ir.Function, model: ir.Model, registry: ONNXRegistry
) -> None:
    """Translate `module` into `graph`. Branches and loop bodies become functions of `model`."""
    owned = {}
    for name, child in module.named_children():
        body = ir.Graph([], [], nodes=[])
        function = ir.Function(_SUBGRAPH_DOMAIN, f"{graph.name}_{name}", graph=body, attributes=[])
        owned[name] = model.functions[function.identifier()] = function
        _translate_module(child, function, model, registry)  # type: ignore[arg-type]
    try:
        translate_graph(module.graph, graph, model, owned, registry)
    except ConversionError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        failed = (node for node in module.graph.nodes if f" {node.format_node()}." in str(error))
        raise untranslatable(next(failed, module.graph.output_node()), cause) from error


def _bind(graph: ir.Graph, program: ExportedProgram, module: GraphModule) -> None:
    """Keep the user's inputs and outputs. Weights become initializers under their own names."""
    specs = program.graph_signature.input_specs
    weights = {**program.state_dict, **program.constants}
    values, added = list(graph.inputs), module.graph.find_nodes(op="placeholder")[len(specs) :]
    inputs = list(zip(values[: len(specs)], specs, strict=True))
    graph.inputs[:] = [value for value, spec in inputs if spec.kind is InputKind.USER_INPUT]
    graph.outputs[:] = list(_user_outputs(graph.outputs, program))

    def store(value: ir.Value, name: Any, tensor: Any, unsaved: bool = False) -> None:
        if value.uses() or value.is_graph_output():
            value.name = name
            value.const_value = Weight(
                torch.view_as_real(tensor) if tensor.is_complex() else tensor, name
            )
            value.meta[NAMELESS] = unsaved and tensor.numel() <= LARGEST_NAMELESS
            graph.register_initializer(value)

    for value, spec in inputs:
        if spec.kind is not InputKind.USER_INPUT:
            unsaved = spec.target not in program.state_dict or spec.persistent is False
            store(value, spec.target, weights.get(spec.target), unsaved)  # type: ignore[arg-type]
    for value, node in zip(values[len(specs) :], added, strict=True):
        store(value, *node.meta[FOLDED])


def _user_outputs(values: Sequence[ir.Value], program: ExportedProgram) -> Iterator[ir.Value]:
    for value, spec in zip(values, program.graph_signature.output_specs, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            yield value
