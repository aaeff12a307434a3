"""Wraps what a backend of `torch.compile` needs from Dynamo's graphs, and from Inductor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis, SkipFrame
from torch._dynamo.source import is_from_closure_source, is_from_global_source
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Graph, GraphModule, Node

# A backend must let these pass: they tell Dynamo what to do next, and are no failures.
SIGNALS = (RestartAnalysis, SkipFrame)

# The targets of the nodes for `tensor.data`, and for `torch.no_grad()` and its like.
READ_DATA: Any = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
SET_GRAD_MODE: Any = torch._C._set_grad_enabled


def is_stored(node: Node) -> bool:
    """Whether an input of Dynamo's graph is held by a module, a global or a closure."""
    if node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"):
        return True
    source = getattr(node, "_dynamo_source", None)
    return bool(source) and (is_from_global_source(source) or is_from_closure_source(source))


def recorded_value(node: Node) -> Any:
    """Return the fake tensors or symbolic number that Dynamo recorded for a node, or None."""
    return node.meta.get("example_value")


def plain_call(target: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]] | None:
    """Return the subgraph and its arguments, if without gradients a node only calls that.

    Such nodes come from `torch.utils.checkpoint` and `nested_compile_region`.
    """
    if target is torch.ops.higher_order.tag_activation_checkpoint:
        return args[0], args[1:]
    if target is torch.ops.higher_order.invoke_subgraph:
        return args[0], args[2:]
    return None


def switch_off_autocast(graph: Graph, devices: Sequence[str]) -> None:
    """Make all of a graph's work run with autocast off on these types of device."""
    for device in devices:
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            context = graph.call_function(_enter_autocast, (device, None, False, None))
        with graph.inserting_before(graph.output_node()):
            graph.call_function(_exit_autocast, (context,))


def inductor(module: GraphModule, inputs: Sequence[Any], mode: str | None, options: Any) -> Any:
    """Compile a graph from Dynamo as the default backend of `torch.compile` does."""
    return torch._TorchCompileInductorWrapper(mode, options, None)(module, inputs)
