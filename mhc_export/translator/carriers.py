"""Runs a node in another element type where ONNX or the CUDA provider lacks the node's own.

Without a kernel, a bf16 node keeps the whole file from loading, and any other sends its tensors
through the host. The lists here hold for ONNX Runtime 1.24 and later, and a test compares them
with the kernels that the provider has.
"""

from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from mhc_export.onnx.precision import cast_input, cast_output, narrow_types

_Type = ir.DataType

# The standard ops that have a bf16 kernel. Any other runs in fp32.
TAKE_BF16 = frozenset(
    """
    Abs Add Cast Concat Div Erf Exp Expand Flatten Gather GatherElements GatherND Gemm Identity
    LayerNormalization MatMul Max Min Mod Mul Neg Pow ReduceSum Relu Reshape ScatterElements
    ScatterND Shape Sigmoid Sign Size Slice Softmax Split Sqrt Squeeze Sub Sum Tanh Tile Transpose
    Trilu Unsqueeze Where
    """.split()  # noqa: SIM905
)
# Ops that lack another type, each with a wider type that holds the same values.
CARRIERS = {
    ("Clip", _Type.INT32): _Type.INT64,
    ("GatherND", _Type.INT32): _Type.INT64,
    ("Tile", _Type.BOOL): _Type.INT32,
    ("Where", _Type.BOOL): _Type.INT32,
    ("DFT", _Type.FLOAT): _Type.DOUBLE,  # ONNX Runtime's fp32 DFT loses digits at odd lengths
}
_NO_ARITHMETIC = ("CastLike", "If", "Loop", "Scan")


def infer_missing_types(model: ir.Model) -> None:
    """Find the types that `carry` needs. Values from inside onnxscript's functions have none."""
    if narrow_types(model) or any(map(_lacks_type, model.graph.all_nodes())):
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)


def carry(model: ir.Model) -> None:
    """Put casts around each node that lacks a kernel for its types, which must be known."""
    if _Type.BFLOAT16 in narrow_types(model):
        _keep_norms_apart(model)
    for node in list(model.graph.all_nodes()):
        if node.domain or node.op_type in _NO_ARITHMETIC:
            continue
        schema = onnx.defs.get_schema(node.op_type, model.opset_imports[""])
        carried = {}
        for index, value in enumerate(node.inputs):
            formal = schema.inputs[min(index, len(schema.inputs) - 1)]
            if value and value.dtype and (wider := _carrier(node.op_type, value.dtype, formal)):
                carried[formal.type_str] = value.dtype, wider
                cast_input(node, index, wider)
        for index, value in enumerate(node.outputs):
            formal = schema.outputs[min(index, len(schema.outputs) - 1)]
            if formal.type_str in carried:
                own, wider = carried[formal.type_str]
                cast_output(value, inner=wider, outer=own)


def _keep_norms_apart(model: ir.Model) -> None:
    """Write x / sqrt(y) as a product, which ONNX Runtime does not take for part of an RMSNorm.

    It would fuse the norm with the casts around it, and then find no kernel for that mix of types.
    """
    for node in [node for node in model.graph.all_nodes() if node.op_type == "Div"]:
        root: Any = node.inputs[1]
        if getattr(root.producer(), "op_type", None) == "Sqrt" and root.dtype is _Type.FLOAT:
            inverse = ir.val(f"{node.outputs[0].name}_inverse", root.dtype, root.shape)
            node.prepend(ir.node("Reciprocal", [root], outputs=[inverse]))
            node.op_type = "Mul"
            node.replace_input_with(1, inverse)


def _lacks_type(node: ir.Node) -> bool:
    """Tell whether `node` may need casts, while the type of an input is still unknown."""
    listed = any(op == node.op_type for op, _ in CARRIERS)
    return listed and any(value and value.dtype is None for value in node.inputs)


def _carrier(op: str, dtype: _Type, formal: onnx.defs.OpSchema.FormalParameter) -> _Type | None:
    """Return the type in which `op` must take an input of `dtype`, or None if that will do."""
    if dtype in (_Type.BFLOAT16, _Type.FLOAT16):
        defined = f"tensor({dtype.name.lower()})" in formal.types
        return None if defined and (dtype is _Type.FLOAT16 or op in TAKE_BF16) else _Type.FLOAT
    wider = CARRIERS.get((op, dtype))
    return wider if wider and f"tensor({wider.name.lower()})" in formal.types else None
