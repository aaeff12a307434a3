"""Replaces attention on a growing cache with ONNX Runtime's `GroupQueryAttention`.

That op alone knows only padding on the right. So it is told that every row is full, and is given
the model's own mask as a bias. It then computes any padding, hole or window as the model does.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import onnx_ir as ir
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from mhc_export.fusion import projections, rotary
from mhc_export.fusion.causality import is_causal, shows_own_key
from mhc_export.fusion.walking import (
    NoMatch,
    attempt,
    bare,
    maker,
    numbers,
    operands,
    readers,
    require,
    scalar,
    sizes,
    substitute,
)
from mhc_export.onnx.builder import Builder
from mhc_export.onnx.cache_inputs import ATTENTION, PAST, cache_inputs, present_name

_HEADS_FIRST = ((0, 2, 1, 3),)
_HIDDEN = -1e30  # the bias of a hidden key. It is finite, since the op gives NaN for a row of -inf
# Without this input, the op refuses a batch of several tokens on a cache that is not empty.
_NEW_COUNTS, _NEW_COUNTS_INDEX = "query_seqlens", 16


class _Cached(NamedTuple):
    """Keys or values: those of the earlier tokens, the new ones, and the output with both."""

    past: ir.Value
    new: ir.Value
    present: ir.Value


class _Layer(NamedTuple):
    """One attention, as it was found in standard ops."""

    query: ir.Value  # [batch, heads, seq, width], as is the result
    keys: _Cached
    values: _Cached
    mask: ir.Value  # true where a query sees a key
    scale: float
    result: ir.Value


def fuse(model: ir.Model) -> tuple[list[ir.Node], str | None]:
    """Return the fused nodes, and why some attention was left. The caller removes the old nodes."""
    graph, nodes, reason = model.graph, list[ir.Node](), None
    if not _runtime_takes_batches():
        return [], "this ONNX Runtime's fused op cannot continue a batch. Upgrade it to 1.32"
    shared = _Shared(graph)
    for past in (value for value in cache_inputs(model) if str(value.name).endswith(".key")):
        try:
            layer = _read(graph, past)
        except NoMatch as error:
            reason = reason or str(error)
        else:
            nodes.append(_write(graph, layer, shared, Builder(f"attention{len(nodes)}_")))
    if nodes:
        graph.extend(shared.b.nodes)
    return nodes, reason


@cache
def _runtime_takes_batches() -> bool:
    schemas = (s for s in get_all_operator_schema() if (s.domain, s.name) == ATTENTION)
    return any(each.name == _NEW_COUNTS for schema in schemas for each in schema.inputs)


def _read(graph: ir.Graph, past: ir.Value) -> _Layer:
    """Follow the cached keys to their attention, and match the nodes that the translator writes."""
    present = next((v for v in graph.outputs if v.name == present_name(str(past.name))), None)
    require(present and sizes(present)[2:3] == ("total",), "its cache is not plain keys and values")
    result: Any = present
    while not maker(result, "Where"):
        following = readers(result)
        require(len(following) == 1)
        result = following[0].outputs[0]
    hidden, zero, product = operands(result, "Where")
    weights, values = operands(product, "MatMul")
    scores, bias = operands(operands(weights, "Softmax", axis=(-1, 3))[0], "Add")
    scaled, turned = operands(scores, "MatMul")
    query, scale = operands(scaled, "Mul")
    (keys,) = operands(turned, "Transpose", perm=((0, 1, 3, 2),))
    mask, seen, unseen = operands(bias, "Where")
    largest, least = operands(hidden, "Equal")
    reduced, axes = operands(largest, "ReduceMax", 2, keepdims=(None, 1))
    require(reduced is bias and numbers(axes) in ([-1], [3]) and scalar(scale) > 0)
    require([*map(scalar, (zero, seen, unseen, least))] == [0, 0, -math.inf, -math.inf])
    usual = sizes(mask) == ("batch", 1, "seq", "total") and is_causal(mask) and shows_own_key(mask)
    require(usual, "its mask is unusual")

    layer = _Layer(query, _cached(keys), _cached(values), mask, scalar(scale), result)
    require(layer.keys.past is past and not result.is_graph_output())
    require(query.dtype is ir.DataType.FLOAT, "it is not in fp32")
    require(len(sizes(query)) == 4 and sizes(query)[::2] == ("batch", "seq"))
    _, heads, _, width = sizes(query)
    alike = sizes(keys)[1::2] == sizes(values)[1::2] == (heads, width)
    require(alike and sizes(past) == sizes(layer.values.past), "keys and values differ in shape")
    require(isinstance(width, int) and width % 8 == 0, "a head's width is no multiple of 8")
    return layer


def _cached(value: ir.Value) -> _Cached:
    """Match the cache, joined with the new tokens, with each head repeated for its group."""
    steps, heads = [value], _heads(value)
    if maker(value, "Reshape"):
        spread = operands(value, "Reshape")[0]
        single = operands(spread, "Expand")[0]
        value, axes = operands(single, "Unsqueeze")
        groups, (batch, _, total, width) = _heads(value), sizes(value)
        require(numbers(axes) == [2] and sizes(steps[0]) == (batch, heads, total, width))
        require(sizes(spread) == (batch, groups, heads // groups, total, width))
        steps += [spread, single, value]
    elif maker(value, "Gather"):
        value, order = operands(value, "Gather", axis=(1, -3))
        require(numbers(order) == [head * _heads(value) // heads for head in range(heads)])
        steps.append(value)
    past, new = operands(value, "Concat", 2, axis=(2, -2))
    steps.append(past)
    if maker(past, "Reshape"):  # the check of the cache's length
        steps.append(past := operands(past, "Reshape")[0])
    require(past.is_graph_input() and past.name.startswith(PAST))
    require(sizes(new) == ("batch", _heads(past), "seq", sizes(past)[3]))
    # A buffer has room beyond its tokens, which no other node may see.
    require(all(len(readers(step)) == 1 for step in steps), "other nodes read its cache too")
    outputs = [v for v in past.graph.outputs if bare(v) in steps]
    require([v.name for v in outputs] == [present_name(past.name)] and bare(outputs[0]) is value)
    return _Cached(past, new, outputs[0])


def _heads(value: ir.Value) -> int:
    require(len(sizes(value)) == 4 and isinstance(sizes(value)[1], int))
    return sizes(value)[1]


class _Shared:
    """The inputs that all layers have in common, each made once."""

    def __init__(self, graph: ir.Graph) -> None:
        self.b, self._inputs = Builder("attention_"), {v.name: v for v in graph.inputs}
        self.lengths, self.bias = cache(self._lengths), cache(self._bias)
        self.tables = cache(lambda angles: rotary.tables(self.b, angles, self.lengths()[0]))

    def _lengths(self) -> tuple[ir.Value, ...]:
        """Return `total`; and in int32 each row's last place, `total`, and each row's `seq`."""
        b, ids, mask = self.b, self._inputs["input_ids"], self._inputs["attention_mask"]
        total, batch = b.Shape(mask, start=1), b.Shape(ids, end=1)
        last, new = (b.Expand(n, batch) for n in (b.Sub(total, b.ints(1)), b.Shape(ids, start=1)))
        return total, *(b.Cast(n, to=ir.DataType.INT32) for n in (last, b.Squeeze(total), new))

    def _bias(self, mask: ir.Value) -> ir.Value:
        """Return what the op adds to its scores, to hide the keys that `mask` hides."""
        b = self.b
        return b.Mul(b.Cast(b.Not(mask), to=ir.DataType.FLOAT), b.constant("value_float", _HIDDEN))


def _write(graph: ir.Graph, layer: _Layer, shared: _Shared, b: Builder) -> ir.Node:
    """Add the fused node for `layer`, and give it the readers and outputs of the old nodes."""
    query, key = layer.query, layer.keys.new
    tables: list[Any] = [None] * 3
    turned = attempt(rotary.read, query), attempt(rotary.read, key)
    if turned[0] and turned[1] and turned[0][1] == turned[1][1]:
        query, key, tables = turned[0][0], turned[1][0], shared.tables(turned[0][1])
    parts = [_flat(b, value) for value in (query, key, layer.values.new)]
    packed = attempt(projections.joined, b, parts)
    _, last, total, new = shared.lengths()
    inputs = [packed, None, None] if packed else parts
    inputs += [layer.keys.past, layer.values.past, last, total, *tables, shared.bias(layer.mask)]
    inputs += [*[None] * (_NEW_COUNTS_INDEX - len(inputs)), new]
    _, heads, _, width = sizes(layer.query)
    settings = {"num_heads": heads, "kv_num_heads": sizes(layer.keys.past)[1], "scale": layer.scale}
    settings["do_rotary"] = int(tables[0] is not None)
    flat, *presents = b.node(ATTENTION[1], inputs, 3, ATTENTION[0], **settings)
    node = b.nodes[-1]

    flat.type, flat.shape = layer.query.type, ir.Shape(["batch", "seq", heads * width])
    result = b.Transpose(b.Reshape(flat, b.ints(0, 0, heads, width)), perm=_HEADS_FIRST[0])
    for after in (each for reader in readers(layer.result) for each in readers(reader.outputs[0])):
        merged = after.outputs[0]
        if attempt(_merged_from, merged) is layer.result and not merged.is_graph_output():
            merged.replace_all_uses_with(flat)
    substitute(layer.result, result)
    for old, present in zip((layer.keys.present, layer.values.present), presents, strict=True):
        present.type, present.shape, name = old.type, old.shape, old.name
        graph.outputs[list(graph.outputs).index(old)] = present
        old.name, present.name = f"{name}.unfused", name
    graph.extend(b.nodes)
    return node


def _flat(b: Builder, value: ir.Value) -> ir.Value:
    """Turn [batch, heads, seq, width] into [batch, seq, heads · width].

    If `value` was split into heads from such a tensor, that tensor is returned and no node is
    added.
    """
    _, heads, _, width = sizes(value)
    before: Any = attempt(lambda: operands(value, "Transpose", perm=_HEADS_FIRST)[0])
    source = before and attempt(lambda: operands(before, "Reshape")[0])
    if source and sizes(source) == ("batch", "seq", heads * width):
        return source
    before = before or b.Transpose(value, perm=_HEADS_FIRST[0])
    return b.Reshape(before, b.ints(0, 0, heads * width))


def _merged_from(value: ir.Value) -> ir.Value:
    """Return the tensor whose heads stand side by side in `value`."""
    (source,) = operands(operands(value, "Reshape")[0], "Transpose", perm=_HEADS_FIRST)
    require(len(sizes(value)) == 3 and sizes(value)[:2] == ("batch", "seq"))
    return source
