"""Random matrices in each storage, with the numbers that they stand for."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch

from mhc_export.checkpoint.deferred import Deferred
from mhc_export.checkpoint.packed import NumberFormat, Packed
from mhc_export.onnx.builder import IR_VERSION, OPSET
from mhc_export.onnx.linear_ops import Storage
from mhc_export.weights.weight_layout import Weight

_PLAIN = {Storage.FP32: torch.float32, Storage.BF16: torch.bfloat16, Storage.FP16: torch.float16}


def drawn(code, rows, columns, block, powers):
    """A packed matrix, and its numbers as ml_dtypes reads them."""
    if code is NumberFormat.E2M1:
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        halves = np.stack((codes.numpy() & 15, codes.numpy() >> 4), -1).reshape(rows, columns)
        numbers = halves.view(ml_dtypes.float4_e2m1fn)
    else:
        codes = torch.randn(rows, columns).to(torch.float8_e4m3fn).view(torch.uint8)
        numbers = codes.numpy().view(ml_dtypes.float8_e4m3fn)
    grid = (-(-rows // block[0]), -(-columns // block[1]))
    scales = torch.randint(124, 130, grid, dtype=torch.uint8) if powers else torch.rand(grid)
    factors = 2 ** (scales.float() - 127) if powers else scales
    factors = factors.kron(torch.ones(block))[:rows, :columns]
    return Packed(code, codes, scales, block), torch.from_numpy(numbers.astype("f")) * factors


def stack_of(storage, count, rows, columns, block, halves=1):
    """A weight [count, halves · rows, columns] as the loader gives it, and its numbers in fp32."""
    shape = (count, halves * rows, columns)
    if storage in _PLAIN:
        tensor = torch.randn(shape).to(_PLAIN[storage])
        return tensor, tensor.float()
    code, powers = (
        NumberFormat.E4M3 if "8" in storage else NumberFormat.E2M1,
        storage.startswith("Mx"),
    )
    pairs = [drawn(code, rows, columns, block, powers) for _ in range(count * halves)]
    parts, numbers = zip(*pairs, strict=True)
    return Deferred(parts, shape, torch.float32, True), torch.cat(numbers).view(shape)


def weight(tensor, name="w"):
    """An initializer, as the translator makes one."""
    stored = Weight(tensor, name)
    return ir.val(name, stored.dtype, stored.shape, const_value=stored)


def model_of(nodes):
    """A model that gives the last node's result, and takes every value that is not a weight."""
    read = dict.fromkeys(v for node in nodes for v in node.inputs if v and not v.producer())
    nodes[-1].outputs[0].name = "out"
    graph = ir.Graph(
        [value for value in read if value.const_value is None],
        nodes[-1].outputs,
        nodes=nodes,
        initializers=[value for value in read if value.const_value is not None],
        opset_imports={"": OPSET},
        name="main",
    )
    return ir.Model(graph, ir_version=IR_VERSION)


def assert_product(result, x, matrices):
    """`result` is row i of `x` times the transpose of matrix i, but for fp32's rounding of sums."""
    x, matrices = x.double(), matrices.double()
    expected, size = (
        torch.einsum("pi,poi->po", a, b) for a, b in ((x, matrices), (x.abs(), matrices.abs()))
    )
    assert result.shape == expected.shape
    assert ((result - expected).abs() <= 2e-6 * size).all()


def attention_inputs(batch, heads, tokens, length, width, hidden=-torch.inf):
    """Draw the inputs of `SharedKeyAttention`. The first token sees all keys, and the last one."""
    mask = torch.randn(batch, 1, tokens, length)
    hides = torch.rand(mask.shape) < torch.linspace(0, 1, tokens)[:, None]
    hides[..., -1] = False
    return {
        "queries": torch.randn(batch, heads, tokens, width) * 3 / width**0.5,
        "keys": torch.randn(batch, length, width),
        "mask": mask.masked_fill(hides, hidden),
        "bias": torch.randn(heads, 1, length),
    }


def assert_attention(result, queries, keys, mask, bias):
    """Compare with fp64. The mask is added in fp32, where a huge one swallows the scores."""
    keys = keys.double()[:, None]
    scores = (queries.double() @ keys.mT).float() + mask + bias
    expected = (scores.double().softmax(-1) @ keys).transpose(1, 2)
    torch.testing.assert_close(result.double(), expected, atol=2e-5, rtol=0, equal_nan=True)
