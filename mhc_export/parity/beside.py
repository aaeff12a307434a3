"""Runs a file's 16-bit CPU kernels beside its main path, so that both can be checked closely.

A model can magnify the rounding of its streams until its outputs say nothing about a fault. So the
main path computes each site in fp32, and must equal PyTorch as an fp32 file does. Each kernel gets
that path's values, rounded, and is held to the bounds of a single op on every token.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from mhc_export.onnx import nodes
from mhc_export.onnx.functions import function
from mhc_export.parity.bounds import judge
from mhc_export.parity.oracle import Outcome, OutputCheck
from mhc_export.spec import DOMAIN, DType, Slot, Spec
from mhc_export.tensors import to_torch

_WIDE_DOMAIN = "mhc_fp32"  # no library has it, so its nodes run as their function bodies
_FLOAT = ir.DataType.FLOAT
_TOKENS = 32  # judged at a time, so that fp64 copies stay in the cache

Source = str | ir.TensorProtocol  # an extra output of the file, or a weight


def narrow_sites(model: ir.Model) -> list[ir.Node]:
    """Return the mHC nodes whose streams have 16 bits."""
    sites = (node for node in model.graph if node.domain == DOMAIN)
    return [node for node in sites if nodes.spec_of(node).size.dtype is not DType.FP32]


@dataclass
class KernelsBeside:
    """Moves a file's 16-bit kernels off its main path, and judges what they compute there."""

    # By the name of each node: what it computes, and where its tensors are found.
    sites: dict[str, tuple[Spec, dict[Slot, Source]]] = field(default_factory=dict)

    def move_aside(self, model: ir.Model) -> None:
        """Bypass each 16-bit node of `model`, and add its tensors to the outputs.

        The standard ops of `model` must have been widened already.
        """
        for index, node in enumerate(narrow_sites(model)):
            spec, sources = nodes.spec_of(node), dict[Slot, Source]()
            _bypass(model, node, spec)
            slots = (*spec.op.inputs, *spec.op.outputs)
            for slot, value in zip(slots, (*node.inputs, *node.outputs), strict=True):
                assert value
                if value.const_value is not None:
                    sources[slot] = value.const_value
                    continue
                sources[slot] = name = f"beside_{index}_{slot.value}"
                model.graph.outputs.append(shown := ir.val(name, value.dtype))
                node.append(ir.node("Identity", [value], outputs=[shown]))
            self.sites[node.name or f"site {index}"] = spec, sources

    def faults(self, arrays: Mapping[str, np.ndarray]) -> Iterator[OutputCheck]:
        """Yield a failed check for each kernel that left its bounds in the run of `arrays`."""
        for name, (spec, sources) in self.sites.items():
            tensors = {
                slot: to_torch(arrays[source] if isinstance(source, str) else source.numpy())
                for slot, source in sources.items()
            }
            for some in _by_tokens(spec, tensors):
                given = {slot: some[slot] for slot in spec.op.inputs}
                worst = max(judge(spec, given, some), key=lambda verdict: verdict.share)
                if not worst.passed:
                    problem = f"is off in {worst.output} by {worst.share:.2g} × its bound"
                    yield OutputCheck(name, Outcome.FAILED, worst.error, 0, problem)
                    break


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
