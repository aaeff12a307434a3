"""Describes the outcome of capture: the sites that were replaced, and the near misses."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.export import ExportedProgram
from torch.fx import Node

from mhc_export.spec import Spec


@dataclass(frozen=True)
class Site:
    """A place where mHC was replaced by one `torch.ops.mhc` node."""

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
    """A program with `torch.ops.mhc` nodes, and what was and was not replaced."""

    program: ExportedProgram
    sites: tuple[Site, ...]  # in execution order
    near_misses: tuple[NearMiss, ...]


class SearchedProgram(ExportedProgram):
    """A program in which every site is a `torch.ops.mhc` node already, with no near miss."""


def source_of(node: Node) -> str:
    """Return the line of the model that made the node, as "file:line: code", or "" if unknown."""
    trace = node.meta.get("stack_trace") or ""
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n *(.*)', trace)
    own = [frame for frame in frames if not re.search(r"[/\\]torch[/\\]", frame[0])] or frames
    return "{}:{}: {}".format(*own[-1]) if own else ""


def near_miss_lines(near_misses: Sequence[NearMiss]) -> Iterator[str]:
    """Yield the lines that report these near misses to the user."""
    if near_misses:
        yield "Near misses, which resemble mHC and stay as standard ops:"
    for miss in near_misses:
        yield f"  {miss.module or 'the model'}, node {miss.node}: {miss.reason}"
        if miss.source:
            yield f"    at {miss.source}"
