"""Finds the op at which a file that has failed its check first departs from the model.

A file's values are named after the nodes of the captured graph. Both run again, and a sample of
each value is compared.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx import Node

from mhc_export.capture.match import module_of
from mhc_export.capture.observe import run_observed
from mhc_export.capture.result import Captured, source_of
from mhc_export.onnx.builder import Builder
from mhc_export.ops import OP_OF_TARGET
from mhc_export.parity.comparison import Pair, Run, graph_agrees, inputs_at
from mhc_export.parity.distance import worst_error
from mhc_export.parity.ties import Following
from mhc_export.progress import log
from mhc_export.tensors import to_torch

_SAMPLE = 8192  # the most elements of a value that are compared


@dataclass(frozen=True)
class Culprit:
    """The first op whose result differs. `node` is None if the file equals the traced graph."""

    node: str | None
    op: str = ""
    module: str = ""
    source: str = ""  # "file:line: code", where the graph records it
    site: str | None = None  # the first mHC node from there on
    fused: bool = False  # the file is right while its values are watched, which stops fusions

    def __str__(self) -> str:
        if self.fused:
            return (
                "The file is right when its nodes run one by one, so ONNX Runtime's optimiser, or "
                "the backend's own, fuses some of them wrongly. Your model is not at fault."
            )
        if self.node is None:
            return (
                "The file equals the traced graph, so at these sizes the model's code does "
                "something that the trace does not. Export with an example of these sizes."
            )
        text = (
            f"The first op that differs is {self.node} ({self.op} in {self.module or 'the model'})"
        )
        return f"{text}\n  at {self.source}" if self.source else f"{text}."


def find_culprit(pair: Pair, captured: Captured, run: Run, words: int | None) -> Culprit | None:
    """Find the op at which the failure of `run` starts. Return None if that is not possible."""
    if run.worst is None:
        return None
    try:
        return _find(pair, captured, run, words)
    except Exception:  # the failure itself must still be reported
        log.debug("The first op that differs was not found.", exc_info=True)
        return None


def _find(pair: Pair, captured: Captured, run: Run, words: int | None) -> Culprit | None:
    assert run.worst
    graph, samples = captured.program.graph, dict[Node, str]()
    sites = {node.name: node for node in graph.nodes if node.target in OP_OF_TARGET}
    if run.worst.name in sites:
        return _culprit(sites[run.worst.name], run.worst.name)
    inputs, errors = inputs_at(pair.traced, run.sizes), dict[Node, float]()

    def compare(node: Node, value: Any) -> Any:
        if isinstance(value, Tensor | int | float) and not torch.as_tensor(value).is_complex():
            flat = torch.as_tensor(value).flatten()
            sample = flat[:: len(flat) // _SAMPLE * 2 + 1].float()
            errors[node] = worst_error(to_torch(file.arrays[samples[node]]), sample)
        return value

    def add_samples(model: ir.Model) -> None:
        samples.update(_show_samples(model, list(graph.nodes)))

    with pair.opened(words=words, edit=add_samples) as comparison:
        file = comparison.results(inputs)
    following = Following(file.choices, run.worst.tolerance)
    with comparison.oracle.graph.computing(torch.float32, following) as widen:
        taps = {node: partial(compare, node) for node in samples}
        given = [widen(tensor).clone() for tensor in inputs]
        outputs = run_observed(captured.program, given, lambda *_: None, taps)

    results = graph.output_node().args[0][-len(outputs) :]  # type: ignore[index]
    pairs = zip(results, map(worst_error, file.outputs, outputs), strict=True)
    wrong = {node: error for node, error in pairs if error > run.worst.tolerance}
    if not wrong:
        return Culprit(None, fused=graph_agrees(pair.traced, run.sizes))
    # Halfway, in digits, between what rounding explains and what was seen.
    threshold = math.sqrt(run.worst.tolerance * max(min(run.worst.error, 1), run.worst.tolerance))
    differing = _differing(list(wrong), errors | dict.fromkeys(wrong, math.inf), threshold)
    later = list(graph.nodes)
    later = later[min(map(later.index, differing)) :]
    node = later[0]
    if node.op == "call_function" and node.target.__name__ == "getitem":
        later.insert(0, node := node.all_input_nodes[0])
    return _culprit(node, next((n.name for n in later if n.name in sites), None))


def _culprit(node: Node, site: str | None) -> Culprit:
    return Culprit(node.name, str(node.target), module_of(node), source_of(node), site)


def _differing(outputs: list[Node], errors: dict[Node, float], threshold: float) -> set[Node]:
    """Walk back from the wrong `outputs`, and return the nodes that differ.

    The walk passes through nodes that differ, and through those that the file has no value for.
    """
    seen, waiting = set(outputs), outputs
    while waiting:
        for source in waiting.pop().all_input_nodes:
            if source not in seen and errors.get(source, math.inf) > threshold:
                seen.add(source)
                waiting.append(source)
    return seen & errors.keys()


def _show_samples(model: ir.Model, nodes: Sequence[Node]) -> dict[Node, str]:
    """Add an output that samples each value which is named after a node. Return their names."""
    values = {value.name: value for node in model.graph for value in node.outputs}
    sites = {node.name: node.outputs for node in model.graph if node.domain}
    samples = {}
    for node in nodes:
        value = values.get(node.name)
        if len(sites.get(node.name, ())) == 1:
            (value,) = sites[node.name]
        elif node.name.startswith("getitem") and node.all_input_nodes[0].name in sites:
            value = sites[node.all_input_nodes[0].name][node.args[1]]  # type: ignore[index]
        if node.op != "call_function" or not (value and isinstance(value.type, ir.TensorType)):
            continue
        b = Builder(f"sample_{node.name}_")
        flat = b.Reshape(b.Cast(value, to=ir.DataType.FLOAT), b.ints(-1))
        count = b.Shape(flat)
        step = b.Add(b.Mul(b.Div(count, b.ints(_SAMPLE)), b.ints(2)), b.ints(1))
        sample = b.Slice(flat, b.ints(0), count, b.ints(0), step)
        sample.type = ir.TensorType(ir.DataType.FLOAT)
        model.graph.insert_after(value.producer(), b.nodes)  # type: ignore[arg-type]
        model.graph.outputs.append(sample)
        samples[node] = str(sample.name)
    return samples
