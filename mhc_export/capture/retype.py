"""Converts the weights, inputs, streams and outputs of a captured program to another dtype."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_aggregate

from mhc_export.capture.result import Captured, SearchedProgram
from mhc_export.checkpoint.weights import converted_tensor
from mhc_export.graphs import copy_of
from mhc_export.ops import OP_OF_TARGET
from mhc_export.torch_internals.dispatch import OpOverload, schema_of, tree_leaves, tree_map_only
from mhc_export.torch_internals.symbolic import fake_mode_of

aten = torch.ops.aten

_MATRIX_PRODUCTS = (
    *(aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.einsum),
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten.scaled_dot_product_attention),
)


def retyped(captured: Captured, source: torch.dtype, target: torch.dtype) -> ExportedProgram:
    """Return the program in the dtype `target`.

    `source` is the dtype that the model ran in. Casts to fp32 that the model wrote are kept.
    """
    program = captured.program
    graph = copy_of(program.graph)
    retyper = _Retyper(source, target)
    state, constants = dict(program.state_dict), dict(program.constants)
    signature = program.graph_signature
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if _is_float(node):
            dtype = retyper.input_dtype(node, spec.kind)
            retyper.set_dtype(node, dtype)
            for tensors in (state, constants):
                if spec.target in tensors:
                    tensors[spec.target] = converted_tensor(
                        spec.target, tensors[spec.target], dtype
                    )
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        retyper.convert(node)

    output = graph.output_node()
    results, outputs = [], []
    for value, spec in zip(tree_leaves(output.args[0]), signature.output_specs, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT and _is_float(value):
            value = _cast(value, target, output)
            spec = replace(spec, arg=replace(spec.arg, name=value.name))
        results.append(value)
        outputs.append(spec)
    output.args = (tuple(results),)
    # What the old dtype kept from being captured may be a site now, and needs another search.
    searched = not captured.near_misses and source is not torch.float64
    return (SearchedProgram if searched else ExportedProgram)(
        root=program.graph_module,
        graph=graph,
        graph_signature=ExportGraphSignature(signature.input_specs, outputs),
        state_dict=state,
        range_constraints=program.range_constraints,
        module_call_graph=program.module_call_graph,
        constants=constants,
        verifiers=program.verifiers,
    )


class _Retyper:
    """Changes the dtypes of a graph's nodes in order, and adds a cast wherever two dtypes meet."""

    def __init__(self, source: torch.dtype, target: torch.dtype) -> None:
        self._target = target
        self._renamed = {} if source is torch.float32 else {source: target}
        self._before: dict[Node, torch.dtype] = {}  # the old dtype of each changed node

    def input_dtype(self, node: Node, kind: InputKind) -> torch.dtype:
        """Choose the new dtype of a floating-point input of the graph."""
        if _feeds_fp32_slot(node):
            return torch.float32
        # Tables such as rotary frequencies are small, and lose too much when rounded.
        matrix = kind is InputKind.BUFFER and node.meta["val"].ndim > 1
        if matrix or kind in (InputKind.PARAMETER, InputKind.USER_INPUT):
            return self._target
        return self._renamed.get(_dtype(node), _dtype(node))

    def set_dtype(self, node: Node, dtype: torch.dtype) -> None:
        """Record `dtype` for the node's floating-point results."""

        def changed(value: Tensor) -> Tensor:
            return _like(value, dtype) if value.is_floating_point() else value

        if _is_float(node):
            self._before[node] = _dtype(node)
        node.meta["val"] = tree_map_only(Tensor, changed, node.meta.get("val"))
        node.meta.pop("tensor_meta", None)

    def convert(self, node: Node) -> None:
        """Cast the node's inputs to the dtype that it now works in, and update its result."""
        floats = list(filter(_is_float, node.all_input_nodes))
        packet = getattr(node.target, "overloadpacket", None)
        if packet is aten._assert_tensor_metadata:
            node.graph.erase_node(node)
        elif node.target is operator.getitem:
            if _is_float(node):
                self.set_dtype(node, node.args[0].meta["val"][node.args[1]].dtype)  # type: ignore[union-attr]
        elif node.target in OP_OF_TARGET:
            self._convert_mhc(node)
        elif _needs_own_dtypes(node):
            for value in floats:
                _cast_input(node, value, self._before.get(value, _dtype(value)))
        elif stated := self._restate_dtypes(node):
            self.set_dtype(node, stated)
        elif node.target in (aten.type_as.default, aten.to.other):
            if _is_float(node):
                self.set_dtype(node, _dtype(node.args[1]))
        elif floats and packet is not aten.sym_size:
            dtype = self._working_dtype(node, floats)
            for value in floats:
                _cast_input(node, value, dtype)
            self.set_dtype(node, dtype)

    def _convert_mhc(self, node: Node) -> None:
        op = OP_OF_TARGET[node.target]
        node.args = tuple(
            _cast(value, self._target if slot.is_stream else torch.float32, node)
            for slot, value in zip(op.inputs, node.args, strict=True)
        )
        values = [
            _like(value, self._target if slot.is_stream else torch.float32)
            for slot, value in zip(op.outputs, tree_leaves(node.meta["val"]), strict=True)
        ]
        if len(values) > 1:
            node.meta["val"] = tuple(values)
        else:
            self.set_dtype(node, values[0].dtype)

    def _restate_dtypes(self, node: Node) -> torch.dtype | None:
        """Update any floating-point dtype among the node's arguments, and return the first."""
        stated = []

        def renamed(value: Any) -> Any:
            if isinstance(value, torch.dtype) and value.is_floating_point:
                value = self._renamed.get(value, value)
                stated.append(value)
            return value

        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), renamed)
        return stated[0] if stated else None

    def _working_dtype(self, node: Node, floats: list[Node]) -> torch.dtype:
        """Choose the dtype in which an ordinary op computes, given its floating-point inputs."""
        dtypes = {_dtype(value) for value in floats}
        if schema_of(node.target).is_mutable and _is_float(node.args[0]):  # type: ignore[union-attr]
            return _dtype(node.args[0])
        if node.target.overloadpacket in _MATRIX_PRODUCTS and self._target in dtypes:  # type: ignore[union-attr]
            return self._target
        # A finite stand-in for -inf, as in a mask, may not fit.
        numbers = [abs(n) for n in tree_leaves((node.args, node.kwargs)) if isinstance(n, float)]
        largest = max((n for n in numbers if n != torch.inf), default=0.0)
        if len(dtypes) == 1 and largest <= torch.finfo(*dtypes).max:
            return dtypes.pop()
        return torch.float64 if torch.float64 in dtypes else torch.float32


