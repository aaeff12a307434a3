"""What capture returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.export import ExportedProgram

from mhc_export.spec import Spec


@dataclass(frozen=True)
class Site:
    """One `torch.ops.mhc` node."""

    node: str  # its name in the graph, which the ONNX node keeps
    module: str  # the path of the module that it came from
    spec: Spec


@dataclass(frozen=True)
class NearMiss:
    """Something that looks like mHC and stays as standard ops."""

    module: str
    node: str
    source: str  # "file:line: code", where the graph records it
    reason: str


@dataclass(frozen=True)
class Captured:
    program: ExportedProgram
    sites: tuple[Site, ...]  # in execution order
    near_misses: tuple[NearMiss, ...]


def near_miss_lines(near_misses: Sequence[NearMiss]) -> Iterator[str]:
    if near_misses:
        yield "Near misses, which resemble mHC and stay as standard ops:"
    for miss in near_misses:
        yield f"  {miss.module or 'the model'}, node {miss.node}: {miss.reason}"
        if miss.source:
            yield f"    at {miss.source}"
