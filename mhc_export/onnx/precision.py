"""Moves 16-bit arithmetic to fp32, for runtimes that lack it, and keeps constants exact."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from mhc_export.onnx.linear_ops import LINEAR_DOMAIN
from mhc_export.spec import DOMAIN

NARROW = frozenset({ir.DataType.BFLOAT16, ir.DataType.FLOAT16})
_FLOAT = ir.DataType.FLOAT
LOOKUPS = ("Gather", "GatherND", "GatherElements", "Slice")
_EXACT_OPS = ("Cast", "CastLike", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_EXACT = "mhc_export.exact"  # in the meta of a rounded scalar: the same number in fp32


def narrow_types(model: ir.Model) -> set[ir.DataType]:
    """Return the 16-bit types that any input or result in `model` is rounded to."""
    nodes = (node for node in model.graph.all_nodes() if not _only_reads_weight(node))
    values = [*model.graph.inputs, *(value for node in nodes for value in node.outputs)]
    return {value.dtype for value in values if value.dtype in NARROW}  # type: ignore[misc]


def _only_reads_weight(node: Any) -> bool:
    """Tell whether `node` looks up rows of a weight that are cast at once, rounding nothing."""
    if node.op_type != "Gather" or not node.inputs[0].is_initializer():
        return False
    readers = {reader.op_type for reader in node.outputs[0].consumers()}
    return readers == {"Cast"} and not node.outputs[0].is_graph_output()


@contextmanager
def exact_scalars(model: ir.Model) -> Iterator[None]:
    """While `model` is translated, write each number that 16 bits round as a Cast from fp32.

    Runtimes fold that Cast. `widen` removes it, and so leaves no rounding to blur the check.
    """
    stock = ir.tensor

    def remembering(value: Any, *args: Any, **kwargs: Any) -> Any:
        tensor = stock(value, *args, **kwargs)
        if (
            tensor.dtype in NARROW
            and isinstance(value, int | float)
            and _rounds(value, tensor.dtype)
        ):
            tensor.meta[_EXACT] = stock(value, dtype=_FLOAT)
        return tensor

    with patch("onnx_ir.tensor", remembering), patch("onnxscript.ir.tensor", remembering):
        yield
    for graph in (model.graph, *model.functions.values()):
        for node in [node for node in graph if node.op_type == "Constant"]:
            tensor = node.attributes.get_tensor("value")
            if tensor is not None and _EXACT in tensor.meta:
                node.attributes["value"] = ir.AttrTensor("value", tensor.meta[_EXACT])
                cast_output(node.outputs[0], inner=_FLOAT, outer=tensor.dtype)


def folding_rounds(node: ir.Node) -> bool:
    """Tell whether computing `node`, whose inputs are constants, may round to 16 bits."""
    if node.op_type == "Cast" and (dtype := ir.DataType(node.attributes["to"].as_int())) in NARROW:
        return _rounds(ir.convenience.get_const_tensor(node.inputs[0]).numpy(), dtype)  # type: ignore[arg-type,union-attr]
    return node.op_type not in _EXACT_OPS and bool(_narrow_inputs(node))


def _rounds(values: Any, dtype: ir.DataType) -> bool:
    exact = np.asarray(values, np.float64)
    with np.errstate(over="ignore"):
        return not np.array_equal(exact.astype(dtype.numpy()).astype(np.float64), exact)


def widen(model: ir.Model, keep_mhc: bool) -> None:
    """Make every 16-bit input and value fp32; with `keep_mhc`, all but the mHC nodes' own.

    Weights stay as they are on disk and are cast at each use, after the lookup if there is one.
    """
    nodes = {node: _narrow_inputs(node) for node in model.graph.all_nodes()}
    for graph in model.graphs():
        _retype(graph.inputs)
    for node, narrow in nodes.items():
        weights = [i for i in narrow if node.inputs[i].is_initializer()]  # type: ignore[union-attr]
        picks_from_weight = weights and node.op_type in (*LOOKUPS, "Reshape")
        if picks_from_weight or (keep_mhc and node.domain == DOMAIN):  # the node stays in 16 bits
            for index in narrow.keys() - set(weights):
                cast_input(node, index, narrow[index])
            for value in node.outputs:
                if value.dtype in NARROW:
                    cast_output(value, inner=value.dtype, outer=_FLOAT)
        else:
            for index in weights:
                # Our linear ops read a 16-bit matrix as it is stored.
                if index == 0 or node.domain != LINEAR_DOMAIN:
                    cast_input(node, index, _FLOAT)
            _retype(node.outputs)
            _widen_attributes(node)
    NameFixPass()(model)


def _narrow_inputs(node: ir.Node) -> dict[int, ir.DataType]:
    dtypes = (value and value.dtype for value in node.inputs)
    return {index: dtype for index, dtype in enumerate(dtypes) if dtype in NARROW}  # type: ignore[misc]


def _retype(values: Collection[ir.Value]) -> None:
    for value in values:
        if value.dtype in NARROW:
            sequence = isinstance(value.type, ir.SequenceType)
            value.type = (
                ir.SequenceType(ir.TensorType(_FLOAT)) if sequence else ir.TensorType(_FLOAT)
            )


def _widen_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if name in ("to", "dtype") and attribute.value in NARROW:
            node.attributes[name] = ir.AttrInt64(name, _FLOAT)
        elif attribute.type is ir.AttributeType.TENSOR and attribute.value.dtype in NARROW:
            wide = ir.tensor(attribute.value.numpy().astype(np.float32))
            node.attributes[name] = ir.AttrTensor(name, wide)


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    result = ir.val(f"{value.name}_{dtype.short_name()}", dtype, value.shape)
    return ir.node("Cast", [value], {"to": dtype}, outputs=[result])


def cast_input(node: ir.Node, index: int, dtype: ir.DataType) -> None:
    """Insert a Cast, so that `node` gets its input at `index` as `dtype`."""
    cast = _cast(node.inputs[index], dtype)  # type: ignore[arg-type]
    node.prepend(cast)
    node.replace_input_with(index, cast.outputs[0])


def cast_output(value: ir.Value, inner: ir.DataType, outer: ir.DataType) -> None:
    """Retype `value` as `inner`, and cast it to `outer` for its readers.

    The result of the Cast takes over the name, so that a graph's output keeps its own.
    """
    cast = _cast(value, outer)
    result = cast.outputs[0]
    value.producer().append(cast)  # type: ignore[union-attr]
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    cast.replace_input_with(0, value)
    value.name, result.name = result.name, value.name
    value.type = ir.TensorType(inner)
