"""Fits a model's matrices to ONNX Runtime's CUDA provider, with that runtime's own ops.

Experts become `MoE` or `QMoE`, which need no `Scan` and copy nothing to the host, so a step can be
a CUDA graph. Each of a token's choices is given to them as a row of its own with one expert. Its
routing weight is applied afterwards, as in the standard form, and never passes through a softmax.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from mhc_export.experts import expert_nodes, swiglu
from mhc_export.failures import listed
from mhc_export.onnx.builder import RUNTIME_DOMAIN, Builder
from mhc_export.onnx.linear_ops import Storage
from mhc_export.onnx.precision import NARROW
from mhc_export.progress import log
from mhc_export.weights import linears
from mhc_export.weights.packed_nodes import add_stored, packed_parts, tensor_of
from mhc_export.weights.stored_matrices import Stored, as_stored
from mhc_export.weights.weight_layout import Piecewise

_IR_VERSION = 12  # the first that has e8m0
_E4M3 = torch.float8_e4m3fn
_FP8 = (Storage.FP8, Storage.MXFP8)
_INTERLEAVED, _HALVES = 1, 2  # how `swiglu_fusion` names the orders of gate and up rows
_NEVER = -1e4  # a logit whose expert gets a weight of exactly 0; fp16 holds it
_ALIGNMENT = 16  # of the sizes of an expert
_FP4_BLOCK = (1, 32)
_ONLY_16_BITS = "it multiplies FP8 and FP4 only with fp16 or bf16 (leave out --dtype fp32)"


class _Unfit(Exception):
    """Why the runtime has no op for a weight."""


def fit(model: ir.Model) -> None:
    """Write experts and FP8 linear layers as the runtime's ops. Warns of those that it lacks."""
    graph, left = model.graph, dict[str, list[str]]()
    mixtures: dict[ir.Value, list[Any]] = {}
    for node in expert_nodes.placeholders(graph):
        mixtures.setdefault(node.inputs[3], []).append(node)
    for index, nodes in enumerate(mixtures.values()):
        try:
            _fit_mixture(Builder(f"mixture{index}_"), nodes)
        except _Unfit as cause:
            left.setdefault(str(cause), []).append(nodes[0].inputs[1].name)
    bands = cache(_fp8_bands)
    for index, linear in enumerate(linears.find(graph)):
        try:
            if packed_parts(linear.weight):
                matrices = bands(linear.weight, linear.by_output, linear.groups or 1)
                _fit_linear(Builder(f"linear{index}_"), linear, matrices)
        except _Unfit as cause:
            left.setdefault(str(cause), []).append(str(linear.weight.name))
    for reason, names in left.items():
        log.warning(
            "The CUDA provider has no op for %s, as %s. They are written in slower standard ops.",
            listed(names),
            reason,
        )
    RemoveUnusedNodesPass()(model)
    if any(node.domain == RUNTIME_DOMAIN for node in graph):
        model.opset_imports[RUNTIME_DOMAIN] = 1
        model.ir_version = _IR_VERSION


def _fit_mixture(b: Builder, nodes: list[Any]) -> None:
    up, down = nodes[0], nodes[-1]
    rows, _, _, owners = up.inputs
    first, second = (_stack(node) for node in (up, down))
    experts, hidden, width = down.inputs[1].shape.numpy()
    gated = len(nodes) == 2 and up.inputs[1].shape.numpy() == (experts, 2 * width, hidden)
    limit = swiglu.limit_between(up.outputs[0], down.inputs[0], width) if gated else None
    if limit is None:
        raise _Unfit("these experts are not a plain SwiGLU")
    if hidden % _ALIGNMENT or width % _ALIGNMENT:
        raise _Unfit(f"an expert's sizes must be multiples of {_ALIGNMENT}")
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
        raise _Unfit(_ONLY_16_BITS)
    elif all(s.storage is Storage.MXFP4 and s.block == _FP4_BLOCK for s in (first, second)):
        weights = _fp4_experts(stacks, first, second)
        settings |= {"quant_type": "fp4", "expert_weight_bits": 4, "block_size": _FP4_BLOCK[1]}
    elif {first.storage, second.storage} <= {*_FP8} and len({*first.block, *second.block}) == 1:
        weights = [*_fp8_experts(stacks[0], first), None, *_fp8_experts(stacks[1], second)]
        settings |= {"quant_type": "fp8", "expert_weight_bits": 8, "block_size": first.block[0]}
        settings["swiglu_fusion"] = _HALVES  # so that the blocks of scales stay whole
    else:
        raise _Unfit("packed experts must be MXFP4, or FP8 with square blocks of scales")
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
    tensor = tensor_of(node.inputs[1])
    stored = tensor is not None and node.attributes.get_int("transpose") and as_stored(tensor)
    if not stored:
        raise _Unfit("experts must be stored alike, as [experts, outputs, inputs]")
    return stored


