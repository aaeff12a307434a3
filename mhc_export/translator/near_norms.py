"""Keeps ONNX Runtime from fusing into a norm what only resembles one.

Its optimiser replaces Pow, ReduceMean, Add, Sqrt and Div with one norm, and does not look at the
power, at `keepdims`, or at which operand is which (microsoft/onnxruntime#31144 and #31980). Unless
such a chain is exactly a norm, its root is written as a power, which the pattern does not match.
"""

import numpy as np
import onnx_ir as ir

from mhc_export.onnx.builder import Builder


def protect(model: ir.Model) -> None:
    """Rewrite the square root of each chain that the runtime could mistake for a norm."""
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
    """Tell whether the chain is an RMSNorm or LayerNorm of the last axis, or cannot be fused."""
    divisions = [node for node in _readers(root) if node.op_type == "Div"]
    if not divisions:
        return True
    square, eps = _source(mean.inputs[0], "Pow"), _numbers(add.inputs[1])
    if not (square and _is_last_axis(mean) and eps is not None and eps.size == 1):
        return False
    x, power = _uncast(square.inputs[0]), _numbers(square.inputs[1])
    if power is None or power.ravel().tolist() != [2] or not (x and x.shape):
        return False
    if (centring := _source(x, "Sub")) and _miscentres(centring):
        return False
    return all(_uncast(node.inputs[0]) is x and _has_weights(node, x) for node in divisions)


def _miscentres(sub: ir.Node) -> bool:
    """Tell whether `sub` involves a mean, and is not x minus its own mean over the last axis."""
    first, second = (_source(value, "ReduceMean") for value in sub.inputs)
    if second is None:
        return first is not None
    return not (_is_last_axis(second) and _uncast(second.inputs[0]) is _uncast(sub.inputs[0]))


def _has_weights(node: ir.Node, x: ir.Value, steps: tuple[str, ...] = ("Mul", "Add")) -> bool:
    """Tell whether the scale and shift after `node` are stored vectors of the width of `x`."""
    assert x.shape is not None
    for reader in _readers(node):
        if reader.op_type not in steps[:1]:
            continue
        first, second = reader.inputs
        weight = second if _uncast(first) is node.outputs[0] else first
        stored = None if weight is None else weight.const_value
        if stored is None or list(stored.shape) != [x.shape[-1]]:
            return False
        if not _has_weights(reader, x, steps[1:]):
            return False
    return True


def _is_last_axis(mean: ir.Node) -> bool:
    x, axes = mean.inputs[0], _numbers(mean.inputs[1]) if len(mean.inputs) > 1 else None
    last = ([-1], [len(x.shape) - 1]) if x and x.shape else ([-1],)
    return (
        axes is not None and axes.tolist() in last and mean.attributes.get_int("keepdims", 1) == 1
    )


def _numbers(value: ir.Value | None) -> np.ndarray | None:
    """Return the content of a constant of one element, or None for any other value."""
    tensor = ir.convenience.get_const_tensor(source) if (source := _uncast(value)) else None
    return None if tensor is None or tensor.size > 1 else tensor.numpy()


def _uncast(value: ir.Value | None) -> ir.Value | None:
    while value and (node := value.producer()) and node.op_type == "Cast":
        value = node.inputs[0]
    return value


def _source(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """Return the node that gives `value`, directly or through casts, if it is an `op_type`."""
    node = (source := _uncast(value)) and source.producer()
    return node if node and node.op_type == op_type else None


def _readers(node: ir.Node) -> list[ir.Node]:
    """Return the nodes that read the result of `node`, directly or through casts."""
    found = node.outputs[0].consumers()
    return [
        n for reader in found for n in (_readers(reader) if reader.op_type == "Cast" else [reader])
    ]
