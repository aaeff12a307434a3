"""What `--inline` does beyond inlining. test_recipes.py runs whole inlined models."""

import onnx
import onnx_ir as ir
import torch

from mhc_export.onnx.inlining import inline
from testkit.translating import Translated
from tests.onnx.running import assert_close, first_output, session


def test_a_scan_becomes_a_loop_with_the_same_result(tmp_path):
    model = Translated(lambda x: x.cumprod(1), [torch.randn(2, 12, 4)], [("batch", "seq", 4)]).model
    inline(model)
    assert {"Scan", "Loop"} & {node.op_type for node in model.graph} == {"Loop"}
    ir.save(model, path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    x = torch.randn(3, 5, 4)
    assert_close(first_output(session(path), x), x.cumprod(1))
