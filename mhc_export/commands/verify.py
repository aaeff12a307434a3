"""`verify`: each mHC site alone against fp64, every stored weight, and then the whole model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from mhc_export.capture.result import Captured
from mhc_export.capture.rewrite import capture
from mhc_export.codegen.libraries import library_in, own_library
from mhc_export.commands.collector import building_graphs
from mhc_export.commands.export_target import fitted
from mhc_export.errors import InputError, UnavailableError
from mhc_export.files import user_path
from mhc_export.model_loader import Model, trace
from mhc_export.onnx import nodes, provenance, storage
from mhc_export.options import LoadOptions, Target
from mhc_export.parity import record
from mhc_export.parity.claims import claimed_sizes
from mhc_export.parity.comparison import Pair
from mhc_export.parity.site_checks import (
    SiteCheck,
    check_reference,
    check_sites,
    paired,
    real_inputs,
)
from mhc_export.parity.size_plan import VERIFY
from mhc_export.parity.stored_weights import WeightCheck, check_weights
from mhc_export.parity.whole import WholeCheck, check_whole
from mhc_export.runtimes import Backend
from mhc_export.sizes import contract
from mhc_export.spec import DType
from mhc_export.trace.programs import with_outputs_of

_DEFAULTS = LoadOptions()
_DROPPED = "The file's functions were dropped, so it runs only with a kernel library."


@dataclass(frozen=True)
class BackendCheck:
    """The results of a file's sites, and of the whole file, on one backend."""

    backend: Backend
    sites: tuple[SiteCheck, ...] = ()
    whole: WholeCheck | None = None
    skipped: str | None = None  # why a backend that was not asked for did not run


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` compared, and the first difference that it found."""

    passed: bool
    first_failing_site: str | None  # the name of its node
    failure: str | None
    pytorch: tuple[SiteCheck, ...]  # the reference maths in fp32, as a yardstick
    backends: tuple[BackendCheck, ...]
    weights: WeightCheck
    tolerance: float | None  # the user's
    example_origin: str  # of the real activations: "user", "file" or "random"
    notes: tuple[str, ...]


def verify(
    model: Model,
    path: Path | str,
    inputs: Any = None,
    options: LoadOptions = _DEFAULTS,
    backends: Sequence[Backend | str] = (),
    library: Path | str | None = None,
    tolerance: float | None = None,
) -> VerifyReport:
    """Check an ONNX file against the model that it was exported from.

    Args:
        model: A module, an `ExportedProgram`, a path or a hub id.
        path: The ONNX file.
        inputs: An example call, as for `export`.
        options: How to load and call the model. The file supplies its dtype, its cache and its
            named axes.
        backends: Where to run the file. By default, on the runtime that it was made for, or
            else on its portable bodies and the CPU kernels.
        library: A kernel library, or the folder that `kernels` wrote. By default the one that
            was exported with the file, or else a cached build.
        tolerance: The error to allow in the outputs and the weights of a file that was quantised
            or converted afterwards. By default, only what rounding explains.

    Returns:
        The report. A difference is given in its `passed` and `failure`, and is not raised.

    Raises:
        InputError: The model or the file cannot be read, or they do not belong together.
        UnavailableError: A backend that was asked for cannot run, or no comparison was possible.
    """
    path, asked = user_path(path), list(dict.fromkeys(map(Backend, backends)))
    library = user_path(library) if library else None
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise InputError(f"--tolerance {tolerance} is not a positive number.")
    if library and asked == [Backend.PORTABLE]:
        raise InputError(f"{library}: the portable backend takes no kernel library.")
    if library and not library.exists():
        raise InputError(f"{library}: does not exist. Build it with `mhc-export kernels`.")
    file = storage.load(path)
    target = provenance.target_of(file)
    asked = asked or [Backend(target.value)] if target else asked
    for backend in asked:
        provenance.require_runtime(file, path, backend)
    if library is None and asked != [Backend.PORTABLE]:
        library = own_library(file, path)
    recorded = provenance.read(file)
    if options.input_specs:
        recorded.pop("input_specs", None)
    with building_graphs():
        traced = trace(model, inputs, replace(options, **recorded))
    if _has_earlier_cache(file):
        from mhc_export.hf.kv_cache import with_real_new_tokens

        traced = with_real_new_tokens(traced)
    captured = capture(traced.program)
    kept = replace(captured, sites=tuple(site for site, _ in paired(captured, file, path)))
    if captured.sites and not kept.sites and (library or Backend.CPU in asked):
        raise InputError(
            f"{path}: its mHC nodes were inlined, so no kernel would run. "
            "Export it again, or verify it with no kernels."
        )
    dropped = any(node.op_identifier() not in file.functions for node in nodes.mhc_nodes(file))
    if dropped and Backend.PORTABLE in asked:
        raise InputError(f"{path}: {_DROPPED} Leave out --backend portable.")
    weights = check_weights(file, fitted(traced, captured, target)[0], captured, tolerance)
    traced = with_outputs_of(traced, [value.name for value in file.graph.outputs])
    real, valid = real_inputs(captured, traced.example), claimed_sizes(traced, file, path)

    def check(backend: Backend) -> BackendCheck:
        if dropped and backend is Backend.PORTABLE:
            return BackendCheck(backend, skipped="the file has no function bodies")
        kernels = _library(library, backend)
        try:
            sites = check_sites(captured, real, file, path, backend, kernels, tolerance is None)
            pair = Pair(traced, path, backend, kernels, tolerance)
            whole = check_whole(pair, captured, valid, VERIFY)
        except UnavailableError as error:
            if asked or library or dropped or backend is Backend.PORTABLE:
                raise
            return BackendCheck(backend, skipped=str(error))
        return BackendCheck(backend, tuple(sites), whole)

    checks = list(map(check, asked or [Backend.PORTABLE, *[Backend.CPU] * bool(kept.sites)]))
    site, failure = _first_failure(checks, weights)
    if not failure:
        _refuse_undecided(path, checks)
    return VerifyReport(
        passed=failure is None,
        first_failing_site=site,
        failure=failure,
        pytorch=tuple(check_reference(kept, real)),
        backends=tuple(checks),
        weights=weights,
        tolerance=tolerance,
        example_origin=traced.example_origin,
        notes=tuple(_notes(file, captured, kept, dropped, weights)),
    )


def _has_earlier_cache(file: ir.Model) -> bool:
    """Say whether the file has a cache, and is from before files stored a contract of sizes."""
    return bool(provenance.read(file).get("kv_cache")) and contract.KEY not in file.metadata_props


def _library(given: Path | None, backend: Backend) -> Path | None:
    if given is None or backend is Backend.PORTABLE:
        return None
    return library_in(given, Target(backend.value))


def _first_failure(
    checks: Sequence[BackendCheck], weights: WeightCheck
) -> tuple[str | None, str | None]:
    """Return the mHC node at or after the first difference, and an account of that difference."""
    ran = [check for check in checks if check.sites]
    for results in zip(*(check.sites for check in ran), strict=True):
        for check, site in zip(ran, results, strict=True):
            if not site.passed:
                return site.node, f"The first site that differs, on {check.backend}, is {site}"
    for check in checks:
        if check.whole and not (check.whole.passed or check.whole.skipped):
            culprit = check.whole.culprit
            parts = (f"The whole model differs on {check.backend}.", weights.failure, culprit)
            account = " ".join(str(part) for part in parts if part)
            return culprit.site if culprit else None, account
    return None, weights.failure


def _refuse_undecided(path: Path, checks: Sequence[BackendCheck]) -> None:
    """Raise UnavailableError if a backend ran, but its results could not be judged."""
    for check in checks:
        if check.whole and check.whole.skipped:
            title = f"{path}: could not be compared with PyTorch on {check.backend}."
            raise UnavailableError("\n".join([title, *check.whole.lines()[1:]]))


def _notes(
    file: ir.Model, captured: Captured, kept: Captured, dropped: bool, weights: WeightCheck
) -> Iterator[str]:
    if record.is_unchecked(file):
        yield "The file was exported with --no-check."
    if _has_earlier_cache(file):
        yield "An earlier release wrote this cache, so only its earlier tokens were given padding."
    if inlined := len(captured.sites) - len(kept.sites):
        yield (
            f"{inlined} of {len(captured.sites)} mHC nodes were inlined. They run as standard "
            "ops, which no kernel library takes over."
        )
    if dropped:
        yield _DROPPED
    if any(site.spec.size.dtype is not DType.FP32 for site in kept.sites):
        yield (
            "The kernels keep post and C in fp32. A model that rounds them to 16 bits before "
            "POST, as transformers does, is further from fp64 than they are."
        )
