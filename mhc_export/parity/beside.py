"""Runs a file's 16-bit CPU kernels beside its main path, so that both can be checked closely.

A model can magnify the rounding of its streams until its outputs say nothing about a fault. So the
main path computes each site in fp32, and must equal PyTorch as an fp32 file does. Each kernel gets
that path's values, rounded, and is held to the bounds of a single op on every token.

The kernels' tensors leave the session as extra outputs. So that memory does not grow with depth,
one run shows only as many sites as fit in a limit, and a long input is run again for the rest.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from mhc_export.onnx import nodes, storage
from mhc_export.onnx.builder import Builder
from mhc_export.onnx.functions import function
from mhc_export.parity.bounds import judge
from mhc_export.parity.oracle import Outcome, OutputCheck
from mhc_export.spec import DOMAIN, DType, Slot, Spec
from mhc_export.tensors import to_torch

FIRST_SITE = "beside_first_site"  # an extra input: the first site that a run shows

_SHOWN_BYTES = 1 << 30  # the limit for one run, unless a layer's weights are larger
_SITES_IN_A_LAYER = 2
_WIDE_DOMAIN = "mhc_fp32"  # no library has it, so its nodes run as their function bodies
_FLOAT, _INDEX = ir.DataType.FLOAT, ir.DataType.INT64
_TOKENS = 32  # judged at a time, so that fp64 copies stay in the cache

Arrays = dict[str, np.ndarray]
Source = str | ir.TensorProtocol  # an extra output of the file, or a weight


def narrow_sites(model: ir.Model) -> list[ir.Node]:
    """Return the mHC nodes whose streams have 16 bits."""
    sites = (node for node in model.graph if node.domain == DOMAIN)
    return [node for node in sites if nodes.spec_of(node).size.dtype is not DType.FP32]


@dataclass
class KernelsBeside:
    """Moves a file's 16-bit kernels off its main path, and judges what they compute there."""

    # For each node: its name, what it computes, and where its tensors are found.
    sites: list[tuple[str, Spec, dict[Slot, Source]]] = field(default_factory=list)

    def move_aside(self, model: ir.Model) -> None:
        """Bypass each 16-bit node of `model`, and add its tensors to the outputs.

        The standard ops of `model` must have been widened already.
        """
        found = narrow_sites(model)
        limit = max(_SHOWN_BYTES, _SITES_IN_A_LAYER * storage.weight_bytes(model) // len(found))
        model.graph.inputs.append(first := ir.val(FIRST_SITE, _INDEX, [1]))
        for index, node in enumerate(found):
            spec = nodes.spec_of(node)
            _bypass(model, node, spec)
            sources = _show(node, spec, index, first, limit)
            self.sites.append((node.name or f"site {index}", spec, sources))

    def faults(self, arrays: Arrays, rerun: Callable[[int], Arrays]) -> Iterator[OutputCheck]:
        """Yield a failed check for each kernel that left its bounds.

        `arrays` are the results of a run, and are used up. For the sites that those do not show,
        `rerun(site)` must repeat that run with FIRST_SITE set to `site`.
        """
        for index, (name, spec, sources) in enumerate(self.sites):
            if not arrays[_flag(index)].all():
                arrays.clear()
                arrays = rerun(index)
            tensors = {
                slot: to_torch(arrays.pop(source) if isinstance(source, str) else source.numpy())
                for slot, source in sources.items()
            }
            for some in _by_tokens(spec, tensors):
                given = {slot: some[slot] for slot in spec.op.inputs}
                worst = max(judge(spec, given, some), key=lambda verdict: verdict.share)
                if not worst.passed:
                    problem = f"is off in {worst.output} by {worst.share:.2g} × its bound"
                    yield OutputCheck(name, Outcome.FAILED, worst.error, 0, problem)
                    break


def _flag(index: int) -> str:
    """Return the name of the output that tells whether a run showed the tensors of a site."""
    return f"beside_{index}_shown"


def _show(node: Any, spec: Spec, index: int, first: ir.Value, limit: int) -> dict[Slot, Source]:
    """Add an output for each tensor of `node`, and return where each is found.

    The outputs are empty unless the sites from number `first` up to this one fit in `limit` bytes.
    """
    slots = (*spec.op.inputs, *spec.op.outputs)
    values = dict(zip(slots, (*node.inputs, *node.outputs), strict=True))
    sources = {slot: value.const_value for slot, value in values.items()}
    varying = {slot: value for slot, value in values.items() if value.const_value is None}
    b = Builder(f"beside_{index}_step")
    zero, earlier = b.ints(0), b.Sub(b.ints(index), first)
    sizes = [  # in bytes; the runtime's Size does not take 16-bit floats
        b.Mul(b.ReduceProd(b.Shape(value)), b.ints(int(value.dtype.itemsize)))
        for value in varying.values()
    ]
    fits = b.Less(b.Mul(earlier, reduce(b.Add, sizes)), b.ints(limit))
    shown = b.And(b.GreaterOrEqual(earlier, zero), fits)
    shown.name, shown.dtype = _flag(index), ir.DataType.BOOL
    node.graph.outputs.append(shown)
    end = b.Where(shown, b.ints(sys.maxsize), zero)
    for slot, value in varying.items():
        output = b.Slice(value, zero, end)
        output.name = sources[slot] = f"beside_{index}_{slot.value}"
        output.dtype = value.dtype
        node.graph.outputs.append(output)
    node.append(b.nodes)
    return sources


def _bypass(model: ir.Model, node: ir.Node, spec: Spec) -> None:
    """Give the readers of `node` the results of its portable body in fp32."""
    body = function(spec.op, model.opset_imports[""])
    body.domain = _WIDE_DOMAIN
    model.functions.setdefault(body.identifier(), body)
    model.opset_imports[_WIDE_DOMAIN] = 1
    inputs = [_unrounded(node, index) for index in range(len(node.inputs))]
    outputs = [ir.val(value.name, _FLOAT) for value in node.outputs]
    node.append(ir.Node(_WIDE_DOMAIN, node.op_type, inputs, node.attributes, outputs=outputs))
    for old, new in zip(node.outputs, outputs, strict=True):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name = f"{new.name}_of_kernel"


def _unrounded(node: ir.Node, index: int) -> ir.Value:
    """Return an input of `node` in fp32: the value before it was rounded, or else a cast."""
    value = node.inputs[index]
    assert value
    if value.dtype is _FLOAT:
        return value
    cast = value.producer()
    if cast and cast.op_type == "Cast" and (source := cast.inputs[0]) and source.dtype is _FLOAT:
        return source
    wide = ir.val(f"{node.outputs[0].name}_wide_{index}", _FLOAT)
    node.prepend(ir.node("Cast", [value], {"to": _FLOAT}, outputs=[wide]))
    return wide


def _by_tokens(spec: Spec, tensors: Mapping[Slot, Tensor]) -> Iterator[dict[Slot, Tensor]]:
    """Yield the tensors for a few tokens at a time. Skip tokens whose inputs are not finite."""
    rows = {s: t.reshape(-1, *spec.shape(s)) for s, t in tensors.items() if not s.is_parameter}
    finite = (rows[s].flatten(1).isfinite().all(1) for s in spec.op.inputs if s in rows)
    for tokens in torch.stack(list(finite)).all(0).nonzero().flatten().split(_TOKENS):
        yield {**tensors, **{slot: tensor[tokens] for slot, tensor in rows.items()}}
