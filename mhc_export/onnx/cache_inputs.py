"""The inputs and outputs through which a file's cache passes from one call to the next."""

import onnx_ir as ir

PAST, PRESENT = "past_key_values.", "present."
ATTENTION = ("com.microsoft", "GroupQueryAttention")


def cache_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that hold the cache. There are none unless it was exported with one."""
    return [value for value in model.graph.inputs if str(value.name).startswith(PAST)]


def present_name(past: str) -> str:
    """The output to feed back as the input `past`."""
    return PRESENT + past.removeprefix(PAST)


def is_updated_in_place(value: ir.Value) -> bool:
    """Whether only a fused attention reads this input, so that it may be a buffer with room."""
    return [(node.domain, node.op_type) for node in value.consumers()] == [ATTENTION]
