"""What capture returns."""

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
