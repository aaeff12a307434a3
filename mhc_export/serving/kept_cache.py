"""Fits a model with a KV cache to Triton's sequence batcher, which keeps the cache as its state.

The server cannot start a state empty: it gives each dynamic axis the size 1. So the model cuts
those axes to the number of earlier tokens, which is 0 in a conversation's first request. A further
state, the counter, is one longer than the conversation. With it, a guard refuses a request that
does not continue the conversation.
"""

from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from mhc_export.errors import InputError
from mhc_export.onnx.axes import InputAxes
from mhc_export.onnx.cache_inputs import EARLIER_TOKENS, PAST, cache_inputs, present_name
from mhc_export.onnx.guards import SizeNodes, add_guards
from mhc_export.sizes.contract import Contract, Relation
from mhc_export.tensorrt.profile import BATCH, Span

# The counter, and its axis. The server pairs states in the sorted order of their names.
_COUNTER, _COUNTED = f"{PAST}length", "earlier_tokens_and_1"
_CONTINUES = Relation(
    "attention_mask to cover exactly the conversation so far and the new tokens",
    ("eq", _COUNTED, ("add", EARLIER_TOKENS, 1)),
)


def states_of(model: ir.Model) -> dict[str, str]:
    """Map each input of the cache to the name of the output that is its next value."""
    return {str(v.name): present_name(str(v.name)) for v in cache_inputs(model)}


def check(whole: ir.Model) -> None:
    """Raise InputError unless `whole` has a cache that the server can keep for one row."""
    axes = InputAxes(whole)
    if not cache_inputs(whole) or not {BATCH, "seq", "total"} <= set(axes.names):
        raise InputError("has no cache for --conversations to keep. Export it with --kv-cache.")
    if needed := axes.contract.refusal({BATCH: 1}):
        raise InputError(f"needs {needed}, and a conversation is one row.")


def keep(model: ir.Model) -> None:
    """Make `model`, a whole one or a stage, take its cache as the server keeps it."""
    graph, cache = model.graph, cache_inputs(model)
    if not cache:
        return
    if missing := sorted(set(states_of(model).values()) - {v.name for v in graph.outputs}):
        raise InputError(
            f"does not give {missing[0]} where it reads that part of the cache, so the server "
            "cannot keep it. Try another --stages, or leave out --conversations."
        )
    sizes = SizeNodes(graph)
    b = sizes.b
    for value in cache:
        growing = [i for i, size in enumerate(value.shape or ()) if i and not isinstance(size, int)]
        uses, cut = list(value.uses()), value
        for axis in growing:  # no such axis is longer than the number of earlier tokens
            cut = b.Slice(cut, b.ints(0), sizes.evaluate(EARLIER_TOKENS), b.ints(axis))
        for node, index in uses:
            node.replace_input_with(index, cut)
    counter = b.ConstantOfShape(
        sizes.evaluate(("add", "total", 1)), value=ir.tensor([0], dtype=ir.DataType.INT32)
    )
    counter.name, counter.shape = present_name(_COUNTER), ir.Shape(["total + 1"])
    counter.dtype = ir.DataType.INT32
    graph.insert_before(graph[0], b.nodes)
    graph.inputs.append(ir.val(_COUNTER, ir.DataType.INT32, [_COUNTED]))
    graph.outputs.append(counter)
    add_guards(model, Contract(relations=(_CONTINUES,)))
    NameFixPass()(model)


def with_counter(spans: Mapping[str, Span]) -> dict[str, Span]:
    """Add the counter's axis to an engine's `spans`. Raises InputError if they do not suit."""
    earlier = Span(*(total - seq for total, seq in zip(spans["total"], spans["seq"], strict=True)))
    if earlier.min or not earlier.max or spans[BATCH].max != 1:
        raise InputError(
            "--conversations needs an engine for batch=1, whose past starts at 0 and can grow. "
            "Change --shape."
        )
    return {**spans, _COUNTED: Span(*(size + 1 for size in earlier))}
