"""The inputs and outputs through which a file's cache passes from one call to the next."""

import onnx_ir as ir

from mhc_export.onnx.builder import RUNTIME_DOMAIN
from mhc_export.sizes.terms import Term

PAST, PRESENT = "past_key_values.", "present."
ATTENTION = (RUNTIME_DOMAIN, "GroupQueryAttention")
EARLIER_TOKENS: Term = ("add", "total", ("mul", -1, "seq"))  # how many the cache stands for


def cache_inputs(model: ir.Model) -> list[ir.Value]:
    """Return the inputs that hold the cache. A file without `--kv-cache` has none."""
    return [value for value in model.graph.inputs if str(value.name).startswith(PAST)]


def present_name(past: str) -> str:
    """Return the name of the output that the next call takes as its input `past`."""
    return PRESENT + past.removeprefix(PAST)


def is_updated_in_place(value: ir.Value) -> bool:
    """Tell whether only a fused attention reads this input.

    Such an input may be a buffer with room for later tokens, which the attention writes into.
    """
    return [(node.domain, node.op_type) for node in value.consumers()] == [ATTENTION]
