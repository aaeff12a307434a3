"""Points the captured sites of a compiled graph at the kernels, where that saves time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from mhc_export import ops
from mhc_export.capture.result import Site
from mhc_export.runtimes.torch_kernels import kernel_overload, prepare
from mhc_export.spec import Slot, Spec

# From this many tokens on, the kernels save more than folding `fn` costs.
_FEW_TOKENS = 16
# Below that they only save Inductor's many small steps. The unit is the time to fold one element.
_SAVED_BY_A_SITE, _SAVED_BY_A_ROUND = 40_000, 6_000


def folding_loses(graph: Graph, sites: Sequence[Site], original: Graph) -> bool:
    """Whether there are so few tokens that building each `fn` costs more than the kernels save."""
    values = (node.meta.get("val") for node in original.nodes)
    existing = {value.untyped_storage() for value in values if isinstance(value, Tensor)}
    nodes, balance = {node.name: node for node in graph.nodes}, 0
    for site in sites:
        spec, op = site.spec, site.spec.op
        given: dict[Slot, Any] = dict(zip(op.inputs, nodes[site.node].args, strict=True))
        tokens = given[Slot.RESIDUAL].meta["val"].numel() // math.prod(spec.shape(Slot.RESIDUAL))
        if not isinstance(tokens, int) or tokens >= _FEW_TOKENS:
            return False
        if op.groups and not (op.program and op.program.static):
            fn = given[Slot.FN].meta["val"]
            if fn.untyped_storage() not in existing or not fn.is_contiguous():
                balance -= fn.numel() // (spec.size.m if _skips_zeros(spec, fn.device) else 1)
        rounds = sum(op.program.rounds) if op.program else spec.recipe.sinkhorn_iters
        balance += _SAVED_BY_A_SITE * op.has_pre
        balance += _SAVED_BY_A_ROUND * rounds * bool(op.program or op.sinkhorn)
    return balance < 0


def call_kernels(graph: Graph, sites: Sequence[Site]) -> None:
    """Build each site's kernels, and point its node at the op that always runs on them."""
    nodes = {node.name: node for node in graph.nodes}
    dense: dict[Node, Node] = {}  # a PRE and its POST share one copy of streams in another layout
    for site in sites:
        call, spec = nodes[site.node], site.spec
        given: dict[Slot, Any] = dict(zip(spec.op.inputs, call.args, strict=True))
        device = given[Slot.RESIDUAL].meta["val"].device
        prepare(spec, device)
        with graph.inserting_before(call):
            if _skips_zeros(spec, device):
                given[Slot.FN] = _diagonal_only(given[Slot.FN], spec)
            # The op would copy a strided input itself, but Inductor can write it in order at once.
            for node in given.values():
                if node not in dense:
                    dense[node] = graph.call_method("contiguous", (node,))
        call.args = tuple(dense[node] for node in given.values())
        call.target, call.kwargs = kernel_overload(spec.op), ops.keywords(spec.op, spec.recipe)


def _skips_zeros(spec: Spec, device: torch.device) -> bool:
    """Whether the kernel never reads `fn` outside its diagonal blocks. CUDA kernels read it all."""
    return device.type == "cpu" and bool(spec.op.program and spec.op.program.diagonal)


def _diagonal_only(fn: Node, spec: Spec) -> Node:
    """Return a node that folds only the diagonal blocks of `fn`, and leaves the rest unwritten."""
    graph, m, h = fn.graph, spec.size.m, spec.size.h
    rows, tracer = spec.op.rows(m), GraphAppendingTracer(graph)
    # Folding may end in an `as_strided` that only reshapes, and has Inductor write all of `fn`.
    folded = fn.all_input_nodes[0] if fn.target is torch.ops.aten.as_strided.default else fn
    blocks: Any = Proxy(folded, tracer).reshape(rows * m, h)
    row: Any = Proxy(graph.call_function(torch.arange, (rows,), {"device": "cpu"}), tracer)
    own = row * m + row % m
    return blocks.new_empty(rows * m, h).index_put((own,), blocks[own]).view(rows, m * h).node
