"""Compares an ONNX file on a backend with the PyTorch model, at several input sizes."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
from onnx_ir.tensor_adapters import to_torch_dtype
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from mhc_export.errors import InputError, UnavailableError
from mhc_export.failures import describe
from mhc_export.onnx import precision, ranges, storage
from mhc_export.onnx.limits import Point
from mhc_export.onnx.streaming import stream_weights
from mhc_export.parity.oracle import Oracle, Outcome, OutputCheck
from mhc_export.parity.probes import Sizes, probe_sizes
from mhc_export.progress import step
from mhc_export.runtimes import Backend, Runner, open_runner
from mhc_export.tensors import to_numpy, to_torch
from mhc_export.trace.tracing import Traced

_DRAWS = 3  # of inputs for one size, while ties leave the comparison undecided


@dataclass(frozen=True)
class Run:
    """The comparison at one set of sizes."""

    sizes: Mapping[str, int]
    outcome: Outcome
    outputs: tuple[OutputCheck, ...] = ()
    problem: str | None = None  # why there are no outputs to compare

    def __str__(self) -> str:
        sizes = " ".join(f"{axis}={size}" for axis, size in self.sizes.items()) or "fixed sizes"
        detail = self.problem or max(self.outputs, key=lambda o: (not o.passed, o.error))
        return f"{sizes}: {self.outcome}, {detail}"


@dataclass(frozen=True)
class WholeCheck:
    passed: bool  # nothing differed or crashed; see also `skipped`
    skipped: str | None = None  # why nothing was compared
    widened: bool = False  # the 16-bit standard ops ran in fp32
    runs: tuple[Run, ...] = ()

    def lines(self) -> list[str]:
        outcome = "passed" if self.passed else "FAILED"
        if self.skipped:
            outcome = f"skipped: {self.skipped}"
        title = f"Whole model against PyTorch: {outcome}"
        if self.widened:
            title += " (standard ops widened to fp32, as the CPU provider lacks 16-bit ones)"
        return [title, *(f"  {run}" for run in self.runs)]


def check_whole(
    traced: Traced,
    path: Path,
    backend: Backend = Backend.PORTABLE,
    library: Path | None = None,
    added: Sequence[Point] | None = None,
) -> WholeCheck:
    """Run the file at `path` and the model's own eager code on the same inputs.

    `added` holds the sizes beyond the trace that the file accepts, where that is known.
    """
    model = storage.load(path)
    _check_interface(traced, model, path)
    narrow = {to_torch_dtype(dtype) for dtype in precision.narrow_types(model)}
    all_sizes = probe_sizes(traced, ranges.read(model), added)
    with step("Checking against PyTorch", len(all_sizes)) as advance, ExitStack() as stack:
        try:
            runner, widened = _open(model, path, backend, library, stack)
        except UnavailableError as error:
            if not _lacks_kernel(error):
                raise
            return WholeCheck(True, f"ONNX Runtime lacks a kernel: {error.__cause__}")
        rounds = bool(narrow) and (backend is not Backend.PORTABLE or bool(traced.converted))
        oracle, runs = Oracle(traced, narrow, rounds), []
        for sizes in all_sizes:
            runs.append(_compare(traced, runner, oracle, sizes, widened))
            advance(1)
    outcomes = {run.outcome for run in runs}
    decided = outcomes & {Outcome.PASSED, Outcome.FAILED}
    skipped = None if decided else "no size gave a result to compare"
    return WholeCheck(Outcome.FAILED not in outcomes, skipped, widened, tuple(runs))


def _check_interface(traced: Traced, model: ir.Model, path: Path) -> None:
    for kind, values, names in (
        ("inputs", model.graph.inputs, traced.input_names),
        ("outputs", model.graph.outputs, traced.output_names),
    ):
        if (found := [value.name for value in values]) != list(names):
            raise InputError(
                f"{path}: has the {kind} {found}, but the model has {list(names)}. "
                "Give the model and the options that it was exported with."
            )


def _open(
    model: ir.Model, path: Path, backend: Backend, library: Path | None, stack: ExitStack
) -> tuple[Runner, bool]:
    """A runner, and whether `model` had to be widened for it."""
    on_cpu = backend in (Backend.PORTABLE, Backend.CPU)
    lean = storage.weight_bytes(model) > storage.INLINE_LIMIT
    # The CPU provider has no bf16 arithmetic, and computes most of fp16 in fp32 anyway.
    widened = on_cpu and bool(precision.narrow_types(model))
    if on_cpu and lean:
        stream_weights(model)
    if widened:
        precision.widen(model, keep_mhc=backend is Backend.CPU)
    if widened or (on_cpu and lean):
        path = stack.enter_context(storage.variant(model, path))
    return open_runner(path, backend, library, lean=lean), widened


def _lacks_kernel(error: UnavailableError) -> bool:
    return isinstance(error.__cause__, NoKernel)


def _compare(traced: Traced, runner: Runner, oracle: Oracle, sizes: Sizes, widened: bool) -> Run:
    for seed in range(_DRAWS):
        given = seed == 0 and sizes == traced.sizes
        inputs = traced.example if given else traced.sample(sizes, seed)
        try:
            expected = oracle.expected(inputs)
        except Exception as error:  # the user's code
            return Run(sizes, Outcome.UNDECIDED, problem=f"PyTorch fails: {describe(error)}")
        feeds = (t.float() if widened and t.dtype in oracle.narrow else t for t in inputs)
        try:
            results = runner.run(dict(zip(traced.input_names, map(to_numpy, feeds), strict=True)))
        except InputError as error:
            outcome = Outcome.UNDECIDED if ranges.MARK in str(error) else Outcome.FAILED
            return Run(sizes, outcome, problem=str(error).partition(": ")[2])
        outcome, outputs = oracle.judge(inputs, expected, [to_torch(r) for r in results.values()])
        # With few rows, one changed route is most of the output. A fault shows in every draw.
        if outcome is Outcome.PASSED or (outcome is Outcome.FAILED and not oracle.rounds):
            break
    return Run(sizes, outcome, outputs)
