"""Finds mHC weights that no kernel can compute with."""

from collections.abc import Iterator

from torch.fx import Node

from mhc_export.capture.result import Captured
from mhc_export.errors import InputError

_SHOWN = 5


def refuse_non_finite(captured: Captured) -> None:
    program = captured.program
    weights = {**program.state_dict, **program.constants}
    names = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    nodes = {node.name: node for node in program.graph.nodes}
    used = dict.fromkeys(
        names[source.name]
        for site in captured.sites
        for slot, argument in zip(site.spec.op.inputs, nodes[site.node].args, strict=True)
        if slot.is_parameter
        for source in _placeholders(argument)
    )
    if bad := [name for name in used if name in weights and not weights[name].isfinite().all()]:
        more = f" and {len(bad) - _SHOWN} more" if len(bad) > _SHOWN else ""
        raise InputError(
            f"NaN or infinity in the mHC weights {', '.join(bad[:_SHOWN])}{more}. "
            "Export a checkpoint from before the training diverged."
        )


def _placeholders(node: Node) -> Iterator[Node]:
    pending, seen = [node], {node}
    while pending:
        current = pending.pop()
        if current.op == "placeholder":
            yield current
        pending += [source for source in current.all_input_nodes if source not in seen]
        seen.update(current.all_input_nodes)
