"""Provides `torch.compile(model, backend="mhc")`: mHC on our kernels, and the rest on Inductor."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mhc_export.capture.result import NearMiss, Site


@dataclass(frozen=True)
class GraphReport:
    """Says what the backend did with one of the graphs that `torch.compile` cut a model into."""

    sites: "tuple[Site, ...]" = ()  # these run on the kernels
    near_misses: "tuple[NearMiss, ...]" = ()  # these resemble mHC, and are left to Inductor
    skipped: str = ""  # why the whole graph was left to Inductor, if it was not searched through


# A report for each graph compiled in this process, in order. The caller may clear it.
reports: list[GraphReport] = []
