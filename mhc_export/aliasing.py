"""Finds which values of an ATen graph may share memory, and which of them are written in place.

There is no list of ops here. Two values alias if their recorded tensors share a storage. Those
tensors show one size only, and a saved program's share nothing, so an op also counts as a view if
its schema says that it may be one, or if it returns its argument's memory when it is tried.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from mhc_export.torch_internals.dispatch import (
    OpOverload,
    can_decompose,
    schema_of,
    tree_leaves,
    tree_map,
    tree_map_only,
)
from mhc_export.torch_internals.module_tables import outside_modes
from mhc_export.torch_internals.symbolic import expression, plain_type, traced_value


class Aliases:
    """Groups the values of `graph` that may share memory, at any size of its inputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._groups: dict[Node, frozenset[Node]] = {}
        self._viewed = functools.cache(viewed)

    @functools.cached_property
    def _holders(self) -> dict[torch.UntypedStorage, list[Node]]:
        holders = defaultdict(list)
        for node in self._graph.nodes:
            for storage in _storages(node.meta.get("val")):
                holders[storage].append(node)
        return holders

    def of(self, node: Node) -> frozenset[Node]:
        """Return `node` and every value that may share its memory."""
        if node not in self._groups:
            found, pending = {node}, [node]
            while pending:
                new = set(self._neighbours(pending.pop())) - found
                found |= new
                pending += new
            self._groups |= dict.fromkeys(found, frozenset(found))
        return self._groups[node]

    def written(self) -> set[Node]:
        """Return every value whose memory some node of the graph may write to."""
        groups = {self.of(target) for node in self._graph.nodes for target in targets(node)}
        return set().union(*groups)

    def _neighbours(self, node: Node) -> Iterator[Node]:
        yield from self._viewed(node)
        yield from (user for user in node.users if node in self._viewed(user))
        for storage in _storages(node.meta.get("val")):
            yield from self._holders.get(storage, ())


def mutates(node: Node) -> bool:
    """Whether the node's op is declared to work in place. `targets` says what is really written."""
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def targets(node: Node) -> list[Node]:
    """Return the inputs that `node` writes to, itself or in a block such as `torch.autocast`."""
    found = written_arguments(node.target, node.args, node.kwargs)
    for block in _blocks(node):
        found += _operands(node, block, Aliases(block).written())
    return found


def viewed(node: Node) -> list[Node]:
    """Return the inputs whose memory the result of `node` may lie in."""
    op = node.target
    if op is operator.getitem:
        return node.all_input_nodes[:1]
    if not isinstance(op, OpOverload):
        found: list[Node] = []
        for block in _blocks(node):
            groups = map(Aliases(block).of, block.output_node().all_input_nodes)
            found += _operands(node, block, set().union(*groups))
        return found
    if declared := [a.name for a in schema_of(op).arguments if a.alias_info]:
        given = named_arguments(op, node.args, node.kwargs)
        found = _nodes_in([given[name] for name in declared])
        converts = op.overloadpacket is torch.ops.aten.to
        return [source for source in found if not converts or _share_a_dtype(node, source)]
    alike = [source for source in node.all_input_nodes if _share_a_dtype(node, source)]
    if not alike:
        return []
    returned = _returned_when_tried(node, least=False)
    if returned is None:  # it needs values. Only an op that is made of others can hide a view.
        return alike if can_decompose(op) else []
    returned |= _returned_when_tried(node, least=True) or set()
    return [source for source in alike if source in returned]


def hidden_views(graph: Graph, suspects: Iterable[Node] | None = None) -> set[OpOverload]:
    """Return the ops, such as einsum, that give a view of written memory and do not declare it.

    torch loses such a write when it makes a graph functional, unless the op is taken apart.
    """
    found = set()
    for node in Aliases(graph).written() if suspects is None else suspects:
        for block in _blocks(node):
            found |= hidden_views(block, block.nodes)
        op = node.target
        if isinstance(op, OpOverload) and can_decompose(op) and viewed(node):
            found |= set() if any(a.alias_info for a in schema_of(op).arguments) else {op}
    for block in (block for node in graph.nodes for block in _blocks(node)):
        found |= hidden_views(block)
    return found


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments that an operator writes to: tensors, or the nodes of a graph."""
    if not isinstance(op, OpOverload) or not (names := _written_names(op)):
        return []
    given = named_arguments(op, args, kwargs)
    if not given.get("training", given.get("use_input_stats", True)):
        names = tuple(name for name in names if not name.startswith("running_"))
    return [leaf for leaf in tree_leaves([given[name] for name in names]) if leaf is not None]


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return all arguments of an operator's call by name, defaults included."""
    defaults = _defaults(op)
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


