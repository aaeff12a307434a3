"""Proves that a mask hides every later token. The fused attention hides those in any case."""

from collections import Counter

import onnx_ir as ir

from mhc_export.fusion.walking import attempt, maker, numbers, operands, require, scalar, sizes

Sum = dict[str, int]  # the factor of each named size; "" holds the constant


def is_causal(mask: ir.Value) -> bool:
    """Whether `mask` [..., seq, total] is false wherever key > total - seq + query."""
    if node := maker(mask, "And"):
        return any(map(is_causal, node.inputs))
    if node := maker(mask, "Expand"):
        return is_causal(node.inputs[0])
    if not (node := maker(mask, "LessOrEqual", "GreaterOrEqual")):
        return False
    keys, queries = node.inputs[:: 1 if node.op_type == "LessOrEqual" else -1]
    starts = attempt(_start, keys, ("total",)), attempt(_start, queries, ("seq", 1))
    return starts == ({}, {"total": 1, "seq": -1})


def _start(value: ir.Value, last_axes: tuple[str | int, ...]) -> Sum:
    """The first element of `value`, which must count up by one along its only long axis."""
    shape = sizes(value)
    require(shape[-len(last_axes) :] == last_axes and set(shape[: -len(last_axes)]) <= {1})
    while node := maker(value, "Unsqueeze", "Reshape"):
        value = node.inputs[0]
    start, _, stride = operands(value, "Range")
    require(scalar(stride) == 1)
    return {name: factor for name, factor in _sum(start).items() if factor}


def _sum(value: ir.Value) -> Counter[str]:
    if numbers(value) is not None:
        return Counter({"": scalar(value)})
    if node := maker(value, "Squeeze"):
        return _sum(node.inputs[0])
    if node := maker(value, "Add", "Sub"):
        total, other = map(_sum, node.inputs)
        (total.update if node.op_type == "Add" else total.subtract)(other)
        return total
    (source,) = operands(value, "Shape")
    ends = (maker(value, "Shape").attributes.get_int(end) for end in ("start", "end"))
    named = sizes(source)[slice(*ends)]
    require(len(named) == 1 and isinstance(named[0], str))
    return Counter(named)