def _feeds_fp32_slot(node: Node) -> bool:
    """Whether an mHC op takes `node` as a parameter or a gate, which are fp32 in every dtype."""
    for user in node.users:
        if op := OP_OF_TARGET.get(user.target):
            if any(
                a is node and not s.is_stream for s, a in zip(op.inputs, user.args, strict=True)
            ):
                return True
        elif user.target is aten.expand.default and _feeds_fp32_slot(user):  # a stored gate
            return True
    return False


def _needs_own_dtypes(node: Node) -> bool:
    """Whether the node keeps its dtypes: it runs a subgraph, is complex or reinterprets bits."""
    values = tree_leaves([n.meta.get("val") for n in (node, *node.all_input_nodes)])
    return (
        not isinstance(node.target, OpOverload)
        or node.target is aten.view.dtype
        or any(isinstance(value, Tensor) and value.is_complex() for value in values)
    )


def _is_float(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, Tensor) and value.is_floating_point()


def _dtype(node: Any) -> torch.dtype:
    return node.meta["val"].dtype


def _like(value: Any, dtype: torch.dtype) -> Tensor:
    if value.dtype == dtype:
        return value
    with fake_mode_of([value]):
        return torch.empty_strided(value.shape, value.stride(), dtype=dtype)


def _cast_input(node: Node, value: Node, dtype: torch.dtype) -> None:
    node.replace_input_with(value, _cast(value, dtype, node))


def _cast(value: Any, dtype: torch.dtype, before: Node) -> Node:
    if _dtype(value) == dtype:
        return value
    with before.graph.inserting_before(before):
        cast = before.graph.call_function(aten._to_copy.default, (value,), {"dtype": dtype})
    origin = value if before.op == "output" else before
    cast.meta = {k: v for k, v in origin.meta.items() if k in ("nn_module_stack", "stack_trace")}
    cast.meta["val"] = _like(value.meta["val"], dtype)
    return cast
