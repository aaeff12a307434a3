"""Ways to spoil an exported file, each an edit of its model in place."""

import numpy as np
import onnx_ir as ir

from mhc_export.onnx import storage
from mhc_export.weights.weight_layout import origin


def spoiled(path, edit, folder):
    """A copy of the file at `path`, after `edit`."""
    model = storage.load(path)
    edit(model)
    storage.save(model, folder / "spoiled.onnx")
    return folder / "spoiled.onnx"


def nodes(graph, op_type):
    return [node for node in graph if node.op_type == op_type]


def weight(name, index=..., factor=1.02):
    """Scales some elements of a weight. `index` is in PyTorch's layout."""

    def edit(model):
        (value,) = (v for n, v in model.graph.initializers.items() if origin(n)[0] == name)
        stored = value.const_value.numpy()
        changed = stored.astype(np.float32)
        (changed.T if origin(value.name)[1] else changed)[index] *= factor
        value.const_value = ir.tensor(changed.astype(stored.dtype), name=value.name)

    return edit


def attribute(op_type, name, value):
    def edit(model):
        node = next(node for node in model.graph if node.op_type.startswith(op_type))
        node.attributes[name] = ir.convenience.convert_attribute(name, value)

    return edit


def op(old, new):
    def edit(model):
        nodes(model.graph, old)[0].op_type = new

    return edit


def body(op_type, old, new):
    def edit(model):
        function = next(f for f in model.functions.values() if f.name.startswith(op_type))
        nodes(function, old)[0].op_type = new

    return edit


def integer(old, new):
    """Changes each constant of one integer that has the value `old`."""

    def edit(model):
        values = [*model.graph.initializers.values(), *(n.outputs[0] for n in model.graph)]
        found = 0
        for value in values:
            tensor = ir.convenience.get_const_tensor(value)
            if tensor and tensor.size == 1 and tensor.dtype.is_integer() and tensor.numpy() == old:
                changed = ir.tensor(np.full_like(tensor.numpy(), new), name=value.name)
                found += 1
                if value.is_initializer():
                    value.const_value = changed
                else:
                    value.producer().attributes.clear()
                    value.producer().attributes["value"] = ir.AttrTensor("value", changed)
        assert found

    return edit


def through(op_type, *steps):
    """Passes the result of the first `op_type` through further ops, each a name and attributes."""

    def edit(model):
        node = nodes(model.graph, op_type)[0]
        result = node.outputs[0]
        uses, value = list(result.uses()), result
        for index, (name, attributes) in enumerate(steps):
            output = ir.val(f"spoiled_{index}", attributes.get("to", value.dtype))
            value.producer().append(ir.node(name, [value], attributes, outputs=[output]))
            value = output
        for user, place in uses:
            user.replace_input_with(place, value)

    return edit
