"""What `export` returns, and how it reads."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from mhc_export.capture.result import NearMiss, Site, near_miss_lines
from mhc_export.options import Range
from mhc_export.parity.site_checks import SiteCheck
from mhc_export.parity.whole import WholeCheck


@dataclass(frozen=True)
class ExportReport:
    path: Path
    data_files: tuple[Path, ...]  # external data, which must travel with the file
    sites: tuple[Site, ...]  # one mHC node each
    near_misses: tuple[NearMiss, ...]
    standard_nodes: int
    ranges: Mapping[str, Range]
    conditions: tuple[str, ...]  # what else the sizes must meet
    whole: WholeCheck
    site_checks: tuple[SiteCheck, ...]  # empty if `whole` covered the sites in fp32

    def lines(self) -> Iterator[str]:
        yield f"Wrote {' and '.join(map(str, (self.path, *self.data_files)))}"
        if self.sites:
            yield f"{len(self.sites)} mHC nodes and {self.standard_nodes} standard nodes:"
            counts = Counter((site.spec.op.name, site.spec.size) for site in self.sites)
            yield from (f"  {count} × {name}, {size}" for (name, size), count in counts.items())
        else:
            yield f"No mHC was found. All {self.standard_nodes} nodes are standard ONNX."
        yield from near_miss_lines(self.near_misses)
        limits = [*(f"{axis} {limit}" for axis, limit in self.ranges.items()), *self.conditions]
        yield f"Valid sizes: {'; '.join(limits) or 'those of the example only'}"
        yield from self.whole.lines()
        if self.site_checks:
            yield "Each mHC node alone, in its own dtype, against fp64: passed"
