"""Linear layers' matrices are stored transposed, once, and without a whole copy in memory."""

import io

import onnx_ir as ir
import pytest
import torch
from torch import nn

from mhc_export.checkpoint.deferred import Deferred
from mhc_export.weights import weight_layout
from testkit.translating import Translated, assert_same
from tests.checkpoint.saved_models import Function


def layers(self, x):
    rows = self.flat(self.twice(self.twice(x)).flatten(0, 1))
    rows = torch.addmm(self.flat.bias, rows, self.inputs_first)
    rows = self.tied(rows) + self.tied.weight[torch.tensor([[[3]], [[-1]]])]
    return self.shared(rows) + self.shared.weight.sum(0)


def test_matmul_reads_each_matrix_that_nothing_else_needs():
    parts = {name: nn.Linear(8, 8) for name in ("twice", "flat", "tied", "shared")}
    model = Function(layers, inputs_first=nn.Parameter(torch.randn(8, 8)), **parts)
    file = Translated(model, [torch.randn(2, 12, 8)], [("batch", "seq", 8)])
    x = torch.randn(3, 5, 8)
    assert_same(file(x), [model(x)])

    stored = {name for name, v in file.model.graph.initializers.items() if len(v.shape) == 2}
    read = {node.inputs[1].name for node in file.model.graph if node.op_type == "MatMul"}
    assert stored & read == {"twice.weight.T", "flat.weight.T", "tied.weight.T", "inputs_first"}
    assert stored - read == {"shared.weight"}
    assert weight_layout.origin("flat.weight.T") == ("flat.weight", True)


class Pieces(io.BytesIO):
    largest = 0

    def write(self, data):
        self.largest = max(self.largest, memoryview(data).nbytes)
        return super().write(data)


@pytest.mark.parametrize("merged", [False, True])
def test_a_large_matrix_is_written_a_block_at_a_time(merged):
    bands = [torch.randn(700, 1500) for _ in range(2)]
    whole = torch.cat(bands).bfloat16()
    matrix = Deferred(bands, whole.shape, whole.dtype, False) if merged else whole
    stored, file = weight_layout.transposed(matrix, "w.T"), Pieces()
    stored.tofile(file)
    assert file.getvalue() == stored.tobytes() == ir.tensor(whole.T.contiguous()).tobytes()
    assert file.largest < whole.nbytes / 6
