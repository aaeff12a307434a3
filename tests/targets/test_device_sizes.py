"""Moving sizes to the device changes no value. tests/runtimes shows that it avoids the copies."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from mhc_export.targets.device_sizes import avoid_copies

TEXT = """<ir_version: 10, opset_import: ["": 18]>
g (int64[n] x) => (int64[n] a, int64[2] b, int64[n] c)
<int64[2] back = {-1, -2}, int64 zero = {0}, int64 one = {1}, int64[1] shape,
 int64 n, int64[2] last>
{
    shape = Shape (x)
    n = Size (x)
    shifted = Sub (x, shape)
    a = Mul (shifted, n)
    last = Add (back, n)
    b = Gather (x, last)
    every = Range (zero, n, one)
    c = Gather (x, every)
}"""


def test_scalars_and_vectors_of_sizes_keep_their_values():
    model = ir.from_proto(onnx.parser.parse_model(TEXT))
    avoid_copies(model)
    assert [node.op_type for node in model.graph].count("Range") == 3
    x = np.array([7, -3, 5])
    results = ReferenceEvaluator(ir.to_proto(model)).run(None, {"x": x})
    assert [each.tolist() for each in results] == [[12, -18, 6], [5, -3], [7, -3, 5]]
