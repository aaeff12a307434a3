"""Runs each mHC node of an ONNX file alone, and judges it against the model's own site in fp64."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor
from torch.fx import Node

from mhc_export import reference
from mhc_export.capture.observe import run_observed
from mhc_export.capture.result import Captured, Site
from mhc_export.errors import InputError
from mhc_export.files import scratch_dir
from mhc_export.onnx import nodes, storage
from mhc_export.parity.bounds import Verdict, judge
from mhc_export.parity.cases import hard_cases, site_inputs
from mhc_export.parity.distance import worst_error
from mhc_export.parity.running import named_as
from mhc_export.parity.stored_weights import ROUNDING
from mhc_export.progress import step
from mhc_export.runtimes import Backend, open_runner
from mhc_export.spec import Slot, Spec
from mhc_export.tensors import to_numpy, to_torch

_REAL_TOKENS = 64  # the most that are judged at each site, spread over the example
_HARD_TOKENS = 19

Tensors = Mapping[Slot, Tensor]
RunSite = Callable[[Tensors], Tensors]


@dataclass(frozen=True)
class SiteCheck:
    """One site's worst result, over its real inputs and the hard cases."""

    node: str
    module: str
    op: str
    passed: bool
    case: str
    output: str
    error: float
    share: float  # of the bound; a bound this many times as large would just pass
    differences: tuple[str, ...] = ()  # attributes and weights that are not the model's

    def __str__(self) -> str:
        result = f"{self.output} is off by {self.error:.2g} on {self.case} inputs"
        parts = [*self.differences, f"{result}, {self.share:.2g} × its bound"]
        return f"{self.node} ({self.op} in {self.module or 'the model'}): {'; '.join(parts)}"


def real_inputs(captured: Captured, example: Sequence[Tensor]) -> dict[str, Tensors]:
    """Run `example`, and return each site's weights and activations by the name of its node.

    The activations have one axis of tokens.
    """
    found: dict[str, Tensors] = {}

    def keep(node: Node, spec: Spec, inputs: Tensors) -> None:
        found[node.name] = {
            slot: tensor if slot.is_parameter else _some(tensor.reshape(-1, *spec.shape(slot)))
            for slot, tensor in inputs.items()
        }
        if len(found) == len(captured.sites):
            raise _LastSite  # what follows may be as large as vocabulary × tokens

    if captured.sites:
        with step("Running the model"), suppress(_LastSite):
            run_observed(captured.program, [tensor.clone() for tensor in example], keep)
    return found


class _LastSite(Exception):
    """Stops the run of a model once every site has been seen."""


def _some(tokens: Tensor) -> Tensor:
    """Return at most `_REAL_TOKENS` tokens, evenly spaced."""
    return tokens[torch.linspace(0, len(tokens) - 1, min(len(tokens), _REAL_TOKENS)).long()]


def check_reference(captured: Captured, real: Mapping[str, Tensors]) -> list[SiteCheck]:
    """Check each site in PyTorch's own fp32 arithmetic, as a yardstick for the backends."""
    checker = _Checker(lambda spec: partial(reference.run, spec.op, spec.recipe))
    return [checker.check(site, real[site.node], site.spec, {}) for site in captured.sites]


def check_sites(
    captured: Captured,
    real: Mapping[str, Tensors],
    model: ir.Model,
    path: Path,
    backend: Backend = Backend.PORTABLE,
    library: Path | None = None,
    own_weights: bool = True,
) -> list[SiteCheck]:
    """Check each mHC node of `model`, which is the file at `path`.

    A node runs with the file's attributes and function body, and if `own_weights` with its weights.
    """
    checker = _Checker(partial(_open_site, model, path, backend, library))
    checks = []
    with step(f"Checking each site ({backend})", len(captured.sites)) as advance:
        for site, node in paired(captured, model, path):
            given = zip(site.spec.op.inputs, node.inputs, strict=True)
            stored = {
                slot: weight
                for slot, value in given
                if own_weights and slot.is_parameter and (weight := _constant(value)) is not None
            }
            checks.append(checker.check(site, real[site.node], nodes.spec_of(node), stored))
            advance(1)
    return checks


