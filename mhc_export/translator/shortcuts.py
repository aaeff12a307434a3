"""Removes nodes that the shapes recorded by the trace show to be needless.

A decode step does little work in each node, so their number sets its time. Translating one
operator at a time leaves many that work out a size again, reshape twice, or multiply by 1.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from mhc_export.onnx.precision import NARROW

Dims = tuple[int | str, ...]  # a fixed size, or torch's formula for a dynamic one

_INT = ir.DataType.INT64
_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "And": True, "Or": False}


def take_shortcuts(graph: ir.Graph, weights: Collection[ir.Value]) -> None:
    """Simplify `graph`, whose constants are initializers. Unused nodes are left to remove."""
    shortcuts = _Shortcuts(graph, weights)
    for node in list(graph):
        if not node.domain and len(node.outputs) == 1:
            shortcuts.visit(node)


class _Shortcuts:
    """The rules. Each changes its node in place, or returns a value to use for its result."""

    def __init__(self, graph: ir.Graph, weights: Collection[ir.Value]) -> None:
        self.graph, self.weights = graph, weights
        self.constants: dict[Any, ir.Value] = {}
        # What each tensor of sizes holds, and the first tensor to hold each content.
        self.contents: dict[ir.Value, Dims] = {}
        self.holders: dict[tuple[Dims, bool], ir.Value] = {}
        self.rules: dict[str, Callable[[Any], ir.Value | None]] = {
            **dict.fromkeys(_VIEWS, self.view),
            **dict.fromkeys(_NEUTRAL, self.arithmetic),
            "Cast": self.cast,
            "Expand": self.expand,
            "Transpose": self.transpose,
        }

    def visit(self, node: ir.Node) -> None:
        (result,) = node.outputs
        same = self.known_sizes(node)
        if same is None and node.op_type in self.rules:
            same = self.rules[node.op_type](node)
        if same is not None and not result.is_graph_output():
            result.replace_all_uses_with(same)

    def known_sizes(self, node: Any) -> ir.Value | None:
        """Find an earlier tensor that holds the same sizes as the result of `node`."""
        (result,), first = node.outputs, node.inputs[0] if node.inputs else None
        scalar = _dims(result) == ()
        content: tuple[int | str, ...] | None = None
        traced = node.meta.get("node")
        if traced is not None and traced.name == result.name and scalar:
            size = traced.meta.get("val")
            content = (str(size.node),) if isinstance(size, torch.SymInt) else None
        if content is None and node.op_type == "Shape" and (dims := _dims(first)) is not None:
            content = dims[node.attributes.get_int("start") : node.attributes.get_int("end")]
        elif content is None and node.op_type in _VIEWS and len(_dims(result) or ()) == 1:
            content = self.contents.get(first)  # type: ignore[arg-type]
        if content is None:
            return None
        self.contents[result] = content
        holder = self.holders.setdefault((content, scalar), result)
        return None if holder is result else holder

    def view(self, node: Any) -> ir.Value | None:
        """Go from the first of several views to the last in one step, with a constant shape."""
        source, wanted = node.inputs[0], _dims(node.outputs[0])
        if _checks_input(node):
            return None
        if wanted is None:
            flattens = node.op_type == "Reshape" and self.numbers(node.inputs[1]) == [-1]
            return source if flattens and len(_dims(source) or ()) == 1 else None
        sources = [source]
        while (maker := sources[0].producer()) and maker.op_type in _VIEWS:
            if _checks_input(maker):
                break
            sources.insert(0, maker.inputs[0])
        for source in sources:
            given = _dims(source)
            if given == wanted:
                return source
            if given is not None and (axes := _new_axes(given, wanted)):
                _become(node, "Unsqueeze", source, self.constant(axes))
                return None
            # An input keeps its computed shape, so that a wrong size still fails.
            if not source.is_graph_input() and (shape := _constant_shape(given or (), wanted)):
                _become(node, "Reshape", source, self.constant(shape))
                return None
        return None

    def transpose(self, node: Any) -> ir.Value | None:
        """Turn a Transpose that moves only axes of size 1 into a view."""
        source, order = node.inputs[0], list(node.attributes.get_ints("perm", ()))
        if order and order == sorted(order):
            return source
        given, wanted = _dims(source), _dims(node.outputs[0])
        if not (order and given and wanted) or source in self.weights or source.is_graph_input():
            return None
        moved = [axis for axis in order if given[axis] != 1]
        if moved == sorted(moved) and (shape := _constant_shape(given, wanted)):
            _become(node, "Reshape", source, self.constant(shape))
            return self.view(node)
        return None

    def expand(self, node: Any) -> ir.Value | None:
        """Give an Expand a constant shape, in which 1 stands for each axis that keeps its size."""
        source = node.inputs[0]
        given, wanted = _dims(source), _dims(node.outputs[0])
        if given is None or wanted is None:
            return None
        if given == wanted:
            return source
        padded = (1,) * (len(wanted) - len(given)) + given
        growth = [1 if old == new else new for old, new in zip(padded, wanted, strict=True)]
        if all(isinstance(size, int) for size in growth):
            node.replace_input_with(1, self.constant(growth))
        return None

    def cast(self, node: Any) -> ir.Value | None:
        """Drop a Cast that changes nothing, and skip a widening from 16 bits before it."""
        source, dtype = node.inputs[0], node.attributes.get_int("to")
        maker = source.producer()
        widened = maker and maker.op_type == "Cast" and source.dtype is ir.DataType.FLOAT
        if widened and maker.inputs[0].dtype in NARROW:
            node.replace_input_with(0, source := maker.inputs[0])
        return source if source.dtype == dtype else None

    def arithmetic(self, node: Any) -> ir.Value | None:
        """Drop a neutral operand, such as a factor of 1, or write the node in a cheaper form."""
        kind, (a, b) = node.op_type, node.inputs
        for x, y in ((a, b),) if kind in ("Sub", "Div") else ((a, b), (b, a)):
            maker = x.producer()
            # Adding 0 to a float is not neutral: it turns -0 into 0.
            if self.numbers(y) == _NEUTRAL[kind] and (kind != "Add" or y.dtype is _INT):
                return x
            if kind == "Mul" and _is_inverse_root(x):
                # In this form ONNX Runtime fuses the six nodes of an RMSNorm.
                _become(node, "Div", y, maker.inputs[0])
                return None
            if kind == "Add" and maker and maker.op_type == "Range" and self.is_size(y):
                self.shifted_range(node, maker, y)
                return None
        return self.joined_offsets(node) if kind in ("Add", "Sub") else None

    def joined_offsets(self, node: Any) -> ir.Value | None:
        """Join two constant offsets, so that n + 4 - 1 becomes n + 3."""
        maker = node.inputs[0].producer()
        outer, inner = self.offset(node), maker and self.offset(maker)
        if outer is None or inner is None:
            return None
        if outer + inner == 0:
            return maker.inputs[0]
        _become(node, "Add", maker.inputs[0], self.constant(outer + inner))
        return None

    def offset(self, node: Any) -> int | None:
        if node.op_type not in ("Add", "Sub") or node.inputs[1].dtype is not _INT:
            return None
        number = self.numbers(node.inputs[1])
        if type(number) is not int:
            return None
        return number if node.op_type == "Add" else -number

    def shifted_range(self, node: Any, counter: Any, shift: ir.Value) -> None:
        """Turn Range + size into a Range with shifted ends.

        A Range reads its ends on the host, where an Add would have the size copied to the GPU.
        """
        ends = []
        for index, end in enumerate(counter.inputs[:2]):
            if self.numbers(end) != 0:
                result = ir.val(f"{node.outputs[0].name}_end{index}", _INT, [])
                node.prepend(ir.node("Add", [end, shift], outputs=[result], name=result.name))
            ends.append(shift if self.numbers(end) == 0 else result)
        _become(node, "Range", *ends, counter.inputs[2])

    def is_size(self, value: ir.Value) -> bool:
        return value in self.contents and _dims(value) == ()

    def numbers(self, value: ir.Value) -> Any:
        """Return a small constant as a Python number or list. Weights give None."""
        tensor = value.const_value
        if tensor is None or tensor.size > 8 or value in self.weights:
            return None
        return tensor.numpy().tolist()

    def constant(self, numbers: Any) -> ir.Value:
        """Return an int64 initializer that holds `numbers`. Equal ones are shared."""
        key = repr(numbers)
        if key not in self.constants:
            tensor = ir.tensor(np.array(numbers, np.int64), name=f"sizes_{len(self.constants)}")
            value = ir.val(tensor.name, _INT, list(np.shape(numbers)), const_value=tensor)
            while value.name in self.graph.initializers:  # a weight may have any name
                value.name = f"{value.name}_"
            self.graph.register_initializer(value)
            self.constants[key] = value
        return self.constants[key]


def _dims(value: ir.Value | None) -> Dims | None:
    """Return the shape of `value`, or None unless every axis is known."""
    if value is None or value.shape is None or value.shape.has_unknown_dim():
        return None
    return tuple(size if isinstance(size, int) else str(size) for size in value.shape)


def _become(node: ir.Node, kind: str, *inputs: ir.Value) -> None:
    node.op_type = kind
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def _checks_input(node: Any) -> bool:
    """Tell whether `node` reshapes an input, which may be how the file refuses other shapes."""
    return node.op_type == "Reshape" and node.inputs[0].is_graph_input()


def _is_inverse_root(value: Any) -> bool:
    maker = value.producer()
    if not maker or maker.op_type != "Reciprocal" or value.dtype is not ir.DataType.FLOAT:
        return False
    return getattr(maker.inputs[0].producer(), "op_type", None) == "Sqrt"


def _new_axes(given: Dims, wanted: Dims) -> list[int] | None:
    """Return where axes of size 1 turn `given` into `wanted`, or None if they cannot."""
    left, axes = list(given), []
    for axis, size in enumerate(wanted):
        if left and left[0] == size:
            del left[0]
        elif size == 1:
            axes.append(axis)
        else:
            return None
    return None if left else axes


def _constant_shape(given: Dims, wanted: Dims) -> Sequence[int] | None:
    """Write `wanted` for a Reshape, with 0 to keep a size or -1 to work one out.

    The two are never mixed, since a size cannot be worked out beside an empty axis. Returns None if
    neither will do.
    """
    dynamic = [axis for axis, size in enumerate(wanted) if isinstance(size, str)]
    kept = all(given[axis : axis + 1] == wanted[axis : axis + 1] for axis in dynamic)
    if 0 in wanted or not (kept or len(dynamic) == 1):
        return None
    stand_in = 0 if kept else -1
    return [size if isinstance(size, int) else stand_in for size in wanted]
