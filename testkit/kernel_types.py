"""Asks ONNX Runtime's CUDA provider which element types it has a kernel for, op by op.

The provider runs over stand-in CUDA libraries, and is given one-node models to load.
"""

import json
import sys

import onnx
from onnx import TensorProto, helper

TYPES = ("BFLOAT16", "FLOAT16", "FLOAT", "DOUBLE", "INT64", "INT32", "BOOL")
_ATTRIBUTES = {
    "Cast": {"to": TensorProto.FLOAT},
    "Einsum": {"equation": "ij->ji"},
    "Mod": {"fmod": 1},
    "Split": {"num_outputs": 1},
}
_FIRST_CHOICES = ("tensor(int64)", "tensor(float)", "tensor(bool)")


def lacking(ops, opset, version):
    """For each op, those of TYPES that ONNX allows it and the provider has no kernel for."""
    from testkit.cuda_provider import rig

    result = rig.run(["-m", __spec__.name, str(opset), *ops], version)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return json.loads(result.stdout)


def _one_node(op, opset, kind):
    """A model of `op` on data of the type `kind`, or None if ONNX does not define that."""
    schema = onnx.defs.get_schema(op, opset)
    data = schema.inputs[1 if op == "Where" else 0]
    if (wanted := f"tensor({kind.lower()})") not in data.types:
        return None
    inputs = []
    for formal in schema.inputs[: max(schema.min_input, 1)]:
        own = [t for t in _FIRST_CHOICES if t in formal.types] or sorted(formal.types)
        same = formal.type_str == data.type_str or (op == "Pow" and wanted in formal.types)
        element = getattr(TensorProto, (wanted if same else own[0])[7:-1].upper())
        inputs.append(helper.make_tensor_value_info(formal.name, element, None))
    outputs = [f"result{index}" for index in range(max(schema.min_output, 1))]
    required = {
        name: [1] if attribute.type is onnx.defs.OpSchema.AttrType.INTS else 1
        for name, attribute in schema.attributes.items()
        if attribute.required
    }
    node = helper.make_node(
        op, [i.name for i in inputs], outputs, **required | _ATTRIBUTES.get(op, {})
    )
    graph = helper.make_graph([node], op, inputs, [onnx.ValueInfoProto(name=n) for n in outputs])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def _has_kernel(model):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    try:
        providers = ["CUDAExecutionProvider"]
        ort.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=False)
    except Exception as error:  # they have no common base
        absent = ("default CPU EP", "Could not find an implementation", "Provider type for")
        if not any(text in str(error) for text in absent):
            raise
        return False
    return True


def _inside(opset, ops):
    models = {op: {kind: _one_node(op, opset, kind) for kind in TYPES} for op in ops}
    return {
        op: [kind for kind, model in by_type.items() if model and not _has_kernel(model)]
        for op, by_type in models.items()
    }


if __name__ == "__main__":
    print(json.dumps(_inside(int(sys.argv[1]), sys.argv[2:])))
