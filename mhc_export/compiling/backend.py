"""The function behind `backend="mhc"`, which torch finds through the package's entry point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Interpreter, Node, traceback

from mhc_export.capture.result import near_miss_lines
from mhc_export.compiling import GraphReport, live_weights, reports
from mhc_export.compiling.live_capture import IN_PLACE, capture_live
from mhc_export.errors import InputError
from mhc_export.failures import first_line
from mhc_export.progress import log
from mhc_export.torch_internals.dispatch import tree_leaves
from mhc_export.torch_internals.symbolic import FakeTensor, inductor, make_fx, traced_value

_TRAINING = "it needs gradients, and the kernels have none"


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Put the mHC of one graph from Dynamo on our kernels, and compile the rest with Inductor.

    `mode` and `options` are Inductor's. A graph with nothing to capture, or that needs gradients,
    goes to Inductor unchanged. The outcome is logged, and added to `compiling.reports`.
    """
    report = _rewrite(module, example_inputs)
    compiled = inductor(module, example_inputs, mode, options)  # this may make Dynamo start again
    reports.append(report)
    if report.sites:
        names = ", ".join(dict.fromkeys(site.spec.op.name for site in report.sites))
        log.info("torch.compile: %d mHC ops run on the kernels: %s.", len(report.sites), names)
    if report.near_misses:
        log.warning("torch.compile: %s", "\n".join(near_miss_lines(report.near_misses)))
    if report.skipped:
        tell = log.info if report.skipped is _TRAINING else log.warning
        tell("torch.compile: a graph is left to Inductor whole, since %s.", report.skipped)
    return compiled


def _rewrite(module: GraphModule, example_inputs: Sequence[Any]) -> GraphReport:
    """Change `module` in place, if it holds mHC."""
    inputs = module.graph.find_nodes(op="placeholder")
    chosen = [_is_weight(*pair) for pair in zip(inputs, example_inputs, strict=True)]
    if not any(chosen):
        held = next(module.parameters(), None) is not None
        return GraphReport(skipped="its weights are built in, as with freezing" if held else "")
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    tensors = [value for value in values if isinstance(value, Tensor)]
    if any(tensor.grad_fn is not None for tensor in tensors):
        return GraphReport(skipped=_TRAINING)
    if any(type(t) is not FakeTensor or t.device.type not in ("cpu", "cuda") for t in tensors):
        return GraphReport(skipped="it holds tensors that are not plain CPU or CUDA tensors")

    tracer = _Retracer(module)
    # Writes in place are traced away only if they are in the way, since that also takes operators
    # apart. Under autocast it would cast twice.
    autocast = any(map(torch.is_autocast_enabled, ("cpu", "cuda"))) or "autocast" in module.code
    for functional in (False,) if autocast else (False, True):
        try:
            traced = tracer.to_aten(functional)
        except (RuntimeError, AssertionError) as error:
            return GraphReport(skipped=f"it cannot be traced to ATen ({first_line(error)})")
        places = zip(traced.graph.find_nodes(op="placeholder"), example_inputs, chosen, strict=True)
        try:
            graph, report = capture_live(traced, {n.name: t.shape for n, t, use in places if use})
        except InputError as error:
            return GraphReport(skipped=f"its mHC is past the kernels' limits ({error})")
        if report.skipped != IN_PLACE:
            break
    if graph:
        for number in tracer.floats:
            float(number)  # makes Dynamo guard on the value that was assumed
        _replace_body(module, graph, traced)
    return report


def _is_weight(node: Node, value: Any) -> bool:
    """Whether an input is a parameter or a buffer that could belong to a site."""
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return False
    static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    fixed = all(isinstance(size, int) for size in traced_value(node).shape)
    return (
        bool(static or isinstance(value, nn.Parameter))
        and fixed
        and live_weights.could_be_mhc(value.shape)
    )


class _Retracer(Interpreter):
    """Turns Dynamo's graph of Python calls into the ATen graph that capture reads."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        # With dynamic=True even an eps is an input. These were taken at their present values.
        self.floats: list[torch.SymFloat] = []

    def to_aten(self, functional: bool) -> GraphModule:
        """The graph, with the same inputs in the same order."""
        values = [traced_value(node) for node in self.graph.find_nodes(op="placeholder")]
        mode = next(value.fake_mode for value in values if isinstance(value, FakeTensor))
        with mode, traceback.preserve_node_meta(), torch.set_grad_enabled(torch.is_grad_enabled()):
            traced = make_fx(lambda *given: self.run(*given), pre_dispatch=not functional)(*values)
            if not functional:
                return traced
            # A second trace, as some operators write in place only once they are taken apart.
            run = torch.func.functionalize(Interpreter(traced).run)
            return make_fx(lambda *given: run(*given))(*values)

    def run_node(self, node: Node) -> Any:
        value = node.meta.get("example_value")
        if node.target == "item" and isinstance(value, torch.SymFloat) and value.node.has_hint():
            self.floats.append(value)
            return float(value.node.hint)
        return super().run_node(node)


def _replace_body(module: GraphModule, graph: Graph, owner: GraphModule) -> None:
    """Make `module` compute `graph`. Its own inputs stay, with what Dynamo knows about them."""
    target = module.graph
    for node in reversed(target.nodes):
        if node.op != "placeholder":
            target.erase_node(node)
    for node in graph.find_nodes(op="get_attr"):
        name = f"mhc_{node.name}"
        setattr(module, name, getattr(owner, str(node.target)))
        node.target = name
    inputs = (each.find_nodes(op="placeholder") for each in (graph, target))
    target.output(target.graph_copy(graph, dict(zip(*inputs, strict=True))))
    module.recompile()
