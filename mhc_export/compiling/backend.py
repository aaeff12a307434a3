"""Implements `backend="mhc"`, which torch finds through the package's entry point."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from mhc_export import aliasing
from mhc_export.capture.result import near_miss_lines
from mhc_export.compiling import GraphReport, reports
from mhc_export.compiling.kernel_calls import call_kernels, folding_loses
from mhc_export.compiling.live_capture import capture_live
from mhc_export.compiling.retracing import DEVICES, Retracer
from mhc_export.failures import first_line
from mhc_export.graphs import copy_of
from mhc_export.progress import log
from mhc_export.torch_internals import dynamo
from mhc_export.torch_internals.dispatch import tree_leaves
from mhc_export.torch_internals.dynamo import inductor
from mhc_export.torch_internals.symbolic import FakeTensor


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Put the mHC of one graph from Dynamo on our kernels, and compile the rest with Inductor.

    `mode` and `options` are Inductor's. A graph with nothing to capture goes to Inductor unchanged,
    and so does one whose rewrite fails. The outcome is logged, and added to `compiling.reports`.
    """
    untouched, compiled = None, None
    try:
        graph, report = _rewritten(module, example_inputs)
        if graph:
            untouched = copy_of(module.graph)
            _replace_body(module, graph)
            compiled = inductor(module, example_inputs, mode, options)
    except dynamo.SIGNALS:
        raise
    except Exception as error:  # whatever plain torch.compile runs must run here too
        log.debug("torch.compile: the rewrite failed.", exc_info=True)
        cause = f"{type(error).__name__}: {first_line(error)}"
        report = GraphReport(skipped=f"its rewrite failed ({cause})")
        if untouched:
            _replace_body(module, untouched)
    if compiled is None:
        compiled = inductor(module, example_inputs, mode, options)
    _tell(report)
    return compiled


def _tell(report: GraphReport) -> None:
    """Keep and log the report of one graph."""
    reports.append(report)
    if report.sites:
        names = ", ".join(dict.fromkeys(site.spec.op.name for site in report.sites))
        log.info("torch.compile: %d mHC ops run on the kernels: %s.", len(report.sites), names)
    if report.near_misses:
        log.warning("torch.compile: %s", "\n".join(near_miss_lines(report.near_misses)))
    if report.skipped:
        log.warning("torch.compile: a graph is left to Inductor whole, since %s.", report.skipped)


def _rewritten(module: GraphModule, inputs: Sequence[Any]) -> tuple[Graph | None, GraphReport]:
    """Return a graph for `module` that calls the kernels, or None if it is to stay as it is."""

    def left(reason: str) -> tuple[None, GraphReport]:
        return None, GraphReport(skipped=reason)

    if next(module.parameters(), None) is not None:
        return left("its weights are built in, as with freezing")
    given = module.graph.find_nodes(op="placeholder")
    if not any(isinstance(dynamo.recorded_value(node), Tensor) for node in given):
        return None, GraphReport()
    values = tree_leaves([dynamo.recorded_value(node) for node in module.graph.nodes])
    tensors = [value for value in values if isinstance(value, Tensor)]
    if any(type(t) is not FakeTensor or t.device.type not in DEVICES for t in tensors):
        return left("it holds tensors that are not plain CPU or CUDA tensors")
    if any(node.target in (Tensor.set_, "set_", "resize_") for node in module.graph.nodes):
        return left("it gives a tensor other memory, as an assignment to `.data` does")

    weights = _weights(given, inputs)
    tracer = Retracer(module)
    traced = tracer.to_aten(functional=False)
    found = None if tracer.autocasts else capture_live(traced, weights)
    if found is None:
        if _writes_to_shared_input(traced.graph):
            return left("it writes to an input that shares memory with another")
        traced = tracer.to_aten(functional=True)
        if (found := capture_live(traced, weights)) is None:
            return left("its mHC may depend on a write in place")
    graph, report = found
    if not report.sites:
        return None, report
    if any(_grad_modes(module)) and any(tensor.grad_fn is not None for tensor in tensors):
        reason = "it needs gradients, which the kernels lack. For inference, use torch.no_grad()"
        return None, replace(report, sites=(), skipped=reason)
    if tracer.changes_modes:
        return left("it switches autocast on or off for the code that follows it")
    if folding_loses(graph, report.sites, traced.graph):
        return left("it has so few tokens that folding its weights would cost more than is saved")

    call_kernels(graph, report.sites)
    _keep_modes(graph, module, tracer)
    for node in graph.find_nodes(op="get_attr"):
        name = f"mhc_{node.name}"
        setattr(module, name, getattr(traced, str(node.target)))
        node.target = name
    for number in tracer.floats:
        float(number)  # makes Dynamo guard on the value that was assumed
    return graph, report


def _weights(nodes: Sequence[Node], inputs: Sequence[Any]) -> list[int]:
    """Return the places of the stored inputs of fixed size. They decide only what is captured."""
    tensors = [place for place, value in enumerate(inputs) if isinstance(value, Tensor)]
    parameters = [place for place in tensors if isinstance(inputs[place], nn.Parameter)]
    stored = [place for place in tensors if place in parameters or dynamo.is_stored(nodes[place])]
    if len(stored) == len(tensors):  # then the data is among them, as in `lambda: model(DATA)`
        stored = parameters
    shapes = ((place, dynamo.recorded_value(nodes[place]).shape) for place in stored)
    return [place for place, shape in shapes if all(isinstance(size, int) for size in shape)]


def _writes_to_shared_input(graph: Graph) -> bool:
    """Whether a write reaches two inputs. A functional graph would take them to be separate."""
    aliases, inputs = aliasing.Aliases(graph), set(graph.find_nodes(op="placeholder"))
    return any(len(aliases.of(node) & inputs) > 1 for node in aliases.written() & inputs)


def _grad_modes(module: GraphModule) -> list[bool]:
    """Return whether gradients are on at the graph's start, and after each switch."""
    switches = module.graph.find_nodes(op="call_function", target=dynamo.SET_GRAD_MODE)
    return [torch.is_grad_enabled(), *(bool(node.args[0]) for node in switches)]


def _keep_modes(graph: Graph, module: GraphModule, tracer: Retracer) -> None:
    """Run the graph as it was traced, with no gradients and with autocast's casts made already."""
    dynamo.switch_off_autocast(graph, sorted(tracer.autocasts))
    modes = _grad_modes(module)
    if modes[0] or modes[-1]:
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            graph.call_function(dynamo.SET_GRAD_MODE, (False,))
        with graph.inserting_before(graph.output_node()):
            graph.call_function(dynamo.SET_GRAD_MODE, (modes[-1],))


def _replace_body(module: GraphModule, graph: Graph) -> None:
    """Make `module` compute `graph`. Its own inputs stay, with what Dynamo knows about them."""
    target = module.graph
    for node in reversed(target.nodes):
        if node.op != "placeholder":
            target.erase_node(node)
    inputs = (each.find_nodes(op="placeholder") for each in (graph, target))
    target.output(target.graph_copy(graph, dict(zip(*inputs, strict=True))))
    module.recompile()
