"""Keeps packed weights packed in an engine, by storing their bytes four to an int32.

TensorRT's parser widens each uint8 to an int32, and its builder takes int8 only before a
`DequantizeLinear`, which has no FP8 or FP4 with our blocks. So the same bytes are declared as
int32 words, and the graph takes them apart with integer arithmetic, as the parser has no shifts.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mhc_export.onnx.builder import Builder

_WORD = ir.DataType.INT32
_LEAST_BYTES = 1024  # smaller tensors are not worth the nodes
_FROM_SHAPES = ("Shape", "Size")


def store_words(model: ir.Model) -> None:
    """Rewrite each uint8 weight that is only ever cast to int32, whole or one expert at a time."""
    graph = model.graph
    anchors = _anchors(graph)
    weights: list[Any] = [v for v in graph.initializers.values() if v.dtype is ir.DataType.UINT8]
    for weight in weights:
        readers = weight.consumers()
        if weight.const_value.size < _LEAST_BYTES or weight.is_graph_output() or not readers:
            continue
        shape = weight.const_value.shape.numpy()
        builders = {node: Builder(f"{weight.name}.bytes{n}_") for n, node in enumerate(readers)}
        if all(_picks_one(node, weight) for node in readers):
            words = _as_words(weight, shape[0])
            for gather, b in builders.items():
                own = b.Gather(words, gather.inputs[1])
                b.replace(gather.outputs[0].consumers()[0], _bytes(b, own, shape[1:]))
        elif all(node in anchors for node in readers):
            words = _as_words(weight, 1)
            for cast, b in builders.items():
                own = b.Add(words, _unknown_zero(b, anchors[cast]))
                b.replace(cast, _bytes(b, own, shape))


def _anchors(graph: ir.Graph) -> dict[ir.Node, ir.Value]:
    """Map each cast to int32 to the latest tensor before it that depends on the inputs' values."""
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    varying, anchors = set(inputs), {}
    latest = next(filter(_has_elements, inputs), None)
    for node in graph:
        if latest is not None and _is_cast(node):
            anchors[node] = latest
        if node.op_type not in _FROM_SHAPES and varying.intersection(node.inputs):
            varying.update(node.outputs)
            floats = (v for v in node.outputs if v.dtype and v.dtype.is_floating_point())
            latest = next(filter(_has_elements, floats), latest)
    return anchors


def _unknown_zero(b: Builder, anchor: Any) -> ir.Value:
    """Return a zero that the builder cannot foresee: whether |anchor[0]| is below 0.

    Without it the builder would widen the weight once, and store that. With it, the weight is
    widened at each run, and not before the model has got as far as `anchor`.
    """
    rank = len(anchor.shape)
    first = b.Cast(b.Slice(anchor, b.ints(*[0] * rank), b.ints(*[1] * rank)), to=ir.DataType.FLOAT)
    size = b.ReduceSum(b.Abs(first), keepdims=0)  # a sum is 0 even if `anchor` is empty
    return b.Cast(b.Less(size, b.constant("value_float", 0.0)), to=_WORD)


def _as_words(weight: Any, rows: int) -> ir.Value:
    """Add an initializer [rows, words] with the bytes of `weight`, each row padded to a word."""
    stored, name = weight.const_value, f"{weight.name}.words"
    shape = ir.Shape([rows, math.ceil(stored.size // rows / 4)])
    tensor: ir.TensorProtocol = _Words(stored, shape, name)
    if isinstance(stored, ir.ExternalTensor) and tensor.nbytes == stored.nbytes:
        place = stored.location, stored.offset, stored.length
        tensor = ir.ExternalTensor(*place, _WORD, shape=shape, name=name, base_dir=stored.base_dir)
    value = ir.val(name, _WORD, shape, const_value=tensor)
    weight.graph.register_initializer(value)
    return value


class _Words(ir.LazyTensor):
    """A uint8 tensor read as little-endian int32."""

    def __init__(self, stored: Any, shape: ir.Shape, name: str) -> None:
        super().__init__(self._whole, _WORD, shape, name=name)
        self._stored = stored

    def tofile(self, file: Any) -> None:
        (self._stored if self.nbytes == self._stored.nbytes else self._whole()).tofile(file)

    def _whole(self) -> ir.Tensor:
        rows = self._stored.numpy().reshape(self.shape[0], -1)
        return ir.Tensor(np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4))).view("<i4"))


def _bytes(b: Builder, words: ir.Value, shape: Sequence[int]) -> ir.Value:
    """Take `words` apart into their bytes, as numbers from 0 to 255, in `shape`.

    The sign bit is set aside first, so that no negative number is divided.
    """

    def numbers(*values: int) -> ir.Value:
        return b.Constant(value=ir.tensor(np.array(values, np.int32)))

    column, base = b.Reshape(words, b.ints(-1, 1)), numbers(256)
    sign = b.Cast(b.Less(column, numbers(0)), to=_WORD)
    rest = b.Sub(column, b.Mul(sign, numbers(-(1 << 31))))
    shifted = b.Div(rest, numbers(1, 1 << 8, 1 << 16, 1 << 24))
    low = b.Sub(shifted, b.Mul(b.Div(shifted, base), base))
    result = b.Add(low, b.Mul(sign, numbers(0, 0, 0, 128)))
    if (count := math.prod(shape)) % 4:
        result = b.Slice(b.Reshape(result, b.ints(-1)), b.ints(0), b.ints(count))
    return b.Reshape(result, b.ints(*shape))


def _picks_one(node: Any, weight: ir.Value) -> bool:
    """Tell whether `node` takes one expert's bytes from `weight`, for a single cast to int32."""
    if node.op_type != "Gather" or node.inputs[0] is not weight or node.attributes.get_int("axis"):
        return False
    index, (picked,) = node.inputs[1], node.outputs
    users = [_is_cast(user) for user in picked.consumers()]
    scalar = index.shape is not None and not len(index.shape)
    return scalar and users == [True] and not picked.is_graph_output()


def _is_cast(node: ir.Node) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == _WORD


def _has_elements(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and bool(value.shape and len(value.shape))
