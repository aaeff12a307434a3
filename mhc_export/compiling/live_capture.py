"""Capture for a graph whose weights are inputs, and may differ from call to call."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from mhc_export import ops
from mhc_export.capture.editor import GraphEditor
from mhc_export.capture.result import NearMiss, Site
from mhc_export.capture.rewrite import replace_sites
from mhc_export.capture.tidy import tidied_graph
from mhc_export.compiling import GraphReport, live_weights
from mhc_export.runtimes.torch_kernels import kernel_overload

IN_PLACE = "its mHC may depend on a write in place"
_COMPUTED = (
    "a parameter or an eps would have to be computed from the model's weights on every call. "
    "Export computes them once"
)


class _Attempt(NamedTuple):
    """The result of capture on one draw of weights."""

    graph: Graph
    sites: tuple[Site, ...]
    near_misses: tuple[NearMiss, ...]
    made: dict[Node, Tensor]  # the inputs that capture added, in the graph's order


def capture_live(
    module: GraphModule, shapes: Mapping[str, Sequence[int]]
) -> tuple[Graph | None, GraphReport]:
    """A graph with the same inputs whose mHC runs on the kernels, or None if there is none.

    `module` is an ATen graph, and `shapes` names the inputs that are weights.
    """
    left_out: list[NearMiss] = []
    doubtful = live_weights.irregular(module.graph, shapes)
    # A second round goes without the weights that could not be read as they are.
    for _ in range(2):
        draws = [live_weights.draw(shapes, seed) for seed in range(2)]
        first = _attempt(module, draws[0])
        if first and not first.sites:
            return None, GraphReport(near_misses=tuple(left_out) or first.near_misses)
        second = first and _attempt(module, draws[1])
        if not (first and second):
            return None, GraphReport(skipped=IN_PLACE)
        if list(map(_outline, first.graph.nodes)) != list(map(_outline, second.graph.nodes)):
            break
        finder = live_weights.Finder(*draws)
        pairs = zip(first.made.items(), second.made.values(), strict=True)
        sources = {node: finder.source_of((value, other)) for (node, value), other in pairs}
        nodes = {node.name: node for node in first.graph.nodes}
        reads = {site.node: _weights_read(nodes[site.node], sources) for site in first.sites}
        unsound = [
            site
            for site, other in zip(first.sites, second.sites, strict=True)
            if site.spec != other.spec or None in reads[site.node] or reads[site.node] & doubtful
        ]
        if not unsound and None not in sources.values():
            _connect(first, {node: source for node, source in sources.items() if source})
            kept = {site.module for site in first.sites if site.spec.op.groups}
            misses = [miss for miss in left_out if miss.module not in kept]
            return first.graph, GraphReport(first.sites, tuple(misses) or first.near_misses)
        left_out = [NearMiss(site.module, site.node, "", _COMPUTED) for site in unsound]
        usable = set().union(*reads.values()) - doubtful
        shapes = {name: shape for name, shape in shapes.items() if name in usable}
    return None, GraphReport(skipped=_COMPUTED)


def _attempt(module: GraphModule, drawn: Mapping[str, Tensor]) -> _Attempt | None:
    graph = tidied_graph(module)
    given = {node.name: node for node in graph.find_nodes(op="placeholder")}
    for name in drawn:  # made-up weights are fp32, and a cast to their real dtype would round them
        for user in [user for user in given[name].users if _is_idle_cast(user)]:
            user.replace_all_uses_with(given[name])
    editor = GraphEditor(graph, {given[name]: (name, value) for name, value in drawn.items()})
    with torch.no_grad():
        found = replace_sites(editor)
    made = {}
    for node in [n for n in graph.nodes if n.op == "placeholder" and n.name not in given]:
        if node.users:
            made[node] = editor.stored[node][1]
        else:
            graph.erase_node(node)
    return found and _Attempt(graph, *found, made)


def _is_idle_cast(node: Node) -> bool:
    plain = node.target is torch.ops.aten.to.dtype and len(node.args) == 2 and not node.kwargs
    return plain and node.args[1] is node.all_input_nodes[0].meta["val"].dtype


def _outline(node: Node) -> object:
    """What must not depend on the draw. The ops themselves are compared site by site."""
    target = "site" if node.target in ops.OP_OF_TARGET else node.target
    return node.op, target, [source.name for source in node.all_input_nodes]


def _origins(call: Node) -> list[Node]:
    """An op's inputs, and those of the nodes that only expand a new constant for it."""
    return [n for given in call.all_input_nodes for n in (given, *given.all_input_nodes)]


def _weights_read(
    call: Node, sources: Mapping[Node, live_weights.Source | None]
) -> set[str | None]:
    """The graph inputs behind an op's tensors, and None for a parameter that was not found."""
    names: set[str | None] = {node.name for node in call.all_input_nodes}
    for source in (sources[node] for node in _origins(call) if node in sources):
        names.update(source.weights if source else [None])
    return names


def _connect(attempt: _Attempt, sources: Mapping[Node, live_weights.Source]) -> None:
    """Read the new parameters from the model's own, and call the kernels."""
    graph = attempt.graph
    inputs = {node.name: node for node in graph.find_nodes(op="placeholder")}
    nodes = {node.name: node for node in graph.nodes}
    order = {node: index for index, node in enumerate(graph.nodes)}
    for site in attempt.sites:
        call, spec = nodes[site.node], site.spec
        device = call.all_input_nodes[0].meta["val"].device
        for node in [n for n in _origins(call) if n in sources and n.users]:
            with graph.inserting_before(min(node.users, key=order.__getitem__)):
                built = sources[node].build(graph, inputs, attempt.made[node], device)
            node.replace_all_uses_with(built)
        call.target, call.kwargs = kernel_overload(spec.op), ops.keywords(spec.op, spec.recipe)
    for node in sources:
        graph.erase_node(node)
