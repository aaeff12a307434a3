"""Wraps the stages of `torch.onnx.export`, which we run one by one to skip its second trace."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch.fx import Graph, GraphModule, Node
from torch.onnx._internal.exporter import _core, _decomp, _dispatching
from torch.onnx._internal.exporter._errors import ConversionError
from torch.onnx._internal.exporter._ir_passes import add_opset_imports
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.onnx._internal.fx.passes import type_promotion

__all__ = ["ConversionError", "ONNXRegistry", "add_opset_imports"]


def registry_of(
    opset: int,
    translations: Mapping[Any, Callable[..., Any]],
    without: Collection[Any],
    wrappers: Mapping[Any, Callable[..., Any]],
) -> ONNXRegistry:
    """Build a registry of onnxscript's translations and our own `translations`.

    The operators in `without` lose onnxscript's. Each of `wrappers` takes the place of a
    translation, and gets it as its first argument.
    """
    registry, dropped = copy.copy(_stock_registry(opset)), {op.name() for op in without}
    registry.functions = {k: list(v) for k, v in registry.functions.items() if k not in dropped}
    for target, wrapper in wrappers.items():
        for stock in [entry for entry in registry.get_decomps(target) if not entry.is_complex][:1]:
            registry.register_op(target, functools.partial(wrapper, stock.onnx_function))
    for target, function in translations.items():
        registry.register_op(target, function)
    # A complex tensor is held as pairs on an extra last axis, so its other sizes read the same.
    size = torch.ops.aten.sym_size.int
    registry.register_op(size, registry.get_decomps(size)[0].onnx_function, is_complex=True)
    return registry


@functools.cache
def _stock_registry(opset: int) -> ONNXRegistry:
    return ONNXRegistry.from_torchlib(opset)


def can_translate(registry: ONNXRegistry, node: Node) -> bool:
    """Whether `registry` has a translation of the node's op, for complex inputs if it has any."""
    return _dispatching.dispatch(node, registry)[0] is not None


def decompositions_for(registry: ONNXRegistry) -> dict[Any, Callable[..., Any]]:
    """Return rules that take apart every operator which `registry` cannot translate."""
    known = set(_decomp.get_onnx_implemented_overloads(registry))
    return _decomp.create_onnx_friendly_decomposition_table(known)


def translate_graph(
    source: Graph,
    target: ir.Graph | ir.Function,
    model: ir.Model,
    owned: Mapping[str, ir.Function],
    registry: ONNXRegistry,
) -> None:
    """Append the translation of `source` to `target`. `owned` holds its translated subgraphs."""
    _core._translate_fx_graph(
        source,
        model,
        graph_like=target,
        owned_graphs=owned,
        lower="at_conversion",
        registry=registry,
    )


def promote_types(module: GraphModule) -> None:
    """Make torch's implicit casts explicit, in place. Call it under the graph's fake mode."""
    _Promotion(module, type_promotion.TypePromotionTable()).run(enable_io_processing=False)


class _Promotion(type_promotion._TypePromotionInterpreter):
    """Runs torch's promotion pass on each node's recorded value, without running the node again."""

    def run_node(self, n: Node) -> Any:
        if rule := type_promotion.get_type_promotion_rule(n, self.type_promotion_table):
            self._maybe_promote_node(n, rule)
        return n.meta.get("val")
