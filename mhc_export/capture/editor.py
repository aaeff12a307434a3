"""Puts matched ops into a graph, and turns the graph back into a program."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Graph, Node

from mhc_export import ops
from mhc_export.capture import aten
from mhc_export.capture.facts import Facts
from mhc_export.capture.match import Constant, Match, OutputOf
from mhc_export.capture.tidy import size_providers, tidied_graph
from mhc_export.spec import Slot
from mhc_export.tensors import TORCH_DTYPES
from mhc_export.torch_internals.dispatch import HigherOrderOperator
from mhc_export.torch_internals.symbolic import expression, fake_mode_of

_ATEN = torch.ops.aten
MODULE = "mhc_module"  # the key, in an op's `meta`, of the module that it came from


class GraphEditor:
    """Edits a graph in place. `stored` has the path and value of each input that is a weight."""

    def __init__(self, graph: Graph, stored: dict[Node, tuple[str, torch.Tensor]]) -> None:
        self.graph, self.stored = graph, stored
        self.fake_mode = fake_mode_of(node.meta.get("val") for node in graph.nodes)
        self._origins: set[Node] = set()
        self._copies: dict[Node, Node] = {}  # new parameters that only differ in dtype or shape

    def facts(self) -> Facts:
        """Collect the facts about the graph as it is now."""
        return Facts(self.graph, self.stored)

    def apply(self, facts: Facts, matches: Sequence[Match]) -> None:
        """Insert the ops, then remove what only fed the nodes that they replace."""
        self._facts, self._providers = facts, size_providers(self.graph)
        self._replaced: dict[Node, tuple[Node, bool]] = {}
        self._ordered: dict[tuple[Node, tuple[int, ...], int], Node] = {}
        self._results: dict[Match, dict[Slot, Node]] = {}
        for match in sorted(matches, key=lambda match: facts.order[match.position(facts)]):
            self._insert(match)
        if not all(map(facts.is_row_major, self._replaced)):
            # Strides change downstream, so a view may no longer be possible.
            for node in self.graph.find_nodes(op="call_function", target=_ATEN.view.default):
                node.target = _ATEN.reshape.default
        self.graph.eliminate_dead_code(
            lambda node: node.op in ("placeholder", "output") or _has_effect(node)
        )

    def _insert(self, match: Match) -> None:
        """Add the match's op, and point the users of the nodes that it replaces at its outputs."""
        spec, op = match.spec, match.spec.op
        self._at = match.position(self._facts)
        self._device = next(iter(match.outputs.values()), self._at).meta["val"].device
        shapes = {slot: spec.shape(slot, match.tokens) for slot in op.inputs + op.outputs}
        dtypes = {slot: TORCH_DTYPES[spec.dtype(slot)] for slot in shapes}
        inputs = [self._input(match, slot, shapes[slot], dtypes[slot]) for slot in op.inputs]
        values = [self._fake(shapes[slot], dtypes[slot]) for slot in op.outputs]
        several = len(values) > 1
        call = self._call(ops.overload(op), inputs, tuple(values) if several else values[0])
        call.kwargs, call.meta[MODULE] = dict(spec.attributes), match.module
        results = self._results[match] = {
            slot: self._call(operator.getitem, (call, index), value) if several else call
            for index, (slot, value) in enumerate(zip(op.outputs, values, strict=True))
        }
        for slot, old in match.outputs.items():
            self._at, transposed = old, slot in match.transposed
            new = self._transpose(results[slot]) if transposed else results[slot]
            reordered = slot in match.orders
            new = self._permute(new, match.orders[slot]) if reordered else new
            old.replace_all_uses_with(self._conform(new, old.meta["val"].shape, aten.dtype(old)))
            self._replaced[old] = (new, False) if reordered else (results[slot], transposed)

    def _input(self, match: Match, slot: Slot, shape: Sequence[Any], dtype: torch.dtype) -> Node:
        """Return a node that holds one input of the op, in the op's shape and dtype."""
        source = match.inputs[slot]
        if isinstance(source, Constant):
            node = self._parameter(source, f"{match.module}.{slot.value}".lstrip("."))
            if slot.is_parameter:
                return node
            node = self._cast(node, dtype)
            return self._call(
                _ATEN.expand.default, (node, self._sizes(shape)), self._fake(shape, dtype)
            )
        if isinstance(source, OutputOf):
            node = self._cast(self._results[source.match][source.slot], source.dtype)
            return self._conform(node, shape, dtype)
        source = self._facts.root(source)
        node, transposed = self._replaced.get(source, (source, False))
        if slot.is_stream:  # a replaced node's own rounding is part of the meaning
            node = self._cast(node, aten.dtype(source))
        if order := match.orders.get(slot):
            node = self._in_order(node, shape, order)
        node = self._conform(node, shape, dtype)
        if match.bias and slot is Slot.X:
            bias = self._cast(
                self._parameter(match.bias, f"{match.module}.bias".lstrip(".")), dtype
            )
            return self._call(_ATEN.add.Tensor, (node, bias), self._fake(shape, dtype))
        return self._transpose(node) if transposed != (slot in match.transposed) else node

    def _in_order(self, node: Node, shape: Sequence[Any], order: tuple[int, ...]) -> Node:
        """Return the tensor of this shape that `node` holds with its axes in `order`."""
        key = node, order, shape[-1]
        if key not in self._ordered:  # a PRE and its POST share one copy
            stored = self._conform(node, [shape[axis] for axis in order], aten.dtype(node))
            self._ordered[key] = self._permute(stored, sorted(order, key=order.__getitem__))
        return self._ordered[key]

    def _parameter(self, constant: Constant, fallback: str) -> Node:
        """Return the model's own tensor if it has these values, or else a new parameter.

        A new one is named after the tensor that it comes from, or else after `fallback`.
        """
        value = constant.value.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        self._origins.update(constant.origins)
        sized = [node for node in constant.origins if self.stored[node][1].numel() == value.numel()]
        equal = [
            n
            for n in sized
            if torch.equal(self.stored[n][1].cpu().float().flatten(), value.flatten())
        ]
        for node in equal:
            if (self.stored[node][1].shape, aten.dtype(node)) == (value.shape, value.dtype):
                return node
        path = f"{self.stored[(equal or sized)[0]][0] if sized else fallback}_folded"
        devices = (self.stored[origin][1].device for origin in [*constant.origins, *self.stored])
        node = self._new_input(path, value.to(next(devices, value.device)))
        if equal:
            self._copies[node] = equal[0]
        return node

    def _new_input(self, path: str, value: torch.Tensor) -> Node:
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            node = self.graph.placeholder(f"p_{path}")
        node.target = node.name
        node.meta["val"] = self._fake(value.shape, value.dtype)
        self.stored[node] = path, value
        return node

    def _conform(self, node: Node, shape: Sequence[Any], dtype: torch.dtype) -> Node:
        """Reshape and cast a node, where it does not have this shape and dtype already."""
        number = self._facts.number
        if list(map(number, node.meta["val"].shape)) != list(map(number, shape)):
            sizes = self._sizes(shape, infer=True)
            node = self._call(
                _ATEN.reshape.default, (node, sizes), self._fake(shape, aten.dtype(node))
            )
        return self._cast(node, dtype)

    def _cast(self, node: Node, dtype: torch.dtype) -> Node:
        if aten.dtype(node) is dtype:
            return node
        cast = self._call(
            _ATEN._to_copy.default, (node,), self._fake(node.meta["val"].shape, dtype)
        )
        cast.kwargs = {"dtype": dtype}
        return cast

    def _transpose(self, comb: Node) -> Node:
        rank = comb.meta["val"].ndim
        return self._permute(comb, (*range(rank - 2), rank - 1, rank - 2))

    def _permute(self, node: Node, order: Sequence[int]) -> Node:
        value = node.meta["val"].permute(order)
        moved = self._call(_ATEN.permute.default, (node, list(order)), value)
        dense = self._call(_ATEN.clone.default, (moved,), self._fake(value.shape, value.dtype))
        dense.kwargs = {"memory_format": torch.contiguous_format}
        return dense

    def _sizes(self, shape: Sequence[Any], infer: bool = False) -> list[Any]:
        """Turn `shape` into an op's arguments, with a node for each dynamic size.

        With `infer`, a size is -1 if it is the only dynamic one, or if no earlier tensor has it.
        """
        dynamic = [s for s in shape if not expression(s).is_Integer]
        sizes: list[Any] = []
        for size in shape:
            if not any(size is other for other in dynamic):
                sizes.append(int(size))
                continue
            node, dim = self._providers[expression(size)]
            late = self._facts.order[node] >= self._facts.order[self._at]
            if infer and (late or len(dynamic) == 1):
                sizes.append(-1)
            else:
                sizes.append(self._call(_ATEN.sym_size.int, (node, dim), size))
        return sizes

    def _fake(self, shape: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        with self.fake_mode:
            return torch.empty(tuple(shape), dtype=dtype, device=self._device)

    def _call(self, target: Any, args: Sequence[Any], value: Any) -> Node:
        """Insert a node at the current position. `value` is its fake result."""
        with self.graph.inserting_before(self._at):
            node = self.graph.call_function(target, tuple(args))
        kept = ("nn_module_stack", "stack_trace", "torch_fn")
        node.meta = {key: self._at.meta[key] for key in kept if key in self._at.meta}
        node.meta["val"] = value
        return node


class ProgramEditor(GraphEditor):
    """Edits a tidied copy of a program's graph, and makes a program of it again."""

    def __init__(self, program: ExportedProgram) -> None:
        graph = tidied_graph(program.graph_module)
        signature, values = program.graph_signature, {**program.state_dict, **program.constants}
        changed = {spec.target for spec in signature.output_specs if spec.target}
        inputs = graph.find_nodes(op="placeholder")
        self.program, self._specs = program, dict(zip(inputs, signature.input_specs, strict=True))
        # Each parameter, buffer and constant that the model never changes.
        stored = {
            node: (spec.target, tensor)
            for node, spec in self._specs.items()
            if spec.target in values and spec.target not in changed
            if isinstance(tensor := values[spec.target], torch.Tensor)
        }
        super().__init__(graph, stored)

    def finish(self) -> ExportedProgram:
        """Return the edited program, without the weights that were folded into new ones."""
        program, graph = self.program, self.graph
        state, constants = dict(program.state_dict), dict(program.constants)
        for node in self._origins:
            if not node.users:
                for tensors in (state, constants) if node in self._specs else ():
                    tensors.pop(self.stored[node][0], None)
                graph.erase_node(node)
        specs = []
        for node in (node for node in graph.nodes if node.op == "placeholder"):
            spec = self._specs.get(node)
            if spec is None:
                path, value = self.stored[node]
                origin = self._copies.get(node)
                if origin and origin in self._specs and not origin.users:
                    path = self.stored[origin][0]
                while path in state or path in constants:
                    path += "_"
                state[path] = torch.nn.Parameter(value, requires_grad=False)
                spec = InputSpec(InputKind.PARAMETER, TensorArgument(node.name), path)
            specs.append(spec)
        results: Any = graph.output_node().args[0]
        outputs = [
            replace(spec, arg=replace(spec.arg, name=node.name)) if isinstance(node, Node) else spec
            for spec, node in zip(program.graph_signature.output_specs, results, strict=True)
        ]
        return ExportedProgram(
            root=program.graph_module,
            graph=graph,
            graph_signature=ExportGraphSignature(specs, outputs),
            state_dict=state,
            range_constraints=program.range_constraints,
            module_call_graph=program.module_call_graph,
            constants=constants,
            verifiers=program.verifiers,
            example_inputs=program.example_inputs,
        )


def _has_effect(node: Node) -> bool:
    """Whether a node must stay with no users: asserts, writes, and calls of subgraphs."""
    if node.op == "get_attr" or aten.is_idle_dropout(node):
        return False
    return node.is_impure() or isinstance(node.target, HigherOrderOperator)
