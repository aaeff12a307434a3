"""A model that is rewritten to stream its weights computes the same, a block at a time."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

from mhc_export.onnx import storage, streaming
from mhc_export.onnx.builder import IR_VERSION, OPSET, Builder
from mhc_export.parity.running import open_model
from mhc_export.tensors import to_numpy

DEPTH, WIDTH = 70, 50
# Each product of x with a matrix, and whether that is stored as [outputs, inputs].
FORMS = {
    "MatMul": (lambda b, x, w: b.MatMul(x, w), False),
    "MatMul and Transpose": (lambda b, x, w: b.MatMul(x, _typed(b.Transpose(w), w)), True),
    "Gemm": (lambda b, x, w: b.Gemm(x, w), False),
    "transposing Gemm": (lambda b, x, w: b.Gemm(x, w, transB=1), True),
}


def _typed(value, like):
    value.type = like.type
    return value


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_product(form, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK", 1000)
    monkeypatch.setattr(streaming, "_SMALL", 100)
    monkeypatch.setattr(storage, "INLINE_LIMIT", 0)
    (product, transposed), b = FORMS[form], Builder("node_")
    matrix = torch.randn(DEPTH, WIDTH, generator=torch.Generator().manual_seed(0)).to(dtype)
    stored = ir.tensor(to_numpy(matrix.T if transposed else matrix), name="w")
    weight = ir.val("w", stored.dtype, stored.shape, const_value=stored)
    x = ir.val("x", stored.dtype, ["rows", DEPTH])
    y = _typed(product(b, x, weight), x)
    graph = ir.Graph([x], [y], nodes=b.nodes, initializers=[weight], opset_imports={"": OPSET})
    storage.save(ir.Model(graph, ir_version=IR_VERSION), tmp_path / "model.onnx")

    with open_model(storage.load(path := tmp_path / "model.onnx"), path) as opened:
        for rows in (0, 1, 9):
            given = torch.randn(rows, DEPTH)
            (got,) = opened.run({"x": given.numpy()}).values()
            np.testing.assert_allclose(got, given @ matrix.float(), atol=1e-4)

    streamed = storage.load(tmp_path / "model.onnx")
    streaming.stream_weights(streamed)
    readers = [node.op_type for node in streamed.graph.initializers["w"].consumers()]
    in_place = dtype is torch.float32 and "Transpose" not in form
    assert len(readers) == 1 if in_place else readers == ["Slice"] * 4
