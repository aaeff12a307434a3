"""Compares a file whose mHC nodes alone compute in 16 bits, one stretch between them at a time.

A model can magnify the rounding of its streams until its outputs say nothing about a fault. So the
file shows what each node took and gave. PyTorch goes on from what the node gave, and must reach the
next node's inputs as closely as in fp32. Each node is held to the bounds of a single op.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx import Node

from mhc_export.capture.observe import Tap, run_observed
from mhc_export.capture.result import Captured
from mhc_export.parity.bounds import judge
from mhc_export.parity.oracle import FP32_TOLERANCE, Oracle, Outcome, OutputCheck
from mhc_export.parity.site_checks import paired
from mhc_export.parity.ties import Choice, Following
from mhc_export.spec import DOMAIN, Slot, Spec
from mhc_export.tensors import TORCH_DTYPES, to_torch
from mhc_export.torch_internals.module_tables import outside_modes

_TOKENS = 32  # judged at a time, so that fp64 copies stay in the cache

Arrays = Mapping[str, np.ndarray]
Place = tuple[str, Slot]  # a site's node, and one of its inputs or outputs


@dataclass
class ShownSites:
    """The extra outputs in which a file shows the values of its mHC nodes."""

    captured: Captured
    names: dict[Place, str] = field(default_factory=dict)
    computed: list[Place] = field(default_factory=list)  # the inputs that standard ops compute

    def add_to(self, model: ir.Model, path: Path) -> None:
        """Add the outputs to `model`, whose standard ops have been widened."""
        for site, node in paired(self.captured, model, path):
            op = site.spec.op
            shown = list(zip(op.outputs, node.outputs, strict=True))
            for slot, value in zip(op.inputs, node.inputs, strict=True):
                assert value
                if value.const_value is None and not _comes_from_a_site(value):
                    shown.append((slot, _before_cast(value)))
                    self.computed.append((site.node, slot))
            for slot, value in shown:
                copy = ir.val(f"shown_{site.node}_{slot.value}", value.dtype)
                node.append(ir.node("Identity", [value], outputs=[copy]))
                model.graph.outputs.append(copy)
                self.names[site.node, slot] = str(copy.name)

    def run(
        self,
        arrays: Arrays,
        *inputs: Tensor,
        seen: Callable[[str, Mapping[Slot, Tensor]], None] = lambda *_: None,
        taps: Mapping[Node, Tap] | None = None,
    ) -> tuple[Tensor, ...]:
        """The captured graph's outputs, when each site gives what it gave in the file's `arrays`.

        `seen` is told each site's inputs.
        """

        def visit(
            node: Node, spec: Spec, given: Mapping[Slot, Tensor]
        ) -> dict[Slot, Tensor] | None:
            names = {slot: self.names.get((node.name, slot), "") for slot in spec.op.outputs}
            if not all(name in arrays for name in names.values()):
                return None
            seen(node.name, given)
            return {
                slot: to_torch(arrays[name]).to(torch.float32, copy=True)
                for slot, name in names.items()
            }

        return run_observed(self.captured.program, inputs, visit, taps)

    def judge(
        self, oracle: Oracle, inputs: Sequence[Tensor], arrays: Arrays, choices: Sequence[Choice]
    ) -> list[OutputCheck]:
        """A check for each output and each computed input of a site, and the worst site's own."""
        verdicts: dict[str, OutputCheck] = {}
        specs = {site.node: site.spec for site in self.captured.sites}

        def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
            reached: dict[Place, Tensor] = {}

            def seen(site: str, given: Mapping[Slot, Tensor]) -> None:
                slots = (slot for slot in given if (site, slot) in self.computed)
                reached.update({(site, slot): given[slot].clone() for slot in slots})
                if site not in verdicts:
                    with outside_modes():
                        verdicts[site] = self._verdict(site, specs[site], given, arrays)

            return *self.run(arrays, *tensors, seen=seen), *(reached[p] for p in self.computed)

        graph, outputs = oracle.graph, oracle.traced.output_names
        titles = (*outputs, *(title_of(place) for place in self.computed))
        got = [to_torch(arrays[n]) for n in (*outputs, *(self.names[p] for p in self.computed))]
        forced = replace(graph, traced=replace(graph.traced, forward=forward, output_names=titles))
        checks = forced.compare(inputs, got, choices)
        wrong = [check for check in verdicts.values() if check.outcome is not Outcome.PASSED]
        return checks + wrong[:1]

    def judge_graph(
        self, oracle: Oracle, inputs: Sequence[Tensor], choices: Sequence[Choice]
    ) -> list[OutputCheck]:
        """Compare the captured graph, on which `judge` relies, with the model's own code."""
        graph, following = oracle.graph, Following(choices, FP32_TOLERANCE)
        alone = replace(graph, traced=replace(graph.traced, forward=partial(self.run, {})))
        return oracle.judge(inputs, alone.expected(inputs, following=following), following.taken)

    def _verdict(
        self, site: str, spec: Spec, given: Mapping[Slot, Tensor], arrays: Arrays
    ) -> OutputCheck:
        """The node's worst output, over all tokens whose inputs are finite."""

        def value(slot: Slot) -> Tensor:
            name = self.names.get((site, slot))
            tensor = (to_torch(arrays[name]) if name else given[slot]).to(
                TORCH_DTYPES[spec.dtype(slot)]
            )
            return tensor if slot.is_parameter else tensor.reshape(-1, *spec.shape(slot))

        taken, gave = (
            {slot: value(slot) for slot in slots} for slots in (spec.op.inputs, spec.op.outputs)
        )
        sums = (
            t.flatten(1).sum(1, dtype=torch.float32) for s, t in taken.items() if not s.is_parameter
        )
        for tokens in torch.stack(list(sums)).isfinite().all(0).nonzero().flatten().split(_TOKENS):
            some = (
                {s: t if s.is_parameter else t[tokens] for s, t in each.items()}
                for each in (taken, gave)
            )
            worst = max(judge(spec, *some), key=lambda verdict: verdict.share)
            if not worst.passed:
                problem = f"is off in {worst.output} by {worst.share:.2g} × its bound"
                return OutputCheck(
                    site, Outcome.FAILED, worst.error, worst.error / worst.share, problem
                )
        return OutputCheck(site, Outcome.PASSED, 0, 0)


def title_of(place: Place) -> str:
    """What a report calls the input of a site."""
    return f"the input {place[1].value} of {place[0]}"


def _before_cast(value: ir.Value) -> ir.Value:
    """The fp32 value that was rounded for a 16-bit node."""
    cast = value.producer()
    source = cast.inputs[0] if cast and cast.op_type == "Cast" else None
    return source if source and source.dtype is ir.DataType.FLOAT else value


def _comes_from_a_site(value: ir.Value) -> bool:
    node = value.producer()
    if node and node.op_type == "Cast" and node.inputs[0]:
        return _comes_from_a_site(node.inputs[0])
    return bool(node and node.domain == DOMAIN)
