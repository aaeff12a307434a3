"""Divides a graph at its sites into segments, and finds what each one needs from the others.

Segment i starts with site i, and the first also has all that comes before. A node is *pinned* to
one segment if it depends on a site, or applies weights or the cache to a request. The others, such
as masks, positions and the unpacking of weights, are *loose*: each stage that needs one repeats it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

import onnx_ir as ir

from mhc_export.onnx.axes import InputAxes
from mhc_export.onnx.guards import SizeNodes
from mhc_export.sizes.terms import Term, axes_in, parse
from mhc_export.spec import DOMAIN, OPS

_SMALL_TABLE = 4096  # bytes; a stored tensor up to this size is cheap to repeat in every stage
_RANDOM = ("Random", "Bernoulli", "Multinomial")  # a repeat would draw other numbers


class Segments:
    """The segments of `model`. Each of the inputs `cache` belongs to one layer, like a weight."""

    def __init__(self, model: ir.Model, cache: Collection[ir.Value]) -> None:
        self._graph, self._axes = model.graph, set(InputAxes(model).names)
        sites = [node for node in model.graph if _is_site(node)]
        self.count = max(len(sites), 1)
        self._places = {site: index for index, site in enumerate(sites)}  # of pinned nodes
        # The segments that read each value, as bits. A loose node reads on behalf of its readers.
        self._readers: dict[ir.Value, int] = defaultdict(int)
        self._measuring: dict[ir.Node, int] = {}  # nodes that read only a pinned tensor's sizes
        self._find_readers(self._pin(cache))

    def of(self, value: ir.Value) -> int:
        """Return the segment that gives `value`, which is pinned or an output of the model."""
        return self._places.get(value.producer(), 0)  # type: ignore[arg-type]

    def weights(self) -> list[set[ir.Value]]:
        """Return the stored tensors of each segment, those of its nodes' subgraphs included."""
        stored: list[set[ir.Value]] = [set() for _ in range(self.count)]
        for value in self._graph.initializers.values():
            for segment in _bits(self._readers[value]):
                stored[segment].add(value)
        for node, segment in self._places.items():
            for graph in _subgraphs(node):
                for part in (graph, *graph.subgraphs()):
                    stored[segment].update(part.initializers.values())
        return stored

    def crossing(self) -> Iterator[tuple[ir.Value, list[int]]]:
        """Yield each pinned value that later segments read, with those segments."""
        for node in self._graph:
            for value in node.outputs if node in self._places else ():
                if later := [s for s in _bits(self._readers[value]) if s > self._places[node]]:
                    yield value, later

    def sizes_of(self, value: ir.Value) -> list[Term] | None:
        """Return the shape of `value` in terms of the inputs' axes, or None if it is unknown."""
        if value.shape is None:
            return None
        sizes = [term for size in value.shape if (term := term_of(size, self._axes)) is not None]
        return sizes if len(sizes) == len(value.shape) else None

    def detach_sizes(self, stage_of: Callable[[int], int]) -> None:
        """Where a stage reads only the sizes of another's tensor, compute them from the inputs.

        This changes the graph, and leaves new nodes whose names may repeat.
        """
        sizes = SizeNodes(self._graph)
        b = sizes.b
        for node, readers in self._measuring.items():
            (tensor,) = _reads(node)
            if set(map(stage_of, _bits(readers))) <= {stage_of(self.of(tensor))}:
                continue
            part = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            terms = (self.sizes_of(tensor) or [])[part]
            lengths = [b.Cast(sizes.evaluate(term), to=ir.DataType.INT64) for term in terms]
            result = b.Concat(*lengths, axis=0) if lengths else b.ints()
            if node.op_type == "Size":
                result = b.ReduceProd(result, keepdims=0)
            node.outputs[0].replace_all_uses_with(result)
        self._graph.insert_before(self._graph[0], b.nodes)

    def _pin(self, cache: Collection[ir.Value]) -> set[ir.Node]:
        """Return the pinned nodes. One that depends on sites' values goes to the last of those."""
        stored = self._graph.initializers.values()
        heavy = {v for v in stored if stored_bytes(v) > _SMALL_TABLE}
        heavy.update(cache)
        requested = {value for value in self._graph.inputs if not value.is_initializer()}
        pinned: set[ir.Node] = set()
        for node in self._graph:
            reads = list(_reads(node))
            if self._only_measures(node):
                continue
            producers = [value.producer() for value in reads]
            placed = [other for other in producers if other in self._places]
            if before := [self._places[other] for other in placed if not _measures(other)]:
                self._places.setdefault(node, max(before))
            for kind in (heavy, requested):
                if not kind.isdisjoint(reads):
                    kind.update(node.outputs)
            if (
                node in self._places
                or not pinned.isdisjoint(producers)
                or not (heavy.isdisjoint(reads) or requested.isdisjoint(reads))
                or node.op_type.startswith(_RANDOM)
            ):
                pinned.add(node)
        return pinned

    def _find_readers(self, pinned: set[ir.Node]) -> None:
        """Note who reads what. A pinned node that has no segment yet goes to its first reader."""
        for value in self._graph.outputs:
            if value.producer() not in pinned:
                self._readers[value] |= 1
        for node in reversed(self._graph):
            readers = 0
            for value in node.outputs:
                readers |= self._readers[value]
            if node in pinned:
                readers = 1 << self._places.setdefault(node, next(_bits(readers), 0))
            if self._only_measures(node) and next(_reads(node)).producer() in pinned:
                self._measuring[node] = readers
                continue
            for value in _reads(node):
                self._readers[value] |= readers

    def _only_measures(self, node: ir.Node) -> bool:
        """Tell whether `node` reads only sizes that can be computed from the inputs' own."""
        if not _measures(node) or node.outputs[0].is_graph_output():
            return False
        return self.sizes_of(next(_reads(node))) is not None


def term_of(size: int | ir.SymbolicDim, axes: Collection[str]) -> Term | None:
    """Return the size of one axis as arithmetic on `axes`, or None if it is not that."""
    if isinstance(size, int):
        return size
    term = size.value if size.value is None or size.value in axes else parse(size.value)
    return term if term is not None and axes_in(term) <= set(axes) else None


def stored_bytes(value: ir.Value) -> int:
    """Return the size of the tensor that `value` stores, without reading it."""
    return 0 if value.const_value is None else value.const_value.nbytes


def _is_site(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type.partition("_")[0] in OPS


def _measures(node: ir.Node) -> bool:
    return not node.domain and node.op_type in ("Shape", "Size")


def _subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    return (a.as_graph() for a in node.attributes.values() if a.type is ir.AttributeType.GRAPH)


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the values of its own graph that `node` reads, itself or in a subgraph."""
    inner = (other for graph in _subgraphs(node) for other in graph.all_nodes())
    values = (value for reader in (node, *inner) for value in reader.inputs)
    return (value for value in values if value is not None and value.graph is node.graph)


def _bits(mask: int) -> Iterator[int]:
    """Yield the positions of the bits that are set in `mask`, the lowest first."""
    return (index for index in range(mask.bit_length()) if mask >> index & 1)
