"""Proves that a mask depends only on whether a key comes after its query, at every length.

No trial can show that alone, as a window may be longer than the trial. So the mask's operators
must have no way to measure a distance. One trial, as long as any stored mask, then reads it.
"""

from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mhc_export.aliasing import named_arguments
from mhc_export.graphs import op_name
from mhc_export.stepping.replay import Replay, WholeGraph, inputs_of, is_pointwise, refusal
from mhc_export.torch_internals.symbolic import expression
from mhc_export.trace.rows import rules as row_rules

_TRIAL = 5  # tokens; more than the distances that `_kind` lets a mask tell apart
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_FILLS = ("ones", "zeros", "full", "new_ones", "new_zeros", "new_full", "scalar_tensor")
_COPIES = (*row_rules.MOVES, *row_rules.RESHAPES, "expand", "repeat")
_BY_ELEMENT = (
    *("where", "masked_fill", "rsub", "__and__", "__or__", "__invert__"),
    *("ones_like", "zeros_like", "full_like"),
)


class Triangle(NamedTuple):
    """The two values of a causal mask."""

    seen: Any  # where the key is the query's own token, or an earlier one
    hidden: Any


class _Kind(Enum):
    SIZE = auto()  # a number that grows with the inputs
    FIXED = auto()  # a tensor that does not grow with the length
    PLACE = auto()  # each token's position
    DISTANCE = auto()  # one position less another
    ORDER = auto()  # the same for all pairs of tokens that are far apart in one direction


def triangle(graph: WholeGraph, mask: Node) -> Triangle:
    """Read the two values of `mask` [..., queries, keys]. Raises InputError unless it is causal."""
    reason = "attention has a mask or a bias other than the causal triangle"
    kinds: dict[Node, _Kind] = {}
    stored = []
    for node in graph.needed([mask], inputs_of):
        kind = None if node is graph.ids else _kind(graph, node, kinds)
        if kind is None:
            raise refusal(mask if node is graph.ids else node, reason)
        kinds[node] = kind
        if kind is _Kind.ORDER and op_name(node) == "slice":
            whole = node.all_input_nodes[0].meta["val"].shape[_arguments(node)["dim"]]
            stored += [whole] if isinstance(whole, int) else []
    length = min(stored, default=_TRIAL)
    (values,) = Replay(graph, 2, length).run([mask], {})
    if kinds[mask] is _Kind.ORDER and values.shape[-2:] == (length, length):
        corner = values.reshape(-1, length, length)[0]
        seen, hidden = corner[0, 0], corner[0, -1]
        if (values == torch.where(causal(length), seen, hidden)).all():
            return Triangle(seen.item(), hidden.item())
    raise refusal(mask, reason)


def causal(length: int) -> Tensor:
    """Mark, for each query, the keys that it may see."""
    return torch.ones(length, length, dtype=torch.bool).tril()


def _kind(graph: WholeGraph, node: Node, kinds: dict[Node, _Kind]) -> _Kind | None:
    """Return what a node can know of positions, or None if that may be more than their order."""
    name, value = op_name(node), node.meta.get("val")
    given = [kinds[source] for source in inputs_of(node)]
    if not isinstance(value, Tensor):
        return _Kind.SIZE if isinstance(value, torch.SymInt) else None
    if set(given) <= {_Kind.FIXED}:
        return _Kind.FIXED
    arguments, tensors = _arguments(node), [kind for kind in given if kind is not _Kind.SIZE]
    if name == "arange":
        plain = arguments.get("start", 0) == 0 and arguments.get("step", 1) == 1
        return _Kind.PLACE if plain and not value.is_floating_point() else None
    if name in _FILLS:
        return None if isinstance(arguments.get("fill_value"), Node) else _Kind.ORDER
    if name in _COPIES:
        # An axis that grows must be the whole length, counted from the first token.
        sizes = map(expression, value.shape)
        if any(size.has(graph.length) and size != graph.length for size in sizes):
            return None
        if tensors != [_Kind.FIXED]:
            return tensors[0] if _keeps_places(node) else None
        repeats = name == "repeat" and expression(value.numel()).has(graph.length)
        return _Kind.ORDER if _keeps_places(node) and not repeats else None
    if _Kind.SIZE in given:
        return None
    if name in ("tril", "triu"):
        return _Kind.ORDER if given == [_Kind.ORDER] and abs(arguments["diagonal"]) <= 1 else None
    if given == [_Kind.PLACE] * 2:
        is_difference = name in ("sub", "subtract") and arguments["alpha"] == 1
        return _Kind.ORDER if name in _COMPARISONS else _Kind.DISTANCE if is_difference else None
    if given == [_Kind.DISTANCE] and name in _COMPARISONS:
        return _Kind.ORDER if arguments["other"] in (-1, 0, 1) else None
    by_element = name in _BY_ELEMENT or is_pointwise(node)
    return _Kind.ORDER if by_element and set(given) <= {_Kind.FIXED, _Kind.ORDER} else None


def _keeps_places(node: Node) -> bool:
    """Return whether a copy takes the same entry for a pair of tokens at every length."""
    arguments = _arguments(node)
    return not any(isinstance(arguments.get(name), Node) for name in ("start", "index", "step"))


def _arguments(node: Node) -> dict[str, Any]:
    return named_arguments(node.target, node.args, node.kwargs)
