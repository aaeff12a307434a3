"""The whole of capture: tidy, search, replace, fuse."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from mhc_export.capture import aten
from mhc_export.capture.editor import MODULE, Editor, GraphEditor
from mhc_export.capture.fuse import fuse, spec_of
from mhc_export.capture.match import module_of
from mhc_export.capture.result import Captured, NearMiss, Site, source_of
from mhc_export.capture.search import search
from mhc_export.capture.tidy import tidied_graph
from mhc_export.graphs import made_functional
from mhc_export.ops import OP_OF_TARGET
from mhc_export.progress import step
from mhc_export.torch_internals.dispatch import rename_node


def capture(program: ExportedProgram) -> Captured:
    """A copy of `program` with each mHC site replaced by a `torch.ops.mhc` node.

    Raises InputError if a weight of a site holds NaN or infinite values.
    """
    with step("Finding mHC"), torch.no_grad(), _no_collection():
        captured = _capture(program)
        if captured is None:
            # Making a graph functional traces it again, so it is done only where it matters.
            captured = _capture(made_functional(program))
    assert captured is not None
    return captured


@contextmanager
def _no_collection() -> Iterator[None]:
    """Formulas are many small objects with no cycles, and each collection would walk them all."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _capture(program: ExportedProgram) -> Captured | None:
    editor = Editor(program, tidied_graph(program))
    found = replace_sites(editor)
    return found and Captured(editor.finish(), *found)


def replace_sites(editor: GraphEditor) -> tuple[tuple[Site, ...], tuple[NearMiss, ...]] | None:
    """Capture within the editor's tidied graph. Call it with gradients off.

    Gives None, and spoils the graph, if the result could depend on autocast or a write in place.
    """
    graph = editor.graph
    if any(aten.name(node) == "wrap_with_autocast" for node in graph.nodes):
        return None
    facts = editor.facts()
    matches, misses = search(facts)
    if facts.touched & _written(graph):
        return None
    near_misses = tuple(
        _near_miss(node, misses[node]) for node in sorted(misses, key=facts.order.__getitem__)
    )
    editor.apply(facts, matches)

    facts = editor.facts()
    matches = fuse(facts)
    used = (node for match in matches for node in (*match.inputs.values(), *match.outputs.values()))
    if (facts.touched | {node for node in used if isinstance(node, Node)}) & _written(graph):
        return None
    editor.apply(facts, matches)

    sites = []
    for index, node in enumerate(node for node in graph.nodes if node.target in OP_OF_TARGET):
        rename_node(node, f"mhc_{index}")
        sites.append(Site(node.name, node.meta[MODULE], spec_of(node)))
    return tuple(sites), near_misses


def _written(graph: Graph) -> set[Node]:
    """Every tensor that may share memory with one that is written in place."""
    pending = [node for node in graph.nodes if aten.mutates(node)]
    found = set(pending)
    for node in pending:
        for other in _aliases(node):
            if other not in found:
                found.add(other)
                pending.append(other)
    return found


def _aliases(node: Node) -> Iterable[Node]:
    yield from aten.aliased_inputs(node)
    yield from (user for user in node.users if node in aten.aliased_inputs(user))


def _near_miss(node: Node, reason: str) -> NearMiss:
    return NearMiss(module_of(node), node.name, source_of(node), reason)
