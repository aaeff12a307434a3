"""Reads the sites of a captured program."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mhc_export import reference
from mhc_export.capture.observe import Tap, run_observed
from mhc_export.capture.result import Captured
from mhc_export.diagnosis.readings import UNCHANGED, Change, Names, Reader, SiteReading, read_mhc
from mhc_export.diagnosis.static_sites import StaticSites
from mhc_export.nn.static import FusionGate, StreamNorm
from mhc_export.spec import Kind, Mix, Op, Slot, Spec


class GraphRunner:
    """Runs a captured program, and shows the streams and gates at each of its sites."""

    def __init__(self, captured: Captured) -> None:
        self.program = program = captured.program
        self._modules = {site.node: site.module for site in captured.sites}
        self._stored = {**program.state_dict, **program.constants}
        self._blocks = list(self._calls_of(StreamNorm))
        self._fusions = list(self._calls_of(FusionGate))

    def __call__(
        self, inputs: Sequence[Tensor], read: Reader | None = None, change: Change = UNCHANGED
    ) -> tuple[Tensor, ...]:
        run = _Pass(self._modules, read, change)
        taps: dict[Node, Tap] = {}
        for path, nodes in self._blocks:
            matrix = self._stored.get(f"{path}.matrix".lstrip("."))
            taps[nodes[-1]] = partial(run.static.block, path, matrix)
        for path, nodes in self._fusions:
            streams = next(n for node in nodes for n in node.all_input_nodes if _is_data(n))
            taps[streams] = partial(run.fusion, path, taps.get(streams))
            taps[nodes[-1]] = run.static.fusion_gate
        # A model may write to its inputs.
        return run_observed(self.program, [tensor.clone() for tensor in inputs], run.op, taps)

    def _calls_of(self, cls: type) -> Iterator[tuple[str, list[Node]]]:
        """Yield the parent's path and the tensor nodes of each call of a module of this class."""
        wanted = f"{cls.__module__}.{cls.__name__}"

        def path_in(node: Node) -> str | None:
            stack = (node.meta.get("nn_module_stack") or {}).values()
            return next((path for path, kind in stack if kind == wanted), None)

        for path, nodes in groupby(filter(_is_data, self.program.graph.nodes), path_in):
            if path is not None:
                yield path.rpartition(".")[0], list(nodes)


def _is_data(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


class _Pass:
    """One forward pass. Boundaries are run as their two halves, to get at the streams between."""

    def __init__(self, modules: Mapping[str, str], read: Reader | None, change: Change) -> None:
        self.modules, self.read, self.change, self.names = modules, read, change, Names()
        # Streams that a lone PRE read, and what they were changed to. Their POST reads them too.
        self.swap: tuple[Tensor, Tensor] | None = None
        self.static = StaticSites(read, change, self.names)

    def op(self, node: Node, spec: Spec, inputs: dict[Slot, Tensor]) -> dict[Slot, Tensor]:
        op, recipe = spec.op, self.change.recipe(spec.recipe)
        name = self.names.next(self.modules[node.name] or node.name)
        streams = reference.input_streams(op, inputs)
        if op.has_post:
            post = Op(Kind.POST, Mix.DEEPSEEK if op.has_comb else Mix.IDENTITY)
            given = {slot: inputs[slot] for slot in post.inputs}
            given[Slot.RESIDUAL] = self._swapped(streams)
            streams = reference.run(post, recipe, given)[Slot.RESIDUAL_OUT]
        changed = self.change.streams(name, streams)
        if not op.has_post and changed is not streams:
            self.swap = streams, changed
        outputs = {Slot.RESIDUAL_OUT: changed.contiguous()} if op.has_post else {}
        if op.kind is not Kind.POST:
            second = replace(op, kind=Kind.PRE, equal=False)
            if op.has_head:
                second = Op(Kind.HEAD, gate=op.gate, norm=op.norm, program=op.program)
            given = {slot: inputs[slot] for slot in second.inputs} | {Slot.RESIDUAL: changed}
            outputs |= {s: t.contiguous() for s, t in reference.run(second, recipe, given).items()}
        if self.read:
            self.read(read_mhc(SiteReading(name, op.name, streams), op, recipe, inputs | outputs))
        return outputs

    def _swapped(self, streams: Tensor) -> Tensor:
        """Return the ablated streams if `streams` are those that the last lone PRE read.

        They are matched by value, since views and casts may lie between the two ops.
        """
        if self.swap and self.swap[0].numel() == streams.numel():
            old, new = (tensor.reshape(streams.shape).to(streams.dtype) for tensor in self.swap)
            if torch.equal(old, streams):
                self.swap = None
                return new
        return streams

    def fusion(self, path: str, earlier: Callable[[Any], Tensor] | None, streams: Tensor) -> Tensor:
        """Tap a fusion's input, after any `earlier` tap that the node has as a block's output."""
        return self.static.fusion(path, earlier(streams) if earlier else streams)
