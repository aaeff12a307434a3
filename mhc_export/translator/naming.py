"""Gives a translated model the user's names for its inputs, outputs and axes."""

import re
from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

from mhc_export.spec import DOMAIN
from mhc_export.trace.shapes import named_axes
from mhc_export.trace.tracing import Traced
from mhc_export.translator.cleanup import values_in


def give_names(model: ir.Model, traced: Traced) -> None:
    """Name the inputs, outputs and axes, and drop the paths and stack traces of the source code."""
    graph = model.graph
    ClearMetadataAndDocStringPass()(model)
    names = (*traced.input_names, *traced.output_names)
    for value, name in zip((*graph.inputs, *graph.outputs), names, strict=True):
        value.name = name
    sites = {node for node in graph if node.domain == DOMAIN}  # these keep capture's names
    for node in graph.all_nodes():
        if node not in sites:
            node.name = f"node_{(node.name or '').removeprefix('node_')}"
    NameFixPass()(model)

    axis_of: dict[str, str] = {}  # by torch's symbol or formula. The first name of a size wins.
    for axis, size in named_axes(traced.program, traced.axes):
        axis_of.setdefault(str(size), axis)
    for value in values_in(graph):
        value.metadata_props.clear()
        if value.shape is not None and not value.shape.is_static():
            value.shape = ir.Shape([_renamed(size, axis_of) for size in value.shape])
    for value, axes in zip(graph.inputs, traced.axes, strict=True):
        value.shape = ir.Shape([*axes, *(value.shape or ())[len(axes) :]])


def _renamed(size: int | ir.SymbolicDim, axis_of: Mapping[str, str]) -> int | str | None:
    """Write one size in the user's names, so that `s0 + 1` becomes `seq + 1`."""
    text = size if isinstance(size, int) else size.value
    if not isinstance(text, str):
        return text
    return axis_of.get(text) or re.sub(r"\w+", lambda word: axis_of.get(word[0], word[0]), text)
