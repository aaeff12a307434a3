"""`export`: capture, translate, guard, check, and only then publish."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from mhc_export.capture.result import Captured, near_miss_lines
from mhc_export.capture.rewrite import capture
from mhc_export.commands.export_report import ExportReport
from mhc_export.errors import InputError, MismatchError, UnavailableError
from mhc_export.failures import first_line
from mhc_export.files import keeping_inputs, output_file
from mhc_export.model_loader import Model, trace
from mhc_export.onnx import batch_record, inlining, provenance, ranges, storage
from mhc_export.onnx.convert import convert
from mhc_export.onnx.guards import add_guards
from mhc_export.onnx.limits import Limits, Point, doubtful, limits
from mhc_export.options import LoadOptions
from mhc_export.parity import record
from mhc_export.parity.comparison import Pair
from mhc_export.parity.site_checks import SiteCheck, Tensors, check_sites, real_inputs
from mhc_export.parity.whole import WholeCheck, check_whole, proven_by_graph
from mhc_export.progress import log
from mhc_export.runtimes import providers
from mhc_export.trace.tracing import Traced

_DEFAULTS = LoadOptions()
_UNCHECKED = WholeCheck(False, skipped="--no-check was given. Run `mhc-export verify` before use.")


@keeping_inputs()
def export(
    model: Model,
    inputs: Any,
    path: Path | str,
    options: LoadOptions = _DEFAULTS,
    strict: bool = False,
    *,
    check: bool = True,
    inline: bool = False,
) -> ExportReport:
    """Write a model as an ONNX file with its mHC as custom ops, if the file matches PyTorch.

    Args:
        model: A module, an `ExportedProgram`, a path or a hub id. It is never changed.
        inputs: An example call: a tensor, a tuple or a dict of keywords. With None it is taken
            from the model's file, or inferred.
        path: The file to write, or a folder for it. An earlier file is replaced only on success.
        options: How to load and call the model.
        strict: Make it an error if anything that resembles mHC is not captured.
        check: With False the file is written without a comparison, and records that.
        inline: Write standard ops only, for runtimes that have no functions. Kernel libraries
            then have nothing to take over.

    Returns:
        What was written, the sizes that it takes, and the results of its checks.

    Raises:
        InputError: The model cannot be loaded, traced or translated, or `path` cannot be written.
        MismatchError: The file differs from PyTorch.
        UnavailableError: The file could not be compared with PyTorch, or a package is missing.
    """
    path = output_file(path, model, ".onnx")
    source = str(model) if isinstance(model, Path | str) else type(model).__name__
    traced = trace(model, inputs, options)
    try:
        captured = capture(traced.program)
        if strict and captured.near_misses:
            lines = "\n".join(near_miss_lines(captured.near_misses))
            raise InputError(f"--strict: {lines}\nChange that code, or export without --strict.")
        onnx_model, conditions = convert(traced, captured)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    provenance.write(onnx_model, options)

    # The file takes these sizes, which its trace does not cover, if they turn out to be right.
    added = doubtful(traced.ranges, conditions)
    if not check:
        added = proven_by_graph(traced, limits(traced.ranges, conditions, added), added)
    job = _Job(traced, captured, onnx_model, path, check, inline)
    while True:
        try:
            return job.publish(limits(traced.ranges, conditions, added))
        except _Unproven as error:
            added = [point for point in added if point not in error.points]


class _Unproven(Exception):
    """The file was not shown to be right at these sizes, which its trace does not cover."""

    def __init__(self, points: Collection[Point]) -> None:
        self.points = points


@dataclass
class _Job:
    traced: Traced
    captured: Captured
    model: ir.Model  # without guards
    path: Path
    check: bool
    inline: bool
    real: Mapping[str, Tensors] | None = None  # each site's inputs for the example, once known

    def publish(self, valid: Limits) -> ExportReport:
        """Write a draft that takes the `valid` sizes, check it, and move it into place."""
        model = self.model.clone()
        guarded = add_guards(model, valid)
        ranges.write(model, valid.ranges)
        if self.inline:
            inlining.inline(model)
        with storage.staged(model, self.path) as draft:
            self._refuse_invalid(draft)
            whole, sites = self._compare(draft) if self.check else (_UNCHECKED, [])
            record.append(draft, whole.longest if self.check else None)
            batch_record.append(draft, model, whole.independent_rows)
            loadings = providers.loadable(draft)
        if broken := valid.conditions.broken_by(self.traced.sizes):
            log.warning("The file refuses the example's own sizes, which break %s.", broken[0])
        return ExportReport(
            path=self.path,
            data_files=tuple(storage.data_files(self.path)),
            sites=self.captured.sites,
            inlined=self.inline,
            near_misses=self.captured.near_misses,
            standard_nodes=sum(not node.domain for node in model.graph),
            ranges=valid.ranges,
            conditions=tuple(guarded),
            whole=whole,
            site_checks=tuple(sites),
            providers=loadings,
        )

    def _refuse_invalid(self, draft: Path) -> None:
        try:
            onnx.checker.check_model(draft, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise InputError(
                f"{self.path}: was not written, as the model has no valid ONNX form: "
                f"{first_line(error)}. Rewrite that step with other ops."
            ) from error

    def _compare(self, draft: Path) -> tuple[WholeCheck, list[SiteCheck]]:
        """The checks of a draft that has passed them all."""
        self.real = self.real or real_inputs(self.captured, self.traced.example)
        file = storage.load(draft)
        try:
            sites = check_sites(
                self.captured, self.real, self.model if self.inline else file, draft
            )
            whole = check_whole(Pair(self.traced, draft), self.captured, model=file)
        except (InputError, UnavailableError) as error:
            raise self._not_compared(str(error).replace(str(draft), "It")) from error
        if whole.unproven:
            raise _Unproven(whole.unproven)
        wrong = [str(site) for site in sites if not site.passed]
        if wrong or not (whole.passed or whole.skipped):
            title = f"{self.path}: was not written, as it differs from PyTorch."
            raise MismatchError("\n".join([title, *whole.lines(), *wrong]))
        if whole.skipped:
            raise self._not_compared("\n".join(whole.lines()))
        return whole, sites

    def _not_compared(self, reason: str) -> UnavailableError:
        return UnavailableError(
            f"{self.path}: was not written, as it could not be compared with PyTorch.\n{reason}\n"
            "To write it all the same, add --no-check."
        )
