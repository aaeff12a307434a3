"""The result of `export`, and the text that the command prints for it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from mhc_export.capture.result import NearMiss, Site, near_miss_lines
from mhc_export.fusion import Fused
from mhc_export.generation.folder import VOCABULARIES
from mhc_export.options import Range, Target
from mhc_export.parity.site_checks import SiteCheck
from mhc_export.parity.whole import WholeCheck
from mhc_export.runtimes import Backend
from mhc_export.runtimes.providers import Loading


@dataclass(frozen=True)
class ExportReport:
    """What `export` wrote, and how its checks went."""

    path: Path
    data_files: tuple[Path, ...]  # external data, which must travel with the file
    sites: tuple[Site, ...]  # one mHC node each, unless `inlined`
    inlined: bool
    near_misses: tuple[NearMiss, ...]
    standard_nodes: int
    ranges: Mapping[str, Range]
    conditions: tuple[str, ...]  # what else the sizes must meet
    whole: WholeCheck
    site_checks: tuple[SiteCheck, ...]  # one for each site, unless the check was turned off
    providers: tuple[Loading, ...]  # which of ONNX Runtime's can load the file
    independent_rows: bool  # proven from the graph, so that a server may join requests
    mixing: str | None  # otherwise, the line of the model's code at which the proof ends
    target: Target | None  # the runtime that the file was fitted to
    library: Path | None  # its kernels, which must travel with the file
    companions: tuple[Path, ...]  # the tokenizer and settings, for a decoder in a folder
    no_genai: str | None  # why those hold no config for onnxruntime-genai
    fused: Fused | None  # for a decoder with a cache, the runtime's own ops that it got
    checked_on: Backend | None
    standard_form_only: tuple[str, ...]  # the target's own ops, if the check could not run them

    def lines(self) -> Iterator[str]:
        """Yield the report as the command prints it."""
        files = filter(None, (self.path, *self.data_files, self.library))
        yield f"Wrote {' and '.join(map(str, files))}" + f", for {self.target}" * bool(self.target)
        yield from self._folder_lines()
        if self.sites:
            kind = "sites, inlined into" if self.inlined else "nodes and"
            yield f"{len(self.sites)} mHC {kind} {self.standard_nodes} standard nodes:"
            counts = Counter((site.spec.op.name, site.spec.size) for site in self.sites)
            yield from (f"  {count} × {name}, {size}" for (name, size), count in counts.items())
        else:
            yield "No mHC was found. " + (
                f"{self.standard_nodes} nodes are standard ONNX."
                if self.target
                else f"All {self.standard_nodes} nodes are standard ONNX."
            )
        yield from near_miss_lines(self.near_misses)
        yield from self.fused.lines() if self.fused else ()
        limits = [*(f"{axis} {limit}" for axis, limit in self.ranges.items()), *self.conditions]
        yield f"Valid sizes: {'; '.join(limits) or 'those of the example only'}"
        yield from self.whole.lines()
        if self.site_checks:
            yield "Each mHC node alone, in its own dtype, against fp64: passed"
        if self.target and self.checked_on is Backend.PORTABLE:
            ops = ", ".join(["the mHC nodes"] * bool(self.sites) + list(self.standard_form_only))
            yield (
                "This machine has no such GPU, so the check ran on the CPU"
                + f", and compared only the standard form of {ops}" * bool(ops)
                + ". Run `mhc-export verify` on the GPU."
            )
        if self.independent_rows:
            yield "Rows of a batch are independent, so a server may join requests."
        else:
            yield "Rows are not proven to be independent, so a server must not join requests."
            yield from [f"  at {self.mixing}"] * bool(self.mixing)
        yield from map(str, self.providers)

    def _folder_lines(self) -> Iterator[str]:
        if names := [file.name for file in self.companions]:
            yield f"Beside it: {', '.join(names)}"
        if (names or self.no_genai) and not set(names) & set(VOCABULARIES):
            yield "The model has no tokenizer. `generate` needs one in that folder."
        if self.no_genai:
            yield f"There is no config for onnxruntime-genai, as {self.no_genai}."