def _plain_experts(up: Any, down: ir.Value) -> list[ir.Value | None]:
    return [_each(up, "interleaved", tensor_of(up), _interleaved), None, down]


def _fp4_experts(stacks: Any, first: Any, second: Any) -> list[ir.Value | None]:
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
        _each(stack, "codes", stored.codes, _as_fp8),
        _each(stack, "scales", stored.scales, _as_floats),
    ]


def _fp8_bands(weight: Any, by_output: bool, groups: int) -> list[tuple[ir.Value, ir.Value]]:
    """For each group of a linear layer, its codes, and a scale for each block of each row."""
    stored: Any = as_stored(tensor_of(weight), by_output)  # type: ignore[arg-type]
    if not stored or stored.storage not in _FP8:
        raise _Unfit("a packed linear layer must be FP8, stored as [outputs, inputs]")
    if weight.dtype not in NARROW:
        raise _Unfit(_ONLY_16_BITS)
    outputs = len(stored.codes) // groups

    def band(group: int, field: str, convert: Callable[[Tensor], Tensor], dtype: Any) -> ir.Value:
        whole = getattr(stored, field)

        def pieces() -> Iterator[Tensor]:
            yield convert(whole.contiguous())[group * outputs :][:outputs]

        name = f"{weight.name}.{field}" + f".{group}_of_{groups}" * (groups > 1)
        return add_stored(weight, Piecewise(pieces, dtype, (outputs, whole.shape[1]), name))

    def by_row(scales: Tensor) -> Tensor:
        return _as_floats(scales).repeat_interleave(stored.block[0], 0)

    return [
        (band(group, "codes", _as_fp8, _E4M3), band(group, "scales", by_row, torch.float32))
        for group in range(groups)
    ]


def _fit_linear(b: Builder, linear: linears.Linear, bands: list[Any]) -> None:
    parts = b.node("Split", [linear.x], len(bands), num_outputs=len(bands)) if bands[1:] else None
    products: list[ir.Value] = []
    for x, (codes, scales) in zip(parts or [linear.x], bands, strict=True):
        block = codes.shape[1] // scales.shape[1]
        op, inputs = "MatMulBlockQuantizedFp8Weight", [x, codes, scales]
        products += b.node(op, inputs, 1, RUNTIME_DOMAIN, block_size=block)
        x.type = products[-1].type = linear.x.type
    linear.replace(b, b.Concat(*products, axis=0) if parts else products[0])


def _each(
    source: ir.Value, suffix: str, stack: Any, convert: Callable[[Tensor], Tensor]
) -> ir.Value:
    """A new initializer, which is made from `stack` one expert at a time as it is written."""

    def pieces() -> Iterator[Tensor]:
        return (convert(stack[expert]) for expert in range(len(stack)))

    like = convert(torch.empty(stack.shape[1:], dtype=stack.dtype, device="meta"))
    shape = (len(stack), *like.shape)
    return add_stored(source, Piecewise(pieces, like.dtype, shape, f"{source.name}.{suffix}"))


def _interleaved(matrix: Tensor) -> Tensor:
    """Rows [gate | up] as gate 0, up 0, gate 1, and so on."""
    return torch.stack(matrix.chunk(2), 1).flatten(0, 1)


def _by_input(codes: Tensor) -> Tensor:
    """FP4 [outputs, inputs / 2] as [inputs, outputs / 2], with the even one of a pair low."""
    even, odd = codes[0::2], codes[1::2]
    halves = (even & 15 | odd << 4, even >> 4 | odd & 240)
    return torch.stack([half.T.contiguous() for half in halves], 1).flatten(0, 1)


def _as_fp8(codes: Tensor) -> Tensor:
    return codes.view(_E4M3)


def _as_floats(scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales).float()
