"""Brings an exported program down to the ATen ops that have ONNX translations.

`torch.onnx.export` does this by tracing the whole program again, and then runs it once more to
promote types. Here only the nodes that need it are touched, using the shapes already recorded.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from mhc_export.aliasing import mutates
from mhc_export.errors import InputError
from mhc_export.failures import first_line
from mhc_export.graphs import copy_of, made_functional
from mhc_export.progress import log
from mhc_export.torch_internals.dispatch import HigherOrderOperator, OpOverload, can_decompose
from mhc_export.torch_internals.exporter import (
    ONNXRegistry,
    can_translate,
    decompositions_for,
    promote_types,
)
from mhc_export.torch_internals.symbolic import (
    FakeTensorMode,
    detect_fake_mode,
    enable_python_dispatcher,
    make_fx,
    size_oblivious,
)
from mhc_export.trace.patches.general_sizes import general_sizes
from mhc_export.translator.folding import fold
from mhc_export.translator.mutation import remove_mutation
from mhc_export.translator.operators import REWRITES
from mhc_export.translator.operators.complex_moves import by_parts, moves_complex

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
    """Return `program`, traced again if need be, and a functional, type-promoted graph of it."""
    with size_oblivious(), general_sizes():
        lowering = _Lowering(registry)
        module = GraphModule(program.graph_module, copy_of(program.graph))
        obstacle = lowering.lower(module, program)
        if obstacle and (mutates(obstacle) or isinstance(obstacle.target, HigherOrderOperator)):
            log.debug("Tracing again, which is slower, to make %s functional.", obstacle.target)
            with _refusing(obstacle):
                program = made_functional(program)
            module = GraphModule(program.graph_module, copy_of(program.graph))
            lowering.fold(module, program)
            obstacle = next(filter(None, map(lowering.decompose, _parts(module))), None)
        if obstacle:
            log.debug("Tracing again, which is slower, to take %s apart.", obstacle.target)
            with _refusing(obstacle):
                program = program.run_decompositions(lowering.decompositions)
            module = GraphModule(program.graph_module, copy_of(program.graph))
            lowering.fold(module, program)
        for part in _parts(module):
            _remove_assertions(part)
            lowering.apply_rewrites(part)
            _promote_types(part)
    return program, module


def _parts(module: GraphModule) -> list[GraphModule]:
    return [part for part in module.modules() if isinstance(part, GraphModule)]


class _Lowering:
    """Takes nodes apart until each one has a translation in `registry`."""

    def __init__(self, registry: ONNXRegistry) -> None:
        self.registry = registry
        self.expansions: dict[Hashable, GraphModule | None] = {}  # layers repeat the same calls

    @cached_property
    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        """Return torch's rules for the ops that have neither a translation nor a rewrite."""
        return {op: rule for op, rule in self.stock_rules.items() if op not in REWRITES}

    @cached_property
    def stock_rules(self) -> dict[Any, Callable[..., Any]]:
        """Return torch's rules for the ops that have no translation."""
        return decompositions_for(self.registry)

    def apply_rewrites(self, module: GraphModule) -> None:
        """Replace each operator that has a rewrite, also among those that rewrites bring."""
        seen: set[Node] = set()
        while due := [n for n in module.graph.nodes if n not in seen and _rewrite_of(n)]:
            seen.update(due)
            for node in due:
                with _refusing(node):
                    if not self.expand(node, module):
                        raise NotImplementedError("torch defines this call by writes in place")

    def lower(self, module: GraphModule, program: ExportedProgram) -> Node | None:
        """Lower `module` node by node, or return a node that takes a new trace."""
        _remove_assertions(module)
        blocks = (n for n in module.graph.nodes if isinstance(n.target, HigherOrderOperator))
        if obstacle := remove_mutation(module.graph) or next(blocks, None):
            return obstacle
        self.fold(module, program)
        return self.decompose(module)

    def fold(self, module: GraphModule, program: ExportedProgram) -> None:
        """Compute the steps of a functional graph that have no ONNX form and need no input."""
        _remove_assertions(module)
        try:
            fold(module.graph, program, partial(self.lacks_form, module))
        except RuntimeError as error:
            raise InputError(f"fails on its own weights: {first_line(error)}.") from error

    def lacks_form(self, module: GraphModule, node: Node) -> bool:
        """Tell whether `node` has no translation, and no parts that all have one."""
        op = node.target
        if not isinstance(op, OpOverload) or op.overloadpacket in _CASTS:
            return False
        if node.meta.get("unbacked_bindings"):  # later shapes refer to the size of its result
            return False
        if not (_rewrite_of(node) or self.needs_expanding(op)):
            return not can_translate(self.registry, node)
        try:
            traced = self.expansion(node, module)
        except (RuntimeError, TypeError, AssertionError):
            return True
        return any(
            not (can_translate(self.registry, part) or (traced and _rewrite_of(part)))
            for part in (traced.graph.nodes if traced else [node])
            if isinstance(part.target, OpOverload)
        )

    def decompose(self, module: GraphModule) -> Node | None:
        """Take apart the nodes of a functional graph, or return one that takes a new trace."""
        _remove_assertions(module)
        for node in list(module.graph.nodes):
            if not isinstance(node.target, OpOverload):
                continue
            if node.target.overloadpacket in _CASTS:
                node.target = torch.ops.prims.convert_element_type.default
                node.args, node.kwargs = (node.args[0], node.meta["val"].dtype), {}
            elif not _rewrite_of(node) and self.needs_expanding(node.target):
                with _refusing(node):
                    if not self.expand(node, module):
                        return node
        return None

    def needs_expanding(self, op: OpOverload) -> bool:
        """Tell whether `op` must be taken apart before it is translated."""
        if not self.registry.is_registered(op):
            return True
        # torch.onnx.export always decomposes composite views, so their translations go unused.
        composite = can_decompose(op) and op.namespace == "aten"
        view = op.is_view or torch.Tag.maybe_aliasing_or_mutating in op.tags
        return composite and view and op not in (aten.reshape.default, aten.contiguous.default)

    def expand(self, node: Node, module: GraphModule) -> bool:
        """Replace `node` with its parts. Return False if that would take a new trace."""
        if node.meta.get("unbacked_bindings") and node.target not in REWRITES:
            return False
        if (traced := self.expansion(node, module)) is None:
            return True
        sources = node.all_input_nodes
        expansion = traced.graph
        if any(mutates(inner) or inner.op == "get_attr" for inner in expansion.nodes):
            return False
        graph = module.graph
        with graph.inserting_before(node):
            given = dict(zip(expansion.find_nodes(op="placeholder"), sources, strict=True))
            result: Any = graph.graph_copy(expansion, given)
        for inner, made in given.items():
            if inner.op != "placeholder":
                made.meta["stack_trace"] = node.meta.get("stack_trace", "")
        if isinstance(result, Node):
            node.replace_all_uses_with(result)
        else:
            for item in list(node.users):
                item.replace_all_uses_with(result[item.args[1]])
                graph.erase_node(item)
        graph.erase_node(node)
        return True

    def expansion(self, node: Node, module: GraphModule) -> GraphModule | None:
        """Return the result of `trace`, which runs once for all nodes that are alike."""
        sources = node.all_input_nodes
        key = (
            node.target,
            repr(map_arg((node.args, node.kwargs), lambda source: f"%{sources.index(source)}")),
            *(_geometry(source.meta["val"]) for source in sources),
        )
        if key not in self.expansions:
            self.expansions[key] = self.trace(node, module)
        return self.expansions[key]

    def trace(self, node: Node, module: GraphModule) -> GraphModule | None:
        """Trace the ops that `node` is made of. Return None if it can be translated as it is."""
        sources, op, kept = node.all_input_nodes, node.target, False
        assert isinstance(op, OpOverload)
        rewrite = _rewrite_of(node)

        def call(*values: Any) -> Any:
            nonlocal kept
            args, kwargs = map_arg((node.args, node.kwargs), lambda s: values[sources.index(s)])
            result = rewrite(*args, **kwargs) if rewrite else NotImplemented
            if result is not NotImplemented:
                return result
            kept = not self.needs_expanding(op)
            rule = self.stock_rules.get(op, op) if op in REWRITES else op
            return None if kept else rule(*args, **kwargs)

        with _fake_mode(module), enable_python_dispatcher(), torch.no_grad():
            # Two nodes may record one tensor object, which the tracer would take for one input.
            values = [source.meta["val"] for source in sources]
            values = [v.detach() if isinstance(v, torch.Tensor) else v for v in values]
            traced = make_fx(call, decomposition_table=self.decompositions)(*values)
        return None if kept else traced


