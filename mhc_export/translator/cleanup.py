"""Turns a freshly translated model into a small, legal one with the user's names."""

import re
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, version_converter

from mhc_export.experts import expert_nodes
from mhc_export.onnx.builder import OPSET
from mhc_export.onnx.precision import folding_rounds, narrow_types, widen
from mhc_export.onnx.waiting import drop_waits
from mhc_export.options import Target
from mhc_export.spec import DOMAIN
from mhc_export.targets import cpu_form, cuda_form
from mhc_export.targets.device_sizes import avoid_copies
from mhc_export.translator import carriers, near_norms
from mhc_export.translator.shortcuts import take_shortcuts
from mhc_export.weights import packed_nodes
from mhc_export.weights.weight_layout import NAMELESS, expose_matrices

_FLOAT8_OPSET = 19  # the first that has those types


def simplify(model: ir.Model, target: Target | None = None) -> None:
    """Make the graph small, lay out its weights, and give each node types that runtimes have."""
    weights = {v for v in model.graph.initializers.values() if not v.meta.get(NAMELESS)}
    _fold(model)
    _merge_repeats(model, weights)
    take_shortcuts(model.graph, weights)
    _merge_repeats(model, weights)
    if narrow_types(model) or any(map(carriers.lacks_type, model.graph.all_nodes())):
        # Values from inside onnxscript's functions have no type yet.
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    near_norms.protect(model)
    if target is Target.CPU:
        cpu_form.fit(model)
    elif target is Target.CUDA:
        cuda_form.fit(model)
    expert_nodes.expand(model)
    packed_nodes.keep_packed(model)
    if target is Target.TENSORRT:
        drop_waits(model)
    expose_matrices(model)
    if target is Target.CPU and narrow_types(model):
        widen(model, keep_mhc=True)  # that provider has next to no 16-bit arithmetic
    carriers.carry(model)
    if target is Target.CUDA:
        avoid_copies(model)
    common.OutputFixPass()(model)


def _fold(model: ir.Model) -> None:
    """One round of constant folding that leaves weights alone.

    onnxscript's own optimiser also runs pattern rules, which take most of its time and which
    runtimes repeat when they load the file.
    """
    stored = set(model.graph.initializers.values())

    def should_fold(node: ir.Node) -> bool | None:
        return False if stored.intersection(node.inputs) or folding_rounds(node) else None

    version_converter.convert_version(model, _opset_for(model))  # inlines functions too
    common.CommonSubexpressionEliminationPass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=should_fold)
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.IdentityEliminationPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
    )(model)


def _opset_for(model: ir.Model) -> int:
    dtypes = {value.dtype for value in _values(model.graph)}
    return _FLOAT8_OPSET if any(d and d.name.startswith("FLOAT8") for d in dtypes) else OPSET


def _merge_repeats(model: ir.Model, weights: set[ir.Value]) -> None:
    _share_constants(model.graph, weights)
    common.CommonSubexpressionEliminationPass()(model)
    common.RemoveUnusedNodesPass()(model)


def _share_constants(graph: ir.Graph, weights: set[ir.Value]) -> None:
    """onnx-ir's pass would also merge equal weights, and so lose their names."""
    seen: dict[object, ir.Value] = {}
    for value in list(graph.initializers.values()):
        if value not in weights and not value.is_graph_output() and value.const_value is not None:
            tensor = value.const_value
            first = seen.setdefault((tensor.dtype, tensor.shape.numpy(), tensor.tobytes()), value)
            if first is not value:
                value.replace_all_uses_with(first)


def name(
    model: ir.Model, inputs: Sequence[str], outputs: Sequence[str], axes: Mapping[str, str]
) -> None:
    """Name the inputs, outputs and axes, and drop what tells of the source code."""
    graph = model.graph
    common.ClearMetadataAndDocStringPass()(model)
    for value, text in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = text
    kept = {node: node.name for node in graph if node.domain == DOMAIN}
    for node in graph.all_nodes():
        if node not in kept:
            node.name = f"node_{(node.name or '').removeprefix('node_')}"
    common.NameFixPass()(model)
    for value in _values(graph):
        value.metadata_props.clear()
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape([_renamed(size, axes) for size in value.shape])


def _values(graph: ir.Graph) -> Iterable[ir.Value]:
    for part in (graph, *graph.subgraphs()):
        yield from (*part.inputs, *part.initializers.values())
        yield from (value for node in part for value in node.outputs)


def _renamed(size: int | ir.SymbolicDim, axes: Mapping[str, str]) -> int | str | None:
    text = size if isinstance(size, int) else size.value
    if not isinstance(text, str):
        return text
    return axes.get(text) or re.sub(r"\w+", lambda word: axes.get(word[0], word[0]), text)
