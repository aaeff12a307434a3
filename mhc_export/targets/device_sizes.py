"""Brings sizes to the GPU without a copy, which ONNX Runtime allows in no CUDA graph.

Its CUDA provider computes whatever follows from shapes alone on the host, and copies the result if
a kernel reads it as data. `Range` takes its bounds from the host as arguments of its launch, so a
range of one number does the same with no copy. Every rewrite here leaves all values as they are.
"""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from mhc_export.onnx.builder import Builder

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Neg"}
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_READ_AS_DATA = {*_ARITHMETIC, *_COMPARISONS, "Where", "Gather", "Concat"}
_FROM_SIZES = {"Range", "ConstantOfShape"}  # these write to the device
_SHAPED = {"Expand", "Reshape", "Slice", "Tile", "Pad"}  # so do these, if later inputs are sizes


def avoid_copies(model: ir.Model) -> None:
    """Make each node that has an input on the device read its sizes there too."""
    graph = model.graph
    constant, host = set(graph.initializers.values()), set[ir.Value]()
    moved: dict[ir.Value, ir.Value] = {}

    def on_device(b: Builder, value: Any) -> Any:
        if value not in host or value.dtype is not ir.DataType.INT64 or value.shape is None:
            return value
        if value not in moved:
            source = value.producer()
            if value.shape in ([], [1]):
                one = b.constant("value_int", 1)
                size = b.Squeeze(value, b.ints(0)) if len(value.shape) else value
                result = b.Range(size, b.Add(size, one), one)
                result = result if len(value.shape) else b.Squeeze(result, b.ints(0))
            elif source.op_type in _ARITHMETIC:
                inputs = [on_device(b, each) for each in source.inputs]
                settings = {name: given.value for name, given in source.attributes.items()}
                (result,) = b.node(source.op_type, inputs, 1, **settings)
            else:
                return value
            result.type, result.shape, moved[value] = value.type, value.shape, result
        return moved[value]

    for index, node in enumerate(list(graph)):
        varying = {value for value in node.inputs if value and value not in constant}
        shaped = node.op_type in _SHAPED and host.intersection(node.inputs[1:])
        if not varying:
            constant.update(node.outputs)
        elif node.op_type in ("Shape", "Size") or (
            varying <= host and not shaped and node.op_type not in _FROM_SIZES
        ):
            host.update(node.outputs)
        elif node.op_type in _READ_AS_DATA:
            b = Builder(f"on_device{index}_")
            for place, value in enumerate(node.inputs):
                node.replace_input_with(place, on_device(b, value))
            if node.op_type == "Gather":
                _keep_from_slicing(b, node)
            graph.insert_before(node, b.nodes)
    RemoveUnusedNodesPass()(model)


def _keep_from_slicing(b: Builder, gather: Any) -> None:
    """Hide a `Range` from the `Gather` that reads it.

    The runtime would turn the pair into a `Slice`, whose bounds would be on the device.
    """
    places = gather.inputs[1]
    if places.producer() and places.producer().op_type == "Range":
        same = b.Max(places, places)
        same.type, same.shape = places.type, places.shape
        gather.replace_input_with(1, same)
