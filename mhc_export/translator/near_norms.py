"""Keeps ONNX Runtime from fusing into a norm what only resembles one.

Its optimiser replaces Pow, ReduceMean, Add, Sqrt and Div with one norm, and does not look at the
power, at `keepdims`, or at which operand is which (microsoft/onnxruntime#31144 and #31980). Unless
such a chain is exactly a norm, its root is written as a power, which the pattern does not match.
"""

import numpy as np
import onnx_ir as ir

from mhc_export.onnx.builder import Builder


def protect(model: ir.Model) -> None:
    """Rewrite the root of each chain that the runtime could take for a norm, and that is none."""
    for index, root in enumerate([n for n in model.graph.all_nodes() if n.op_type == "Sqrt"]):
        add = _source(root.inputs[0], "Add")
        means = [_source(value, "ReduceMean") for value in add.inputs] if add else []
        if add and (mean := next(filter(None, means), None)) and not _is_norm(mean, add, root):
            b = Builder(f"root_{index}_")
            half = b.CastLike(b.Constant(value_float=0.5), root.inputs[0])
            root.prepend(b.nodes)
            root.op_type = "Pow"
            root.resize_inputs(2)
            root.replace_input_with(1, half)


def _is_norm(mean: ir.Node, add: ir.Node, root: ir.Node) -> bool:
    """Whether the chain is an RMSNorm or a LayerNorm of the last axis, or cannot be fused."""
    divisions = [node for node in _readers(root) if node.op_type == "Div"]
    if not divisions:
        return True
    square, eps = _source(mean.inputs[0], "Pow"), _numbers(add.inputs[1])
    if not (square and _is_last_axis(mean) and eps is not None and eps.size == 1):
        return False
    x, power = _uncast(square.inputs[0]), _numbers(square.inputs[1])
    if power is None or power.ravel().tolist() != [2] or not (x and x.shape):
        return False
    if centring := _source(x, "Sub"):
        centres = [_source(value, "ReduceMean") for value in centring.inputs]
        if any(centres) and not (
            (centre := centres[1])
            and _is_last_axis(centre)
            and _uncast(centre.inputs[0]) is _uncast(centring.inputs[0])
        ):
            return False
    return all(_uncast(node.inputs[0]) is x and _has_weights(node, x) for node in divisions)


def _has_weights(node: ir.Node, x: ir.Value, steps: tuple[str, ...] = ("Mul", "Add")) -> bool:
    """Whether what scales and shifts the result of `node` is stored, and as long as `x` is wide."""
    assert x.shape is not None
    return all(
        (weight := reader.inputs[_uncast(reader.inputs[0]) is node.outputs[0]]) is not None
        and weight.const_value is not None
        and list(weight.const_value.shape) == [x.shape[-1]]
        and _has_weights(reader, x, steps[1:])
        for reader in _readers(node)
        if reader.op_type in steps[:1]
    )


def _is_last_axis(mean: ir.Node) -> bool:
    x, axes = mean.inputs[0], _numbers(mean.inputs[1]) if len(mean.inputs) > 1 else None
    last = ([-1], [len(x.shape) - 1]) if x and x.shape else ([-1],)
    return (
        axes is not None and axes.tolist() in last and mean.attributes.get_int("keepdims", 1) == 1
    )


def _numbers(value: ir.Value | None) -> np.ndarray | None:
    tensor = ir.convenience.get_const_tensor(source) if (source := _uncast(value)) else None
    return None if tensor is None or tensor.size > 1 else tensor.numpy()


def _uncast(value: ir.Value | None) -> ir.Value | None:
    while value and (node := value.producer()) and node.op_type == "Cast":
        value = node.inputs[0]
    return value


def _source(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = (source := _uncast(value)) and source.producer()
    return node if node and node.op_type == op_type else None


def _readers(node: ir.Node) -> list[ir.Node]:
    """The nodes that read the result of `node`, directly or through casts."""
    found = node.outputs[0].consumers()
    return [
        n for reader in found for n in (_readers(reader) if reader.op_type == "Cast" else [reader])
    ]