def _rewrite_of(node: Node) -> Callable[..., Any] | None:
    return partial(by_parts, node.target) if moves_complex(node) else REWRITES.get(node.target)


@contextmanager
def _refusing(node: Node) -> Iterator[None]:
    """Report a failure to take `node` apart under the name of its operator."""
    try:
        yield
    except (RuntimeError, TypeError, AssertionError) as error:
        raise untranslatable(node, error) from error


def untranslatable(node: Node, cause: BaseException) -> InputError:
    """Return the error that refuses one step of a model, under the name of its op."""
    name = (
        node.target
        if isinstance(node.target, OpOverload)
        else getattr(node.target, "__name__", node)
    )
    return InputError(
        f"uses {name} in a way that cannot be written in ONNX: {first_line(cause)}. "
        "Rewrite that step with other ops."
    )


def _geometry(value: Any) -> str:
    """Describe the dtypes, shapes and strides in `value`, as a key for the cache of expansions."""

    def describe(item: Any) -> Any:
        return (item.dtype, item.shape, item.stride()) if isinstance(item, torch.Tensor) else item

    return repr(map_aggregate(value, describe))


def _fake_mode(module: GraphModule) -> FakeTensorMode:
    values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    return detect_fake_mode(values) or FakeTensorMode()


def _remove_assertions(module: GraphModule) -> None:
    """Drop the assertions, which ONNX lacks. Guards later enforce those on the inputs' sizes."""
    for node in list(module.graph.nodes):
        if getattr(node.target, "overloadpacket", None) in _ASSERTIONS:
            module.graph.erase_node(node)


def _promote_types(module: GraphModule) -> None:
    with _fake_mode(module), enable_python_dispatcher():
        promote_types(module)
