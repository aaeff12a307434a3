"""Gives a decoder with a cache ONNX Runtime's own fused attention, rotary embedding and norms.

Each fusion walks back from one node, and raises `NoMatch` with its reason unless the fused op
computes the same for every input. onnxscript's fusions are not used: its attention drops the mask.
"""

from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from mhc_export.fusion import attention, norms, projections
from mhc_export.onnx.builder import RUNTIME_DOMAIN
from mhc_export.onnx.cache_inputs import cache_inputs, is_updated_in_place
from mhc_export.options import Target


@dataclass(frozen=True)
class Fused:
    """How many nodes of each kind a file got."""

    attention: int
    rotary: int  # how many attention nodes also apply the rotary embedding
    norms: int
    in_place: bool  # each cache input may be a buffer that is bound as its own output too
    unfused: str | None  # why some attention is left in standard ops

    def lines(self) -> list[str]:
        """Return the lines that `export` prints."""
        counts = {"attention": self.attention, "rotary": self.rotary, "add and norm": self.norms}
        fused = ", ".join(f"{count} × {kind}" for kind, count in counts.items() if count)
        in_place = " The cache can be updated in place." * self.in_place
        lines = [f"Fused for the runtime: {fused}.{in_place}"] * bool(fused)
        left = "Other attention" if self.attention else "Attention"
        return lines + [f"{left} stays in standard ops, as {self.unfused}."] * bool(self.unfused)


def fuse(model: ir.Model, target: Target | None) -> Fused | None:
    """Rewrite `model`, which has no guards yet. Return None unless it is a cached CPU model."""
    cache = cache_inputs(model)
    if not cache or target is not Target.CPU:
        return None
    nodes, unfused = attention.fuse(model)
    joined = norms.fuse(model.graph)
    if nodes or joined:
        projections.join_gated(model.graph)
        model.opset_imports[RUNTIME_DOMAIN] = 1
        model.graph.sort()
        RemoveUnusedNodesPass()(model)
    rotary = sum(node.attributes.get_int("do_rotary", 0) for node in nodes)
    return Fused(len(nodes), rotary, joined, all(map(is_updated_in_place, cache)), unfused)
