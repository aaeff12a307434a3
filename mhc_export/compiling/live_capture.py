"""Captures mHC in a graph whose weights are inputs, and may differ from call to call."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from mhc_export import aliasing
from mhc_export.capture import aten
from mhc_export.capture.editor import GraphEditor
from mhc_export.capture.live import Formula, LiveTensor, identity
from mhc_export.capture.match import Constant
from mhc_export.capture.rewrite import replace_sites
from mhc_export.capture.tidy import tidied_graph
from mhc_export.compiling import GraphReport
from mhc_export.compiling.retracing import autocast_off
from mhc_export.torch_internals.dispatch import tree_map, tree_map_only

_ATEN = torch.ops.aten


def capture_live(module: GraphModule, weights: Collection[int]) -> tuple[Graph, GraphReport] | None:
    """Return a graph with the same inputs whose mHC is `torch.ops.mhc` nodes, and a report.

    `module` is an ATen graph, and `weights` are the positions of its stored inputs. The result is
    None if it could depend on a write in place.
    """
    graph = tidied_graph(module)
    inputs = graph.find_nodes(op="placeholder")
    stored: dict[Node, tuple[str, Tensor]] = {
        inputs[place]: (inputs[place].name, LiveTensor.of_node(inputs[place])) for place in weights
    }
    for node in graph.find_nodes(op="get_attr"):  # from `torch.tensor([...])` in the model's code
        if {aten.name(user) for user in node.users} == {"lift_fresh_copy"}:
            stored[node] = node.name, getattr(module, str(node.target))
    editor = _LiveEditor(graph, stored)
    with torch.no_grad(), autocast_off(), torch.device("cpu"):
        found = replace_sites(editor, _last_writes(graph))
    if found is None:
        return None
    editor.inline_constants()
    return graph, GraphReport(*found)


def _last_writes(graph: Graph) -> set[Node]:
    """Return the copies into its inputs that end a functional graph."""
    found, node = set(), graph.output_node().prev
    while aten.name(node) == "copy" and aliasing.mutates(node):
        found.add(node)
        node = node.prev
    return found


def _is_fresh(tensor: LiveTensor, node: Node) -> bool:
    """Whether folding has made the tensor, in row-major order and in memory of its own."""
    in_order = tensor.formula.outline.is_contiguous() and node.meta["val"].is_contiguous()
    return (
        in_order and not tensor.formula.node and aten.name(node) in ("index_select", "mul", "add")
    )


class _LiveEditor(GraphEditor):
    """Gives each op its parameters from nodes that compute them on every call."""

    def __init__(self, graph: Graph, stored: dict[Node, tuple[str, Tensor]]) -> None:
        super().__init__(graph, stored)
        self._constants: list[Node] = []

    def _parameter(self, constant: Constant, fallback: str) -> Node:
        return self._cast(self._node_for(constant.value, {}), torch.float32)

    def _node_for(self, tensor: Tensor, made: dict[int, Node]) -> Node:
        """Return a node with the tensor's value. What capture did in fp64 is done in fp32."""
        if identity(tensor) not in made:
            if not isinstance(tensor, LiveTensor):
                value = tensor.float() if tensor.is_floating_point() else tensor
                self._constants.append(node := self._new_input("constant", value))
            elif tensor.formula.node:
                self._hoist(node := tensor.formula.node)
            else:
                node = self._replayed(tensor.formula, made)
            made[identity(tensor)] = node
        return made[identity(tensor)]

    def _replayed(self, formula: Formula, made: dict[int, Node]) -> Node:
        """Insert the op that capture applied to live tensors, so that it runs on each call."""

        def argument(item: Any) -> Any:
            if isinstance(item, Tensor):
                return self._node_for(item, made)
            if isinstance(item, torch.device):
                return self._device
            return torch.float32 if item is torch.float64 else item

        args, kwargs = tree_map(argument, formula.arguments)
        if formula.op is _ATEN._to_copy.default:
            return self._cast(args[0], kwargs["dtype"])
        op = formula.op
        if op is _ATEN.reshape.default and _is_fresh(formula.arguments[0][0], args[0]):
            # Inductor would compute it in the new shape, where its loop cannot be vectorised.
            outline = formula.outline
            op, args = _ATEN.as_strided.default, (args[0], [*outline.shape], [*outline.stride()])
        fakes, named = tree_map_only(Node, lambda node: node.meta["val"], (args, kwargs))
        with self.fake_mode:
            node = self._call(op, args, op(*fakes, **named))
        node.kwargs = kwargs
        return node

    def _hoist(self, node: Node) -> None:
        """Move a constant of the model before the op, which may need it sooner than the model."""
        if node > self._at:
            for source in node.all_input_nodes:
                self._hoist(source)
            self._at.prepend(node)

    def inline_constants(self) -> None:
        """Turn the inputs that capture has added into literals."""
        for node in self._constants:
            value = self.stored[node][1]
            if node.users:
                place = {"dtype": value.dtype, "device": node.meta["val"].device}
                with self.graph.inserting_before(min(node.users)):
                    literal = self.graph.call_function(torch.tensor, (value.tolist(),), place)
                node.replace_all_uses_with(literal, propagate_meta=True)
            self.graph.erase_node(node)
