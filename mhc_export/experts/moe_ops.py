"""Writes a mixture of experts as the `MoE` or `QMoE` of ONNX Runtime's CUDA provider.

Those need no `Scan` and copy nothing to the host, so a step can be a CUDA graph. Each of a token's
choices is given to them as a row of its own with one expert. Its routing weight is applied
afterwards, as in the standard form, and never passes through a softmax.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from mhc_export.experts import swiglu
from mhc_export.onnx.builder import RUNTIME_DOMAIN, Builder
from mhc_export.onnx.linear_ops import FP8_STORAGES, Storage
from mhc_export.onnx.precision import NARROW
from mhc_export.weights.packed_nodes import add_stored, tensor_of
from mhc_export.weights.stored_matrices import Stored, as_floats, as_fp8, as_stored
from mhc_export.weights.weight_layout import Piecewise

_INTERLEAVED, _HALVES = 1, 2  # how `swiglu_fusion` names the orders of gate and up rows
_NEVER = -1e4  # a logit whose expert gets a weight of exactly 0; fp16 holds it
_ALIGNMENT = 16  # of the sizes of an expert
_FP4_BLOCK = (1, 32)
ONLY_16_BITS = "it multiplies FP8 and FP4 only with fp16 or bf16 (leave out --dtype fp32)"


class Unfit(Exception):
    """The CUDA provider has no op for a weight. The message says why."""


def fit_mixture(b: Builder, nodes: list[Any]) -> None:
    """Replace a mixture's placeholders, and the activation between them, with one node.

    Raises Unfit, and changes nothing, if the provider has no op for these experts.
    """
    up, down = nodes[0], nodes[-1]
    rows, _, _, owners = up.inputs
    first, second = (_stack(node) for node in (up, down))
    experts, hidden, width = down.inputs[1].shape.numpy()
    gated = len(nodes) == 2 and up.inputs[1].shape.numpy() == (experts, 2 * width, hidden)
    limit = swiglu.limit_between(up.outputs[0], down.inputs[0], width) if gated else None
    if limit is None:
        raise Unfit("these experts are not a plain SwiGLU")
    if hidden % _ALIGNMENT or width % _ALIGNMENT:
        raise Unfit(f"an expert's sizes must be multiples of {_ALIGNMENT}")
    settings: dict[str, Any] = {
        "k": 1,
        "normalize_routing_weights": 1,
        "activation_type": "swiglu",
        "activation_alpha": 1.0,
        "activation_beta": 0.0,
        "swiglu_fusion": _INTERLEAVED,
        # Older runtimes compute another SwiGLU. They lack this attribute, and so refuse the file.
        "swiglu_limit_after_activation": 0,
    } | ({"swiglu_limit": limit} if limit < math.inf else {})
    op, stacks = "QMoE", (up.inputs[1], down.inputs[1])
    if first.scales is None and second.scales is None:
        op, weights = "MoE", _plain_experts(*stacks)
    elif rows.dtype not in NARROW:
        raise Unfit(ONLY_16_BITS)
    elif all(s.storage is Storage.MXFP4 and s.block == _FP4_BLOCK for s in (first, second)):
        weights = _fp4_experts(stacks, first, second)
        settings |= {"quant_type": "fp4", "expert_weight_bits": 4, "block_size": _FP4_BLOCK[1]}
    elif {first.storage, second.storage} <= FP8_STORAGES and len(
        {*first.block, *second.block}
    ) == 1:
        weights = [*_fp8_experts(stacks[0], first), None, *_fp8_experts(stacks[1], second)]
        settings |= {"quant_type": "fp8", "expert_weight_bits": 8, "block_size": first.block[0]}
        settings["swiglu_fusion"] = _HALVES  # so that the blocks of scales stay whole
    else:
        raise Unfit("packed experts must be MXFP4, or FP8 with square blocks of scales")
    chosen = b.Equal(b.Unsqueeze(owners, b.ints(1)), b.ints(*range(experts)))
    logits = b.Where(chosen, b.constant("value_float", 0.0), b.constant("value_float", _NEVER))
    inputs = [rows, b.Cast(logits, to=rows.dtype), *weights]
    b.replace(down, *b.node(op, inputs, 1, RUNTIME_DOMAIN, **settings))
    _skip_sort(Builder(f"{owners.name}_unsorted_"), owners)


def _skip_sort(b: Builder, owners: Any) -> None:
    """Leave the rows in the order of their tokens, as the runtime sorts them itself.

    hf/experts.py gives each choice a slot by a running sum, which takes this provider quadratic
    time. All else follows from the slots: owners = chosen[order], and `order` is their inverse.
    """
    chosen, order = owners.producer().inputs
    slots = order.producer().inputs[1]
    while slots.producer().op_type in ("Squeeze", "Reshape"):
        slots = slots.producer().inputs[0]
    if slots.producer().op_type == "GatherElements":
        zero, one = (b.constant("value_int", value) for value in (0, 1))
        places = b.Range(zero, b.Squeeze(b.Shape(chosen), b.ints(0)), one)
        b.replace(slots.producer(), b.Unsqueeze(places, b.ints(1)))


def _stack(node: Any) -> Stored:
    """Return the stored form of a placeholder's matrices. Raises Unfit if they have none."""
    tensor = tensor_of(node.inputs[1])
    stored = tensor is not None and node.attributes.get_int("transpose") and as_stored(tensor)
    if not stored:
        raise Unfit("experts must be stored alike, as [experts, outputs, inputs]")
    return stored