def paired(captured: Captured, model: ir.Model, path: Path) -> list[tuple[Site, ir.Node]]:
    """Pair each of the model's sites with its node in the file, unless that was inlined.

    Raises InputError if the file's nodes are not those of this model.
    """
    found = list(nodes.mhc_nodes(model))
    by_name = {node.name: node for node in found}
    pairs = [(site, by_name[site.node]) for site in captured.sites if site.node in by_name]
    if len(pairs) < len(found) == len(captured.sites):  # another tool has renamed them
        pairs = list(zip(captured.sites, found, strict=True))
    problems = [
        f"has {theirs.op.name} ({theirs.size}) at {site.node}, "
        f"where the model has {ours.op.name} ({ours.size})"
        for site, ours, theirs in ((site, site.spec, nodes.spec_of(node)) for site, node in pairs)
        if (ours.op, ours.size) != (theirs.op, theirs.size)
    ]
    if len(pairs) < len(found):
        problems = [f"has {len(found)} mHC nodes, but the model has {len(captured.sites)} sites"]
    if problems:
        raise InputError(f"{path}: {problems[0]}. Give the model that it was exported from.")
    return pairs


def _constant(value: ir.Value | None) -> Tensor | None:
    """Return the stored tensor behind `value`, after any casts that a converter to fp16 added."""
    if value and value.const_value is not None:
        return to_torch(value.const_value.numpy())
    cast = value and value.producer()
    if cast and cast.op_type == "Cast" and (stored := _constant(cast.inputs[0])) is not None:
        return stored.to(to_torch_dtype(ir.DataType(cast.attributes["to"].as_int())))
    return None


def _open_site(
    model: ir.Model, path: Path, backend: Backend, library: Path | None, spec: Spec
) -> RunSite:
    """Open a model of one node with the functions of `model`, and return a way to run it."""
    single = nodes.site_model(spec)
    single.opset_imports.update(model.opset_imports)
    single.functions.clear()
    single.functions.update(model.functions)
    with scratch_dir() as folder:
        site_path = folder / path.name
        storage.save(single, site_path)
        with named_as(site_path, path):
            runner = open_runner(site_path, backend, library)

    def run(inputs: Tensors) -> Tensors:
        outputs = runner.run({slot.value: to_numpy(tensor) for slot, tensor in inputs.items()})
        return {slot: to_torch(outputs[slot.value]) for slot in spec.op.outputs}

    return run


class _Checker:
    """Checks sites. Those that differ only in weights share a session and the hard cases."""

    def __init__(self, open_site: Callable[[Spec], RunSite]) -> None:
        self._open = open_site
        self._known: dict[tuple[Spec, Spec], tuple[RunSite, list[tuple[str, Verdict]]]] = {}

    def check(self, site: Site, real: Tensors, stored: Spec, weights: Tensors) -> SiteCheck:
        spec = site.spec
        if (spec, stored) not in self._known:
            run, hard = self._open(stored), []
            for case in hard_cases(spec):
                inputs = site_inputs(spec, _HARD_TOKENS, case, real)
                hard += [(case.name, verdict) for verdict in judge(spec, inputs, run(inputs))]
            self._known[spec, stored] = run, hard
        run, hard = self._known[spec, stored]
        results = [("real", verdict) for verdict in judge(spec, real, run({**real, **weights}))]
        case_name, worst = max(results + hard, key=lambda result: result[1].share)
        differences = tuple(_differences(spec, real, stored, weights))
        passed = worst.passed and not differences
        return SiteCheck(
            site.node,
            site.module,
            spec.op.name,
            passed,
            case_name,
            worst.output,
            worst.error,
            worst.share,
            differences,
        )


def _differences(spec: Spec, real: Tensors, stored: Spec, weights: Tensors) -> Iterator[str]:
    """Name each attribute and weight of the file's node that is not the model's.

    Some of these change the numbers by less than the bounds, and are faults all the same.
    """
    for name, value in spec.attributes.items():
        if np.float32(value) != np.float32(stored.attributes[name]):
            yield f"{name} is {stored.attributes[name]:g}, not the model's {value:g}"
    for slot, tensor in weights.items():
        if not torch.equal(tensor, real[slot]):
            rounded = worst_error(tensor, real[slot]) <= ROUNDING
            yield f"{slot.value} is not the model's" + ": it was rounded to 16 bits" * rounded
