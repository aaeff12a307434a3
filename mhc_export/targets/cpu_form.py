"""Fits a model's matrices to the CPU: they stay as stored, and our library multiplies by them.

ONNX Runtime's CPU provider has no product for FP8 or bf16. Its `QMoE` takes FP4, but without
AVX-512 it runs a scalar loop. Plain fp32 linear layers are left to the runtime.
"""

from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from mhc_export.checkpoint.deferred import Deferred, pieces
from mhc_export.errors import InputError
from mhc_export.experts import expert_nodes
from mhc_export.failures import listed
from mhc_export.onnx.builder import Builder
from mhc_export.onnx.linear_ops import EXPERTS, FP8_STORAGES, LINEAR, LINEAR_DOMAIN, Storage
from mhc_export.onnx.precision import NARROW, cast_output
from mhc_export.progress import log
from mhc_export.weights import linears
from mhc_export.weights.packed_nodes import add_weight, packed_parts, tensor_of
from mhc_export.weights.stored_matrices import Stored, as_stored

_MAGNITUDE = 0x7F  # these bits of an e4m3 number are all set only in NaN
_ANY_SCALE = (Storage.FP8, Storage.FP4)  # a code times such a scale needs more than 16 bits


def fit(model: ir.Model) -> None:
    """Write experts, and linear layers that are not fp32, as the ops of linear_ops.py."""
    graph, weights = model.graph, _Weights()
    for index, node in enumerate(expert_nodes.placeholders(graph)):
        rows, stack, _, owners = node.inputs
        by_output = bool(node.attributes.get_int("transpose"))
        if stored := weights.stored(stack, by_output):
            b, inputs = Builder(f"experts{index}_"), weights.inputs(stack, by_output, None)
            b.replace(node, _product(b, stored, EXPERTS, rows, *inputs, owners))
    for index, linear in enumerate(linears.find(graph)):
        stored = weights.stored(linear.weight, linear.by_output)
        if stored is None or stored.storage is Storage.FP32:
            continue
        b, groups = Builder(f"linear{index}_"), linear.groups
        if groups and stored.scales is not None and len(stored.scales) % groups:
            weights.leave(linear.weight, "a block of scales lies in two groups")
            continue
        inputs = weights.inputs(linear.weight, linear.by_output, groups)
        if groups:
            inputs = [*inputs, _equal_runs(b, linear.x, groups)]
        linear.replace(b, _product(b, stored, EXPERTS if groups else LINEAR, linear.x, *inputs))
    for node in [node for node in graph if node.op_type == "Gather"]:
        _look_up_as_stored(node, weights)
    for reason, names in weights.unfit.items():
        log.warning("%s: written in slower standard ops, as %s.", listed(names), reason)
    RemoveUnusedNodesPass()(model)


class _Weights:
    """Stores each weight once for each way in which it is read."""

    def __init__(self) -> None:
        self.stored, self.inputs = cache(self._stored), cache(self._inputs)
        self.unfit: dict[str, list[str]] = {}  # the packed weights that no op takes, by reason

    def leave(self, weight: ir.Value, reason: str) -> None:
        """Note that `weight` stays in standard ops, for the warning at the end."""
        self.unfit.setdefault(reason, []).append(str(weight.name))

    def _stored(self, weight: ir.Value, by_output: bool) -> Stored | None:
        tensor = tensor_of(weight)
        stored = None if tensor is None else as_stored(tensor, by_output)
        if stored is None and packed_parts(weight):
            self.leave(weight, "they are not packed alike along their inputs")
        elif stored and stored.storage in _ANY_SCALE and weight.dtype in NARROW:
            self.leave(weight, "the model rounds each weight to 16 bits. Use --dtype fp32")
            return None
        return stored

    def _inputs(self, weight: ir.Value, by_output: bool, groups: int | None) -> list[ir.Value]:
        stored: Any = self.stored(weight, by_output)
        way = ("" if by_output else "transposed_") + (f"{groups}_groups_" if groups else "")
        if stored.storage in FP8_STORAGES and _holds_nan(stored.codes):
            raise InputError(f"the weight {weight.name} holds NaN. Use an undamaged checkpoint.")
        values = [add_weight(weight, f"{way}codes", _in_groups(stored.codes, groups))]
        if stored.scales is not None:
            values.append(add_weight(weight, f"{way}scales", _in_groups(stored.scales, groups)))
        return values


def _holds_nan(fp8: torch.Tensor) -> bool:
    """Return whether any FP8 code is NaN, which the kernels would read as 480."""
    return any((piece & _MAGNITUDE).max() == _MAGNITUDE for piece in pieces(fp8))


def _in_groups(matrix: Deferred, groups: int | None) -> torch.Tensor:
    if groups is None:
        return matrix
    shape = (groups, len(matrix) // groups, matrix.shape[1])
    return Deferred(matrix.parts, shape, matrix.dtype, False)


def _product(b: Builder, stored: Stored, kind: str, *inputs: ir.Value | None) -> ir.Value:
    return b.node(f"{stored.storage}{kind}", inputs, 1, domain=LINEAR_DOMAIN)[0]


def _equal_runs(b: Builder, x: ir.Value, groups: int) -> ir.Value:
    """Write the nodes that give the group of each row of x [groups, rows, inputs]."""
    column = b.Unsqueeze(b.ints(*range(groups)), b.ints(1))
    return b.Reshape(b.Expand(column, b.Shape(x, end=2)), b.ints(-1))


def _look_up_as_stored(gather: Any, weights: _Weights) -> None:
    """Make an embedding read the 16-bit matrix, which a tied linear layer then shares."""
    table = gather.inputs[0]
    tensor = tensor_of(table)
    stored = tensor is not None and tensor.ndim == 2 and weights.stored(table, True)
    if stored and stored.storage in (Storage.BF16, Storage.FP16):
        (narrow,) = weights.inputs(table, True, None)
        gather.replace_input_with(0, narrow)
        if narrow.dtype is not table.dtype:
            cast_output(gather.outputs[0], inner=narrow.dtype, outer=table.dtype)  # type: ignore[arg-type]
