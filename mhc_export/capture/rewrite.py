"""Runs the stages of capture in order: tidy the graph, search it, replace the sites, fuse them."""

import gc
from collections.abc import Container, Iterator
from contextlib import contextmanager

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from mhc_export import aliasing
from mhc_export.capture import aten
from mhc_export.capture.editor import MODULE, GraphEditor, ProgramEditor
from mhc_export.capture.facts import Facts
from mhc_export.capture.fuse import fuse, spec_of
from mhc_export.capture.match import Match, module_of
from mhc_export.capture.result import Captured, NearMiss, SearchedProgram, Site, source_of
from mhc_export.capture.search import search
from mhc_export.graphs import made_functional
from mhc_export.ops import OP_OF_TARGET
from mhc_export.progress import step
from mhc_export.torch_internals.dispatch import rename_node


def capture(program: ExportedProgram) -> Captured:
    """Return the program with each mHC site replaced by a `torch.ops.mhc` node.

    `program` is not changed. Raises InputError if a weight of a site holds NaN or infinite values.
    """
    if isinstance(program, SearchedProgram):
        return Captured(program, _sites(program.graph), ())
    with step("Finding mHC"), torch.no_grad(), _no_collection():
        captured = _capture(program)
        if captured is None:
            # Making a graph functional traces it again, so it is done only where it matters.
            captured = _capture(made_functional(program))
    assert captured is not None
    return captured


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector, which would keep walking the formulas' many small objects."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _capture(program: ExportedProgram) -> Captured | None:
    """Capture `program`, or return None if it must first be made functional."""
    editor = ProgramEditor(program)
    found = replace_sites(editor)
    return found and Captured(editor.finish(), *found)


def replace_sites(
    editor: GraphEditor, last_writes: Container[Node] = ()
) -> tuple[tuple[Site, ...], tuple[NearMiss, ...]] | None:
    """Replace the mHC in the editor's tidied graph, and return the sites and the near misses.

    Call it with gradients off. If the result could depend on autocast or on a write in place, it
    returns None, and the graph must be thrown away. `last_writes` are writes that follow all other
    work, and so cannot matter.
    """
    graph = editor.graph
    if any(aten.name(node) == "wrap_with_autocast" for node in graph.nodes):
        return None

    def is_unsafe(facts: Facts, matches: list[Match]) -> bool:
        """Whether a write in place could reach what the matches read or replace."""
        writes = (node for node in graph.nodes if node not in last_writes)
        if not (targets := {target for node in writes for target in aliasing.targets(node)}):
            return False
        outputs = [node for match in matches for node in match.outputs.values()]
        inputs = [n for match in matches for n in match.inputs.values() if isinstance(n, Node)]
        used, aliases = facts.touched.union(inputs, outputs), aliasing.Aliases(graph)
        written = set[Node]().union(*map(aliases.of, targets))
        # A weight that is written is no constant here, so a matcher stops just short of it.
        weights = (n for weight in written.intersection(facts.stored) for n in aliases.of(weight))
        if written & used or any(not facts.touched.isdisjoint(node.users) for node in weights):
            return True
        # Strides decide whether a later `reshape` is a view, and so what a write to it changes.
        return not all(map(facts.is_row_major, outputs))

    facts = editor.facts()
    matches, misses = search(facts)
    if is_unsafe(facts, matches):
        return None
    near_misses = tuple(
        NearMiss(module_of(node), node.name, source_of(node), misses[node])
        for node in facts.in_order(misses)
    )
    editor.apply(facts, matches)

    facts = editor.facts()
    matches = fuse(facts)
    if is_unsafe(facts, matches):
        return None
    editor.apply(facts, matches)

    for index, node in enumerate(node for node in graph.nodes if node.target in OP_OF_TARGET):
        rename_node(node, f"mhc_{index}")
    return _sites(graph), near_misses


def _sites(graph: Graph) -> tuple[Site, ...]:
    ops = (node for node in graph.nodes if node.target in OP_OF_TARGET)
    return tuple(Site(node.name, node.meta[MODULE], spec_of(node)) for node in ops)
