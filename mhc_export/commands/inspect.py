"""`inspect`: what is captured in a model, and why a look-alike is not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mhc_export.capture.result import NearMiss, Site
from mhc_export.capture.rewrite import capture
from mhc_export.loading import Model, trace
from mhc_export.options import LoadOptions
from mhc_export.spec import DType

_DEFAULTS = LoadOptions()


@dataclass(frozen=True)
class SiteSummary:
    node: str
    module: str
    op: str
    m: int
    h: int
    dtype: DType
    stages: tuple[str, ...]  # what is fused into this one node
    recipe: Mapping[str, float | int]


@dataclass(frozen=True)
class InspectReport:
    sites: tuple[SiteSummary, ...]
    near_misses: tuple[NearMiss, ...]


def inspect(model: Model, inputs: Any = None, options: LoadOptions = _DEFAULTS) -> InspectReport:
    """Trace and capture `model` as `export` would, and write nothing."""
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
    return SiteSummary(
        site.node, site.module, op.name, size.m, size.h, size.dtype, stages, site.spec.attributes
    )
