"""Makes a freshly translated graph small, and leaves what it computes and its weights alone."""

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, version_converter

from mhc_export.onnx.builder import OPSET
from mhc_export.onnx.precision import folding_rounds
from mhc_export.translator.shortcuts import take_shortcuts
from mhc_export.weights.weight_layout import NAMELESS

_FLOAT8_OPSET = 19  # the first that has those types


def simplify(model: ir.Model) -> None:
    """Inline onnxscript's functions, fold constants, and remove repeated and needless nodes."""
    weights = {v for v in model.graph.initializers.values() if not v.meta.get(NAMELESS)}
    version_converter.convert_version(model, _opset_for(model))  # inlines functions too
    _fold_constants(model)
    _merge_repeats(model, weights)
    take_shortcuts(model.graph, weights)
    _merge_repeats(model, weights)


def values_in(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield each input, initializer and result of `graph` and of its subgraphs."""
    for part in (graph, *graph.subgraphs()):
        yield from (*part.inputs, *part.initializers.values())
        yield from (value for node in part for value in node.outputs)


def _opset_for(model: ir.Model) -> int:
    dtypes = {value.dtype for value in values_in(model.graph)}
    return _FLOAT8_OPSET if any(d and d.name.startswith("FLOAT8") for d in dtypes) else OPSET


def _fold_constants(model: ir.Model) -> None:
    """Run one round of constant folding, on everything but the weights.

    onnxscript's own optimiser also runs pattern rules, which take most of its time and which
    runtimes repeat when they load the file.
    """
    stored = set(model.graph.initializers.values())

    def should_fold(node: ir.Node) -> bool | None:
        return False if stored.intersection(node.inputs) or folding_rounds(node) else None

    common.CommonSubexpressionEliminationPass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=should_fold)
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.IdentityEliminationPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
    )(model)


def _merge_repeats(model: ir.Model, weights: set[ir.Value]) -> None:
    _share_constants(model.graph, weights)
    common.CommonSubexpressionEliminationPass()(model)
    common.RemoveUnusedNodesPass()(model)


def _share_constants(graph: ir.Graph, weights: set[ir.Value]) -> None:
    """Merge equal constants. onnx-ir's pass would merge equal weights too, and lose their names."""
    seen: dict[object, ir.Value] = {}
    for value in list(graph.initializers.values()):
        if value not in weights and not value.is_graph_output() and value.const_value is not None:
            tensor = value.const_value
            first = seen.setdefault((tensor.dtype, tensor.shape.numpy(), tensor.tobytes()), value)
            if first is not value:
                value.replace_all_uses_with(first)
