"""Makes a session refuse a kernel library that lacks one of its file's generated ops.

ONNX Runtime runs the slow function body of any op that a library lacks, and says nothing. So the
body of each generated op starts with a call of `MhcMissingKernel`. By itself that function returns
its input. Every library registers an op of the same name, which fails as the session opens. A
library that has the generated op replaces the whole body, and so never meets that call.
"""

import onnx_ir as ir

from mhc_export.spec import DOMAIN, DOMAIN_VERSION

NAME, ATTRIBUTE = "MhcMissingKernel", "op"  # as in plugins/onnxruntime/missing_kernel.h


def add_tripwire(model: ir.Model, body: ir.Function) -> None:
    """Make `body`, a function of `model`, call `MhcMissingKernel` on its first input."""
    first, graph = body.inputs[0], body.graph
    uses = list(first.uses())
    call = ir.node(NAME, [first], {ATTRIBUTE: body.name}, domain=DOMAIN, name="needs_kernel")
    call.outputs[0].name = f"{first.name}_without_library"
    graph.insert_before(graph[0], call)
    graph.opset_imports[DOMAIN] = DOMAIN_VERSION
    for node, index in uses:
        node.replace_input_with(index, call.outputs[0])

    x = ir.Value(name="x")
    copy = ir.node("Identity", [x], outputs=[ir.Value(name="y")])
    same = ir.Graph([x], copy.outputs, nodes=[copy], opset_imports={"": graph.opset_imports[""]})
    named = [ir.Attr(ATTRIBUTE, ir.AttributeType.STRING, None)]
    function = ir.Function(DOMAIN, NAME, graph=same, attributes=named)
    model.functions.setdefault(function.identifier(), function)