def _plain_experts(up: Any, down: ir.Value) -> list[ir.Value | None]:
    return [_each(up, "interleaved", tensor_of(up), _interleaved), None, down]


def _fp4_experts(stacks: Any, first: Any, second: Any) -> list[ir.Value | None]:
    """Return the inputs of `QMoE` from its first weight on, laid out for FP4."""

    def powers(scales: Tensor) -> Tensor:
        return scales.view(torch.float8_e8m0fnu)

    ones = ir.tensor([1.0] * len(first.codes), ir.DataType.FLOAT, f"{stacks[0].name}.ones")
    return [
        _each(stacks[0], "codes", first.codes, lambda codes: _by_input(_interleaved(codes))),
        _each(stacks[0], "scales", first.scales, lambda scales: powers(_interleaved(scales))),
        None,
        _each(stacks[1], "codes", second.codes, _by_input),
        _each(stacks[1], "scales", second.scales, powers),
        *[None] * 8,
        *[add_stored(stacks[0], ones)] * 2,  # a further scale for each expert
    ]


def _fp8_experts(stack: ir.Value, stored: Stored) -> list[ir.Value]:
    return [
        _each(stack, "codes", stored.codes, as_fp8),
        _each(stack, "scales", stored.scales, as_floats),
    ]


def _each(
    source: ir.Value, suffix: str, stack: Any, convert: Callable[[Tensor], Tensor]
) -> ir.Value:
    """Add an initializer that is converted from `stack` one expert at a time, as it is written."""

    def pieces() -> Iterator[Tensor]:
        return (convert(stack[expert]) for expert in range(len(stack)))

    like = convert(torch.empty(stack.shape[1:], dtype=stack.dtype, device="meta"))
    shape = (len(stack), *like.shape)
    return add_stored(source, Piecewise(pieces, like.dtype, shape, f"{source.name}.{suffix}"))


def _interleaved(matrix: Tensor) -> Tensor:
    """Reorder the rows [gate | up] as gate 0, up 0, gate 1, and so on."""
    return torch.stack(matrix.chunk(2), 1).flatten(0, 1)


def _by_input(codes: Tensor) -> Tensor:
    """Repack FP4 [outputs, inputs / 2] as [inputs, outputs / 2], with the even output low."""
    even, odd = codes[0::2], codes[1::2]
    halves = (even & 15 | odd << 4, even >> 4 | odd & 240)
    return torch.stack([half.T.contiguous() for half in halves], 1).flatten(0, 1)
