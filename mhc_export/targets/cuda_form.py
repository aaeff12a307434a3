"""Fits a model's matrices to ONNX Runtime's CUDA provider, with that runtime's own ops."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from mhc_export.experts import expert_nodes
from mhc_export.experts.moe_ops import ONLY_16_BITS, Unfit, fit_mixture
from mhc_export.failures import listed
from mhc_export.onnx.builder import RUNTIME_DOMAIN, Builder
from mhc_export.onnx.linear_ops import FP8_STORAGES
from mhc_export.onnx.precision import NARROW
from mhc_export.progress import log
from mhc_export.weights import linears
from mhc_export.weights.packed_nodes import add_stored, packed_parts, tensor_of
from mhc_export.weights.stored_matrices import as_floats, as_fp8, as_stored
from mhc_export.weights.weight_layout import Piecewise

_IR_VERSION = 12  # the first that has e8m0


def fit(model: ir.Model) -> None:
    """Write experts and FP8 linear layers as the runtime's ops. Warns of those that it lacks."""
    graph, left = model.graph, dict[str, list[str]]()
    mixtures: dict[ir.Value, list[Any]] = {}
    for node in expert_nodes.placeholders(graph):
        mixtures.setdefault(node.inputs[3], []).append(node)
    for index, nodes in enumerate(mixtures.values()):
        try:
            fit_mixture(Builder(f"mixture{index}_"), nodes)
        except Unfit as cause:
            left.setdefault(str(cause), []).append(nodes[0].inputs[1].name)
    bands = cache(_fp8_bands)
    for index, linear in enumerate(linears.find(graph)):
        try:
            if packed_parts(linear.weight):
                matrices = bands(linear.weight, linear.by_output, linear.groups or 1)
                _fit_linear(Builder(f"linear{index}_"), linear, matrices)
        except Unfit as cause:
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


def _fp8_bands(weight: Any, by_output: bool, groups: int) -> list[tuple[ir.Value, ir.Value]]:
    """Store each group of a linear layer as its codes, and a scale for each block of each row."""
    stored: Any = as_stored(tensor_of(weight), by_output)  # type: ignore[arg-type]
    if not stored or stored.storage not in FP8_STORAGES:
        raise Unfit("a packed linear layer must be FP8, stored as [outputs, inputs]")
    if weight.dtype not in NARROW:
        raise Unfit(ONLY_16_BITS)
    outputs = len(stored.codes) // groups

    def band(group: int, field: str, convert: Callable[[Tensor], Tensor], dtype: Any) -> ir.Value:
        whole = getattr(stored, field)

        def pieces() -> Iterator[Tensor]:
            yield convert(whole.contiguous())[group * outputs :][:outputs]

        name = f"{weight.name}.{field}" + f".{group}_of_{groups}" * (groups > 1)
        return add_stored(weight, Piecewise(pieces, dtype, (outputs, whole.shape[1]), name))

    def by_row(scales: Tensor) -> Tensor:
        return as_floats(scales).repeat_interleave(stored.block[0], 0)

    return [
        (
            band(group, "codes", as_fp8, torch.float8_e4m3fn),
            band(group, "scales", by_row, torch.float32),
        )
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
