"""Writes the ONNX node of an mHC op's `Spec`, and reads a `Spec` back from a node."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir

from mhc_export.errors import InputError
from mhc_export.gates.program import Program, ProgramError
from mhc_export.onnx.builder import IR_VERSION, OPSET
from mhc_export.onnx.functions import (
    PLUGIN_NAMESPACE,
    PLUGIN_VERSION,
    PROGRAM,
    attribute_type,
    function,
)
from mhc_export.onnx.missing_kernel import add_tripwire
from mhc_export.spec import DOMAIN, DOMAIN_VERSION, OPS, DType, Op, Recipe, Size, Slot, Spec

ONNX_DTYPES: Mapping[DType, ir.DataType] = {
    DType.FP32: ir.DataType.FLOAT,
    DType.BF16: ir.DataType.BFLOAT16,
    DType.FP16: ir.DataType.FLOAT16,
}
TOKENS = "tokens"


def make_node(spec: Spec, inputs: Sequence[ir.Value], name: str | None = None) -> ir.Node:
    """Return the node for `spec`, with typed outputs. Its model needs `add_functions`."""
    identity = {PLUGIN_NAMESPACE: spec.size.namespace, PLUGIN_VERSION: str(DOMAIN_VERSION)}
    outputs = [ir.Value(type=ir.TensorType(ONNX_DTYPES[spec.dtype(s)])) for s in spec.op.outputs]
    attributes: dict[str, Any] = {**spec.attributes, **identity}
    if spec.op.program:
        attributes[PROGRAM] = list(spec.op.program.numbers)
    return ir.node(spec.op.name, inputs, attributes, domain=DOMAIN, outputs=outputs, name=name)


def spec_of(node: ir.Node) -> Spec:
    """Read what `node` computes. The node holds its float attributes rounded to fp32."""
    words, generated, _ = node.op_type.partition("_")
    op = OPS.get(words)
    if op is None:
        raise InputError(
            f"Node {node.name!r} is a {node.op_type!r}, which this version of mhc-export lacks. "
            "Export the model again with this version."
        )
    try:
        if generated:
            op = _generated(op, tuple(_attribute(node, PROGRAM, ir.AttributeType.INTS)))
            if op.name != node.op_type:
                raise ProgramError("is not the one that the op's name stands for")
        size = Size.from_namespace(_attribute(node, PLUGIN_NAMESPACE, ir.AttributeType.STRING))
        values = {name: _attribute(node, name, attribute_type(name)) for name in op.attributes}
        return Spec(op, size, Recipe(**values))
    except ProgramError as error:
        raise InputError(f"Node {node.name!r}: {error}. Export the model again.") from error


def _attribute(node: ir.Node, name: str, kind: ir.AttributeType) -> Any:
    attribute = node.attributes.get(name)
    if attribute is None or attribute.type is not kind or attribute.value is None:
        raise InputError(f"Node {node.name!r} lacks the attribute {name}. Export the model again.")
    return attribute.value


@lru_cache(maxsize=64)
def _generated(op: Op, numbers: tuple[int, ...]) -> Op:
    return replace(op, program=Program.from_numbers(numbers))


def mhc_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Yield the model's mHC nodes in execution order, those in subgraphs included."""
    return (node for node in model.graph.all_nodes() if node.domain == DOMAIN)


def add_functions(model: ir.Model) -> None:
    """Give `model` the portable body of each mHC op that it uses."""
    sizes: dict[Op, set[tuple[int, int]]] = {}
    for spec in map(spec_of, mhc_nodes(model)):
        sizes.setdefault(spec.op, set()).add((spec.size.m, spec.size.h))
    for op, used in sizes.items():
        body = function(op, model.opset_imports[""], used.pop() if len(used) == 1 else None)
        if op.program:
            add_tripwire(model, body)
        model.functions[body.identifier()] = body
        model.opset_imports[DOMAIN] = DOMAIN_VERSION


def site_model(spec: Spec, constants: Mapping[Slot, np.ndarray] | None = None) -> ir.Model:
    """Return a model of one node, whose tensors are named by slot and have one axis of tokens.

    `constants` become initializers; the other slots are inputs.
    """
    constants = constants or {}
    given = {
        slot: ir.val(slot.value, ONNX_DTYPES[spec.dtype(slot)], spec.shape(slot, (TOKENS,)))
        for slot in spec.op.inputs
    }
    for slot, array in constants.items():
        given[slot].const_value = ir.tensor(array, name=slot.value)
        given[slot].shape = ir.Shape(array.shape)
    node = make_node(spec, list(given.values()), name="site")
    for slot, value in zip(spec.op.outputs, node.outputs, strict=True):
        value.name, value.shape = slot.value, ir.Shape(spec.shape(slot, (TOKENS,)))
    graph = ir.Graph(
        [value for slot, value in given.items() if slot not in constants],
        node.outputs,
        nodes=[node],
        initializers=[given[slot] for slot in constants],
        opset_imports={"": OPSET},
        name=spec.op.name,
    )
    model = ir.Model(graph, ir_version=IR_VERSION)
    add_functions(model)
    return model
