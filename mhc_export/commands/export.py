"""`export`: capture, translate, guard, check, and only then publish."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from mhc_export.capture.finite import refuse_non_finite
from mhc_export.capture.result import Captured, near_miss_lines
from mhc_export.capture.rewrite import capture
from mhc_export.commands.export_report import ExportReport
from mhc_export.errors import InputError, MismatchError
from mhc_export.failures import first_line, quiet
from mhc_export.loading import Model, trace
from mhc_export.onnx import cleanup, provenance, ranges, storage
from mhc_export.onnx.conditions import Conditions, conditions_of
from mhc_export.onnx.guards import add_guards
from mhc_export.onnx.limits import Point, doubtful, limits
from mhc_export.onnx.nodes import add_functions
from mhc_export.onnx.translate import translate
from mhc_export.options import LoadOptions
from mhc_export.parity.oracle import Outcome
from mhc_export.parity.site_checks import SiteCheck, check_sites, real_inputs
from mhc_export.parity.whole import WholeCheck, check_whole
from mhc_export.progress import log, step
from mhc_export.runtimes import Backend
from mhc_export.spec import DType
from mhc_export.trace.tracing import Traced

_DEFAULTS = LoadOptions()


def export(
    model: Model,
    inputs: Any,
    path: Path | str,
    options: LoadOptions = _DEFAULTS,
    strict: bool = False,
) -> ExportReport:
    """Write `model` to `path` with its mHC as custom ops, if the result matches PyTorch.

    `inputs` is an example call, or None to take it from the file or infer it. With `strict`,
    anything that resembles mHC and is not captured is an error.
    """
    path = Path(path)
    source = str(model) if isinstance(model, Path | str) else type(model).__name__
    storage.check_target(path)
    if isinstance(model, Path | str) and path.resolve() == Path(model).resolve():
        raise InputError(f"{path}: is the model itself. Give another name for the output.")
    traced = trace(model, inputs, options)
    try:
        captured = capture(traced.program)
        refuse_non_finite(captured)
        if strict and captured.near_misses:
            lines = "\n".join(near_miss_lines(captured.near_misses))
            raise InputError(f"--strict: {lines}\nChange that code, or export without --strict.")
        onnx_model, conditions = _convert(traced, captured)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    provenance.write(onnx_model, options)

    added = doubtful(traced.ranges, conditions)
    while True:
        try:
            return _publish(onnx_model.clone(), path, traced, captured, conditions, added)
        except _Unproven as error:
            added = [point for point in added if point not in error.points]


class _Unproven(Exception):
    """The file was not shown to be right at these sizes, which its trace does not cover."""

    def __init__(self, points: Collection[Point]) -> None:
        self.points = points


def _convert(traced: Traced, captured: Captured) -> tuple[ir.Model, Conditions]:
    with step("Translating to ONNX"):
        model = translate(captured, traced.translations)
        with quiet():
            cleanup.simplify(model)
        conditions = conditions_of(traced)
        cleanup.name(model, traced.input_names, traced.output_names, conditions.axis_names)
        for value, axes in zip(model.graph.inputs, traced.axes, strict=True):
            value.shape = ir.Shape([*axes, *(value.shape or ())[len(axes) :]])
        add_functions(model)
    return model, conditions


def _publish(
    model: ir.Model,
    path: Path,
    traced: Traced,
    captured: Captured,
    conditions: Conditions,
    added: Sequence[Point],
) -> ExportReport:
    valid = limits(traced.ranges, conditions, added)
    guarded = add_guards(model, valid)
    ranges.write(model, valid.ranges)
    with storage.staged(model, path) as draft:
        try:
            onnx.checker.check_model(draft, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise InputError(
                f"{path}: was not written, as the model has no valid ONNX form: "
                f"{first_line(error)}. Rewrite that step with other ops."
            ) from error
        whole = check_whole(traced, draft, added=added)
        if unproven := _unproven(added, whole):
            raise _Unproven(unproven)
        sites = _check_sites(traced, captured, draft, whole)
        if not whole.passed or not all(site.passed for site in sites):
            lines = [*whole.lines(), *(str(site) for site in sites if not site.passed)]
            raise MismatchError(
                "\n".join([f"{path}: was not written, as it differs from PyTorch.", *lines])
            )
    if broken := valid.conditions.broken_by(traced.sizes):
        log.warning("The file refuses the example's own sizes, which break %s.", broken[0])
    return ExportReport(
        path=path,
        data_files=tuple(storage.data_files(path)),
        sites=captured.sites,
        near_misses=captured.near_misses,
        standard_nodes=len(model.graph) - len(captured.sites),
        ranges=valid.ranges,
        conditions=tuple(guarded),
        whole=whole,
        site_checks=tuple(sites),
    )


def _unproven(added: Sequence[Point], whole: WholeCheck) -> Collection[Point]:
    """The added sizes to give up. None if the file is wrong at other sizes too."""
    runs = [([p for p in added if p in run.sizes.items()], run.outcome) for run in whole.runs]
    if failed := [points for points, outcome in runs if outcome is Outcome.FAILED]:
        return min(failed, key=len)[-1:]
    return set(added).difference(*(points for points, outcome in runs if outcome is Outcome.PASSED))


def _check_sites(
    traced: Traced, captured: Captured, draft: Path, whole: WholeCheck
) -> list[SiteCheck]:
    """A whole model that passed in fp32 has covered its sites."""
    narrow = any(site.spec.size.dtype is not DType.FP32 for site in captured.sites)
    if not captured.sites or (whole.passed and not whole.skipped and not narrow):
        return []
    return check_sites(captured, real_inputs(captured, traced.example), draft, Backend.PORTABLE)
