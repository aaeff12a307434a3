"""`inspect`: what is captured in a model, and why a look-alike is not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mhc_export.capture.result import NearMiss, Site
from mhc_export.capture.rewrite import capture
from mhc_export.gates.program import Code, Program
from mhc_export.model_loader import Model, trace
from mhc_export.options import LoadOptions
from mhc_export.spec import DType

_DEFAULTS = LoadOptions()


@dataclass(frozen=True)
class SiteSummary:
    """One op of the captured model."""

    node: str
    module: str
    op: str
    m: int
    h: int
    dtype: DType
    stages: tuple[str, ...]  # what is fused into this one node
    recipe: Mapping[str, float | int]
    program: str = ""  # what a generated op's gates are made from, in words


@dataclass(frozen=True)
class InspectReport:
    """What `inspect` found."""

    sites: tuple[SiteSummary, ...]
    near_misses: tuple[NearMiss, ...]


def inspect(model: Model, inputs: Any = None, options: LoadOptions = _DEFAULTS) -> InspectReport:
    """Trace and capture `model` as `export` would, and write nothing.

    `model`, `inputs` and `options` are those of `export`. Raises InputError if the model cannot be
    loaded or traced, or if a weight of a site holds NaN or infinite values.
    """
    captured = capture(trace(model, inputs, options, for_export=False).program)
    return InspectReport(tuple(map(_summary, captured.sites)), captured.near_misses)


def _summary(site: Site) -> SiteSummary:
    op, size = site.spec.op, site.spec.size
    present = {
        "equal streams": op.equal,
        "POST": op.has_post,
        "PRE": op.has_pre,
        "HEAD": op.has_head,
        "RMSNorm": op.norm,
    }
    stages = tuple(stage for stage, fused in present.items() if fused)
    gates = site.spec.attributes, _described(op.program) if op.program else ""
    return SiteSummary(site.node, site.module, op.name, size.m, size.h, size.dtype, stages, *gates)


def _described(program: Program) -> str:
    """Say in words what a gate program reads, and how long it is."""
    codes = {step.code for step in program.steps}
    if codes.isdisjoint((Code.PRODUCTS, Code.SQUARES)):
        return "static gates"
    parts = [f"{program.rows} rows"]
    if Code.SQUARES in codes:
        what = "variance" if program.centred else "squares"
        parts.append(f"the {what} of {'each stream' if program.groups > 1 else 'all streams'}")
    parts += [f"{len(program.steps)} steps", *(f"a loop of {n} rounds" for n in program.rounds)]
    return ", ".join(parts)
