"""Names the ops of the domain `mhc.linear`, which `--target cpu` writes.

    {Storage}Linear(x, codes, [scales])            x [..., K] times the transpose of one matrix
    {Storage}Experts(x, codes, [scales], owners)   the same, with matrix owners[i] for row i of x
    SharedKeyAttention(queries, keys, mask, bias)  softmax(queries · keysᵀ + mask + bias) · keys

A matrix is [N, K], and x and the result are fp32. Scales divide a matrix into equal blocks, so the
ops need no attributes. plugins/onnxruntime/linear.cc has the same list of storages.
targets/cpu_bodies.py writes the portable bodies, and docs/targets.md gives all shapes.
"""

from collections.abc import Iterator
from enum import StrEnum

import onnx_ir as ir

from mhc_export.spec import DOMAIN

LINEAR_DOMAIN = f"{DOMAIN}.linear"
LINEAR, EXPERTS = "Linear", "Experts"
SHARED_KEY_ATTENTION = "SharedKeyAttention"


class Storage(StrEnum):
    """How a matrix is stored. FP8 and FP4 are bytes with fp32 scales, or with Mx e8m0 bytes."""

    FP32 = "Fp32"
    BF16 = "Bf16"
    FP16 = "Fp16"
    FP8 = "Fp8"
    MXFP8 = "MxFp8"
    FP4 = "Fp4"
    MXFP4 = "MxFp4"

    @property
    def is_packed(self) -> bool:
        """Whether the matrix has scales."""
        return self not in (Storage.FP32, Storage.BF16, Storage.FP16)


FP8_STORAGES = frozenset({Storage.FP8, Storage.MXFP8})


def linear_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Yield the nodes of `model` that are ops of this domain."""
    return (node for node in model.graph.all_nodes() if node.domain == LINEAR_DOMAIN)