@functools.cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in schema_of(op).arguments}


@functools.cache
def _written_names(op: OpOverload) -> tuple[str, ...]:
    """Return the names of the arguments that an operator may write to."""
    if op is torch.ops.aten.detach_.default:  # follows `torch.tensor(...)`, and writes nothing
        return ()
    # The norms update their running statistics in training, and do not declare it.
    updates = "no_training" not in op.name() and "functional" not in op.name()
    return tuple(
        argument.name
        for argument in schema_of(op).arguments
        if (argument.alias_info and argument.alias_info.is_write)
        or (updates and argument.name in ("running_mean", "running_var"))
    )


def _returned_when_tried(node: Node, least: bool) -> set[Node] | None:
    """Run the op on meta tensors, and return the inputs that its result lies in; None if it fails.

    Dynamic sizes are those that were traced, or 1 if `least`.
    """

    def number(size: Any) -> Any:
        formula, traced = expression(size), traced_value(size)
        if least:
            return plain_type(size)(formula.subs(dict.fromkeys(formula.free_symbols, 1)))
        return plain_type(size)(2) if traced is None else traced

    def stand_in(value: Any) -> Any:
        if isinstance(value, Tensor):
            shape = [stand_in(size) for size in value.shape]
            return torch.empty(shape, dtype=value.dtype, device="meta")
        symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
        return number(value) if symbolic else value

    try:
        with outside_modes():
            given = {n: tree_map(stand_in, n.meta["val"]) for n in node.all_input_nodes}
            call = map_arg((node.args, node.kwargs), given.__getitem__)
            args, kwargs = tree_map_only(torch.device, lambda _: torch.device("meta"), call)
            result = _storages(node.target(*args, **kwargs))  # type: ignore[operator]
    except Exception:  # each op has its own way to say that it cannot run on these
        return None
    return {source for source, value in given.items() if _storages(value) & result}


def _blocks(node: Node) -> list[Graph]:
    """Return the graphs that `node` runs, such as the body of an autocast block."""
    return [block.graph for block in map(_block, node.all_input_nodes) if block is not None]


def _block(node: Node) -> GraphModule | None:
    if node.op != "get_attr":
        return None
    owner = node.graph.owning_module
    held = operator.attrgetter(str(node.target))(owner) if owner is not None else None
    return held if isinstance(held, GraphModule) else None


def _operands(node: Node, block: Graph, inner: set[Node]) -> list[Node]:
    """Return what `node` passes to those inputs of its `block` that are among `inner`."""
    inputs, given = block.find_nodes(op="placeholder"), tree_leaves(node.args)
    if not inner.intersection(inputs):
        return []
    last = max(i for i, item in enumerate(given) if isinstance(item, Node) and _block(item))
    if len(inputs) != len(given := given[last + 1 :]):
        return [source for source in node.all_input_nodes if not _block(source)]
    return _nodes_in([outer for own, outer in zip(inputs, given, strict=True) if own in inner])


def _nodes_in(arguments: Any) -> list[Node]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Node)]


def _tensors(value: Any) -> list[Tensor]:
    values = value if isinstance(value, list | tuple) else (value,)
    return [item for item in values if isinstance(item, Tensor)]


def _storages(value: Any) -> set[torch.UntypedStorage]:
    return {t.untyped_storage() for t in _tensors(value) if t.layout is torch.strided}


def _share_a_dtype(first: Node, second: Node) -> bool:
    ours, theirs = ({t.dtype for t in _tensors(node.meta.get("val"))} for node in (first, second))
    return bool(ours & theirs)
