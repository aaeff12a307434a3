"""Writes the portable body of each op of onnx/linear_ops.py, which runs if no library is loaded."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from mhc_export.experts.equal_blocks import equal_blocks
from mhc_export.onnx.builder import Builder
from mhc_export.onnx.linear_ops import (
    EXPERTS,
    FP8_STORAGES,
    LINEAR,
    LINEAR_DOMAIN,
    SHARED_KEY_ATTENTION,
    Storage,
    linear_nodes,
)
from mhc_export.onnx.missing_kernel import add_tripwire
from mhc_export.onnx.waiting import after
from mhc_export.spec import DOMAIN, DOMAIN_VERSION

_FLOAT, _INDEX = ir.DataType.FLOAT, ir.DataType.INT64


def add_bodies(model: ir.Model) -> None:
    """Give `model` the portable body of each of these ops that it uses."""
    for name in sorted({node.op_type for node in linear_nodes(model)}):
        b = Builder("step")
        inputs, result = _attention(b) if name == SHARED_KEY_ATTENTION else _product(b, name)
        opsets = {"": model.opset_imports[""]}
        graph = ir.Graph(inputs, [result], nodes=b.nodes, opset_imports=opsets)
        body = ir.Function(LINEAR_DOMAIN, name, graph=graph, attributes=[])
        add_tripwire(model, body)
        model.functions[body.identifier()] = body
        model.opset_imports.update(dict.fromkeys((DOMAIN, LINEAR_DOMAIN), DOMAIN_VERSION))


def _attention(b: Builder) -> tuple[list[ir.Value], ir.Value]:
    """Write the nodes of `SharedKeyAttention`, and return its inputs and its result."""
    inputs = [ir.Value(name=name) for name in ("queries", "keys", "mask", "bias")]
    queries, keys, mask, bias = inputs
    shared = b.Unsqueeze(keys, b.ints(1))
    scores = b.MatMul(queries, b.Transpose(shared, perm=[0, 1, 3, 2]))
    weights = b.Softmax(b.Add(b.Add(scores, mask), bias), axis=-1)
    return inputs, b.Transpose(b.MatMul(weights, shared), perm=[0, 2, 1, 3])


def _product(b: Builder, name: str) -> tuple[list[ir.Value], ir.Value]:
    """Write the nodes of the product op `name`, and return its inputs and its result."""
    storage = Storage(name.removesuffix(LINEAR).removesuffix(EXPERTS))
    x, owners = ir.Value(name="x"), ir.Value(name="owners")
    stored = [ir.Value(name=part) for part in ("codes", "scales")[: 1 + storage.is_packed]]
    if name.endswith(EXPERTS):
        return [x, *stored, owners], _by_expert(b, storage, x, stored, owners)
    matrix = _widened(b, storage, after(b, stored[0], x), *stored[1:])
    product = b.Gemm(b.Flatten(x, axis=-1), matrix, transB=1)
    shape = b.Concat(b.Shape(x, end=-1), b.Shape(matrix, end=1), axis=0)
    return [x, *stored], b.Reshape(product, shape, allowzero=1)


def _by_expert(
    b: Builder, storage: Storage, x: ir.Value, stored: list[ir.Value], owners: ir.Value
) -> ir.Value:
    """Sort the rows by owner, and scan over blocks of them that each widen one expert."""
    zero, one = (b.constant("value_int", value) for value in (0, 1))
    experts = b.Squeeze(b.Shape(stored[0], end=1), b.ints(0))
    hits = b.Equal(b.Unsqueeze(owners, b.ints(1)), b.Range(zero, experts, one))
    counts = b.ReduceSum(b.Cast(hits, to=_INDEX), b.ints(0), keepdims=0)
    in_order, order = b.node("TopK", [owners, b.Shape(owners)], 2, largest=0)
    block_owners, source, slots = equal_blocks(b, counts, in_order, experts)

    body = Builder("expert")
    block = ir.Value(name="block", type=ir.TensorType(_FLOAT))
    owner = ir.val("owner", _INDEX, [])
    matrix = _widened(body, storage, *(body.Gather(part, owner) for part in stored))
    product = body.Gemm(block, matrix, transB=1)
    product.dtype = _FLOAT
    graph = ir.Graph([block, owner], [product], nodes=body.nodes, name="one_expert")
    blocks = b.Gather(b.Flatten(x, axis=-1), b.Gather(order, source))
    products = b.Scan(blocks, block_owners, body=graph, num_scan_inputs=2)
    places = b.Reshape(b.ScatterElements(slots, order, slots), b.Shape(x, end=-1), allowzero=1)
    return b.Gather(b.Flatten(products, axis=2), places)


def _widened(
    b: Builder, storage: Storage, codes: ir.Value, scales: ir.Value | None = None
) -> ir.Value:
    """Write the nodes that turn one stored matrix into fp32."""
    if scales is None:
        return b.Cast(codes, to=_FLOAT)
    every = np.arange(256, dtype=np.uint8)
    if storage in (Storage.MXFP8, Storage.MXFP4):
        scales = b.Gather(_table(b, every, ml_dtypes.float8_e8m0fnu), b.Cast(scales, to=_INDEX))
    if storage in FP8_STORAGES:
        tables = [_table(b, every, ml_dtypes.float8_e4m3fn)]
    else:
        tables = [_table(b, half, ml_dtypes.float4_e2m1fn) for half in (every % 16, every // 16)]
    places = b.Reshape(b.Cast(codes, to=ir.DataType.INT32), b.ints(-1))
    planes = [b.Unsqueeze(b.GatherElements(table, places), b.ints(1)) for table in tables]
    numbers = b.Concat(*planes, axis=1) if len(planes) > 1 else planes[0]
    rows, down, across = b.Shape(codes, end=1), b.Shape(scales, end=1), b.Shape(scales, start=1)
    blocks = b.Reshape(numbers, b.Concat(down, b.Div(rows, down), across, b.ints(-1), axis=0))
    return b.Flatten(b.Mul(blocks, b.Unsqueeze(scales, b.ints(1, 3))), axis=2)


def _table(b: Builder, codes: np.ndarray, dtype: Any) -> ir.Value:
    """Return a constant that holds the meaning of each byte of `codes` in `dtype`."""
    return b.Constant(value=ir.tensor(codes.view(dtype).astype(np.float32)))
