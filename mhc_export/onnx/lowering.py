"""Brings an exported program down to the ATen ops that have ONNX translations.

`torch.onnx.export` does this by tracing the whole program again, and then runs it once more to
promote types. Here only the nodes that need it are touched, using the shapes already recorded.
"""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from mhc_export.graphs import copy_of
from mhc_export.onnx.mutation import mutates, remove_mutation
from mhc_export.progress import log
from mhc_export.torch_internals.dispatch import HigherOrderOperator, OpOverload, can_decompose
from mhc_export.torch_internals.exporter import ONNXRegistry, decompositions_for, promote_types
from mhc_export.torch_internals.symbolic import (
    FakeTensorMode,
    detect_fake_mode,
    enable_python_dispatcher,
    make_fx,
    size_oblivious,
)

aten = torch.ops.aten

_ASSERTIONS = {
    aten._assert_async,
    aten._assert_scalar,
    aten._assert_tensor_metadata,
    aten.sym_constrain_range,
    aten.sym_constrain_range_for_size,
}
_CASTS = {aten.to, aten.type_as}


def lowered(
    program: ExportedProgram, registry: ONNXRegistry
) -> tuple[ExportedProgram, GraphModule]:
    """A functional, type-promoted graph, and the program whose signature and weights it has."""
    with size_oblivious():
        lowering = _Lowering(registry)
        module = GraphModule(program.graph_module, copy_of(program.graph))
        if obstacle := lowering.rewrite(module):
            log.debug("Tracing again, which is slower, to take %s apart.", obstacle.target)
            program = program.run_decompositions(lowering.decompositions)
            module = program.graph_module
        for part in module.modules():
            if isinstance(part, GraphModule):
                _remove_assertions(part)
                _promote_types(part)
    return program, module


class _Lowering:
    def __init__(self, registry: ONNXRegistry) -> None:
        self.registry = registry
        self.expansions: dict[Hashable, GraphModule] = {}  # layers repeat the same calls

    @cached_property
    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        return decompositions_for(self.registry)

    def rewrite(self, module: GraphModule) -> Node | None:
        """Rewrite in place, or return a node that cannot be rewritten by itself."""
        _remove_assertions(module)
        if obstacle := remove_mutation(module.graph):
            return obstacle
        for node in list(module.graph.nodes):
            if isinstance(node.target, HigherOrderOperator):
                return node
            if not isinstance(node.target, OpOverload):
                continue
            if node.target.overloadpacket in _CASTS:
                node.target = torch.ops.prims.convert_element_type.default
                node.args, node.kwargs = (node.args[0], node.meta["val"].dtype), {}
            elif self.needs_expanding(node.target) and not self.expand(node, module):
                return node
        return None

    def needs_expanding(self, op: OpOverload) -> bool:
        if not self.registry.is_registered(op):
            return True
        # torch.onnx.export always decomposes composite views, so their translations go unused.
        composite = can_decompose(op) and op.namespace == "aten"
        view = op.is_view or torch.Tag.maybe_aliasing_or_mutating in op.tags
        return composite and view and op not in (aten.reshape.default, aten.contiguous.default)

    def expand(self, node: Node, module: GraphModule) -> bool:
        """Replace `node` with its decomposition."""
        if node.meta.get("unbacked_bindings"):
            return False
        sources = node.all_input_nodes
        key = (
            node.target,
            repr(map_arg((node.args, node.kwargs), lambda source: f"%{sources.index(source)}")),
            *(_geometry(source.meta["val"]) for source in sources),
        )
        if key not in self.expansions:
            self.expansions[key] = self.trace(node, module)
        expansion = self.expansions[key].graph
        if any(mutates(inner) or inner.op == "get_attr" for inner in expansion.nodes):
            return False
        graph = module.graph
        with graph.inserting_before(node):
            given = dict(zip(expansion.find_nodes(op="placeholder"), sources, strict=True))
            result: Any = graph.graph_copy(expansion, given)
        if isinstance(result, Node):
            node.replace_all_uses_with(result)
        else:
            for item in list(node.users):
                item.replace_all_uses_with(result[item.args[1]])
                graph.erase_node(item)
        graph.erase_node(node)
        return True

    def trace(self, node: Node, module: GraphModule) -> GraphModule:
        sources = node.all_input_nodes

        def call(*values: Any) -> Any:
            args, kwargs = map_arg((node.args, node.kwargs), lambda s: values[sources.index(s)])
            return node.target(*args, **kwargs)  # type: ignore[operator]

        with _fake_mode(module), enable_python_dispatcher(), torch.no_grad():
            # Two nodes may record one tensor object, which the tracer would take for one input.
            values = [source.meta["val"] for source in sources]
            values = [v.detach() if isinstance(v, torch.Tensor) else v for v in values]
            return make_fx(call, decomposition_table=self.decompositions)(*values)


def _geometry(value: Any) -> str:
    def describe(item: Any) -> Any:
        return (item.dtype, item.shape, item.stride()) if isinstance(item, torch.Tensor) else item

    return repr(map_aggregate(value, describe))


def _fake_mode(module: GraphModule) -> FakeTensorMode:
    values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    return detect_fake_mode(values) or FakeTensorMode()


def _remove_assertions(module: GraphModule) -> None:
    """Those on the inputs' shapes come back as guards."""
    for node in list(module.graph.nodes):
        if getattr(node.target, "overloadpacket", None) in _ASSERTIONS:
            module.graph.erase_node(node)


def _promote_types(module: GraphModule) -> None:
    with _fake_mode(module), enable_python_dispatcher():
        promote_types(module)
