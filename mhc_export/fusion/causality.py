"""Proves that a mask agrees with ONNX Runtime's fused attention, at every length.

That op hides later keys whatever the mask says, and has no rule for a query that sees no key.
"""

from collections import Counter

import onnx_ir as ir

from mhc_export.fusion.walking import attempt, maker, numbers, operands, require, scalar, sizes

Sum = dict[str, int]  # the factor of each named size; "" holds the constant


def is_causal(mask: ir.Value) -> bool:
    """Return whether `mask` [..., seq, total] is false wherever key > total - seq + query."""
    return any(_compares_places(term, "LessOrEqual", "GreaterOrEqual") for term in _terms(mask))


def shows_own_key(mask: ir.Value) -> bool:
    """Return whether `mask` has the term by which our steps let padding attend to itself."""
    choices = filter(None, (maker(term, "Or") for term in _terms(mask)))
    return any(_compares_places(v, "Equal", "Equal") for node in choices for v in node.inputs)


def _terms(mask: ir.Value) -> list[ir.Value]:
    """Return the conditions that must all hold where `mask` is true."""
    if node := maker(mask, "And"):
        return [term for value in node.inputs for term in _terms(value)]
    return _terms(node.inputs[0]) if (node := maker(mask, "Expand")) else [mask]


def _compares_places(value: ir.Value, keys_first: str, queries_first: str) -> bool:
    """Return whether one of these two ops gives `value`, from the places of keys and queries."""
    for op_type, order in ((keys_first, 1), (queries_first, -1)):
        if node := maker(value, op_type):
            keys, queries = node.inputs[::order]
            starts = attempt(_start, keys, ("total",)), attempt(_start, queries, ("seq", 1))
            if starts == ({}, {"total": 1, "seq": -1}):
                return True
    return False


def _start(value: ir.Value, last_axes: tuple[str | int, ...]) -> Sum:
    """Return the first element of `value`, which must count up by one along its only long axis."""
    shape = sizes(value)
    require(shape[-len(last_axes) :] == last_axes and set(shape[: -len(last_axes)]) <= {1})
    while node := maker(value, "Unsqueeze", "Reshape"):
        value = node.inputs[0]
    start, _, stride = operands(value, "Range")
    require(scalar(stride) == 1)
    return {name: factor for name, factor in _sum(start).items() if factor}


def _sum(value: ir.Value) -> Counter[str]:
    """Read an integer as a sum of named sizes and a constant."""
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
