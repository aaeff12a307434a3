"""`verify`: each mHC site alone against fp64, then the whole model against PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mhc_export.capture.result import Captured
from mhc_export.capture.rewrite import capture
from mhc_export.codegen.libraries import library_in
from mhc_export.codegen.plan import Target
from mhc_export.errors import InputError, UnavailableError
from mhc_export.loading import Model, trace
from mhc_export.onnx import provenance, storage
from mhc_export.options import LoadOptions
from mhc_export.parity.drift import first_drift
from mhc_export.parity.site_checks import (
    SiteCheck,
    Tensors,
    check_reference,
    check_sites,
    real_inputs,
)
from mhc_export.parity.whole import WholeCheck, check_whole
from mhc_export.runtimes import Backend
from mhc_export.spec import DType
from mhc_export.trace.tracing import Traced

_DEFAULTS = LoadOptions()
_ROUNDING_NOTE = (
    "The kernels keep post and C in fp32. A model that rounds them to 16 bits before POST, as "
    "transformers does, is further from fp64 than they are."
)


@dataclass(frozen=True)
class BackendCheck:
    backend: Backend
    sites: tuple[SiteCheck, ...] = ()
    whole: WholeCheck | None = None
    skipped: str | None = None  # why a backend that was not asked for did not run


@dataclass(frozen=True)
class VerifyReport:
    passed: bool
    first_failing_site: str | None  # the name of its node
    failure: str | None
    pytorch: tuple[SiteCheck, ...]  # the reference maths in fp32, as a yardstick
    backends: tuple[BackendCheck, ...]
    example_origin: str  # of the real activations: "user", "file" or "random"
    notes: tuple[str, ...]


def verify(
    model: Model,
    path: Path | str,
    inputs: Any = None,
    options: LoadOptions = _DEFAULTS,
    backends: Sequence[Backend | str] = (),
    library: Path | str | None = None,
) -> VerifyReport:
    """Check the ONNX file at `path` against `model`. A difference is reported, not raised.

    With no `backends`, the portable bodies and the CPU kernels are checked. `library` is a kernel
    library, or the folder that `kernels` wrote; without it the cached build is used.
    """
    path, asked = Path(path), list(dict.fromkeys(map(Backend, backends)))
    if library and asked == [Backend.PORTABLE]:
        raise InputError(f"{library}: the portable backend takes no kernel library.")
    if library and not Path(library).exists():
        raise InputError(f"{library}: does not exist. Build it with `mhc-export kernels`.")
    options = replace(options, **provenance.read(storage.load(path)))
    traced = trace(model, inputs, options)
    captured = capture(traced.program)
    real = real_inputs(captured, traced.example)

    checks = []
    for backend in asked or [Backend.PORTABLE, *[Backend.CPU] * bool(captured.sites)]:
        try:
            checks.append(_check(traced, captured, real, path, backend, _library(library, backend)))
        except UnavailableError as error:
            if asked or library or backend is Backend.PORTABLE:
                raise
            checks.append(BackendCheck(backend, skipped=str(error)))
    site, failure = _first_failure(traced, captured, path, checks)
    narrow = any(site.spec.size.dtype is not DType.FP32 for site in captured.sites)
    return VerifyReport(
        passed=failure is None,
        first_failing_site=site,
        failure=failure,
        pytorch=tuple(check_reference(captured, real)),
        backends=tuple(checks),
        example_origin=traced.example_origin,
        notes=(_ROUNDING_NOTE,) * narrow,
    )


def _library(given: Path | str | None, backend: Backend) -> Path | None:
    if given is None or backend is Backend.PORTABLE:
        return None
    return library_in(Path(given), Target(backend.value))


def _check(
    traced: Traced,
    captured: Captured,
    real: Mapping[str, Tensors],
    path: Path,
    backend: Backend,
    library: Path | None,
) -> BackendCheck:
    sites = check_sites(captured, real, path, backend, library)
    return BackendCheck(backend, tuple(sites), check_whole(traced, path, backend, library))


def _first_failure(
    traced: Traced, captured: Captured, path: Path, checks: Sequence[BackendCheck]
) -> tuple[str | None, str | None]:
    for index in range(len(captured.sites)):
        for check in checks:
            if check.sites and not (site := check.sites[index]).passed:
                return site.node, f"The first site that differs, on {check.backend}, is {site}"
    for check in checks:
        if check.whole and not check.whole.passed:
            failure = f"The whole model differs on {check.backend}."
            if drift := captured.sites and first_drift(traced, captured, path):
                return drift[0], f"{failure} The first site that differs is {': '.join(drift)}."
            return None, failure
    return None, None
