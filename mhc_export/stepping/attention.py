"""Finds causal attention in a graph: torch's SDPA operator, or a softmax between two products."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from mhc_export.aliasing import named_arguments
from mhc_export.graphs import op_name
from mhc_export.stepping.replay import Replay, WholeGraph, inputs_of, is_pointwise, refusal
from mhc_export.stepping.triangles import Triangle, causal, triangle
from mhc_export.torch_internals.symbolic import expression
from mhc_export.trace.rows.rules import letter

SDPA = "scaled_dot_product_attention"

_SOFTMAXES = ("softmax", "_softmax", "_safe_softmax")
_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
_SAME = ("to", "_to_copy", "type_as", "clone", "contiguous", "alias", "detach", "dropout")
_HIDING = -1e4  # the largest number that, added to a score, is taken to hide it
_SCORE = 1e3  # a mask must hide a score this large from one as far below zero
_NOT_CAUSAL = "attention lets a token see later ones, so a cache of earlier steps would go stale"
_UNKNOWN = "attention has a step that is not known to work on one query at a time"


@dataclass(frozen=True)
class Operand:
    """One of the tensors that an operator multiplies."""

    user: Node
    place: int  # among `operands(user)`

    @property
    def node(self) -> Node:
        """The node that gives this tensor."""
        return operands(self.user)[self.place]


@dataclass(frozen=True)
class Attention:
    """One causal attention. Its result is that of `value.user`."""

    query: Operand
    key: Operand
    value: Operand
    masks: Mapping[Node, Triangle]
    steps: tuple[Node, ...] = ()  # the nodes that hold scores or weights, unless it is one SDPA


def find_attention(graph: WholeGraph, nodes: list[Node]) -> list[Attention]:
    """Find each attention among `nodes`. Raises InputError, with the line, unless it is causal."""
    found = []
    for node in nodes:
        if op_name(node) == SDPA and token_axes(graph, operands(node)[1]):
            found.append(_from_sdpa(graph, node))
        elif op_name(node) in _SOFTMAXES and len(token_axes(graph, node)) > 1:
            found.append(_from_softmax(graph, node, set(nodes)))
    return found


def operands(node: Node) -> list[Node]:
    """List the tensors that a product or SDPA takes, in order."""
    name = op_name(node)
    return list(node.args[1] if name == "einsum" else node.args[: 2 if name == "bmm" else 3])  # type: ignore[arg-type]


def token_axes(graph: WholeGraph, node: Node) -> list[int]:
    """List a node's axes that grow with the length, counted from the end: -1 is the last."""
    value = node.meta.get("val")
    sizes = [expression(size) for size in value.shape] if isinstance(value, Tensor) else []
    return [axis - len(sizes) for axis, size in enumerate(sizes) if size.has(graph.length)]


def _from_sdpa(graph: WholeGraph, node: Node) -> Attention:
    given = named_arguments(node.target, node.args, node.kwargs)
    if any(token_axes(graph, tensor) != [-2] for tensor in operands(node)):
        raise refusal(node, _UNKNOWN)
    if (mask := given["attn_mask"]) is not None:
        if not _hides(triangle(graph, mask)):
            raise refusal(node, _NOT_CAUSAL)
    elif not given["is_causal"]:
        raise refusal(node, _NOT_CAUSAL)
    return Attention(Operand(node, 0), Operand(node, 1), Operand(node, 2), {})


def _hides(mask: Triangle) -> bool:
    """Return whether a mask that selects scores, or is added to them, hides just later keys."""
    if isinstance(mask.seen, bool):
        return mask.seen and not mask.hidden
    return mask.seen == 0 and mask.hidden <= _HIDING


def _from_softmax(graph: WholeGraph, softmax: Node, live: set[Node]) -> Attention:
    """Follow a softmax back to the product that gives its scores, and on to that with values."""
    if token_axes(graph, softmax) != [-2, -1] or (softmax.args[1] + 1) % _rank(softmax):  # type: ignore[operator]
        raise refusal(softmax, _NOT_CAUSAL)
    steps, masks = [softmax], dict[Node, Triangle]()
    while op_name(scores := steps[0]) not in _PRODUCTS:
        grown = [source for source in inputs_of(scores) if token_axes(graph, source)]
        earlier = [source for source in grown if source in graph.of_ids]
        if len(earlier) != 1 or token_axes(graph, earlier[0]) != [-2, -1]:
            raise refusal(scores, _UNKNOWN)
        if scores is not softmax and not _is_by_element(scores):
            raise refusal(scores, _UNKNOWN)
        masks |= {mask: triangle(graph, mask) for mask in grown if mask not in earlier}
        steps.insert(0, earlier[0])
    if op_name(scores) == "baddbmm":
        masks[operands(scores)[0]] = triangle(graph, operands(scores)[0])
    query, key = _scored(graph, scores)
    _refuse_leaks(graph, steps)

    while True:
        user, *others = (u for u in steps[-1].users if u in live and steps[-1] in inputs_of(u))
        if others or op_name(user) not in (*_SAME, *_PRODUCTS):
            raise refusal(user, _UNKNOWN)
        if op_name(user) in _PRODUCTS:
            return Attention(query, key, _weighted(graph, user, steps[-1]), masks, tuple(steps))
        steps.append(user)


def _is_by_element(node: Node) -> bool:
    return is_pointwise(node) or op_name(node) in (*_SAME, "where", "masked_fill")


def _refuse_leaks(graph: WholeGraph, steps: list[Node]) -> None:
    """Give later keys the highest scores, and refuse steps that leave them any weight."""
    scores, softmax = steps[0], steps[-1]
    replay, example = Replay(graph, 1, 2), scores.meta["val"]
    trial = torch.where(causal(2), -_SCORE, _SCORE).to(example.dtype)
    trial = trial.expand([replay.size(size) for size in example.shape])
    if op_name(scores) == "baddbmm":
        trial = trial + scores.kwargs.get("beta", 1) * replay.run(operands(scores)[:1], {})[0]
    if graph.ids in graph.needed([softmax], lambda n: () if n is scores else inputs_of(n)):
        raise refusal(softmax, _UNKNOWN)
    (weights,) = replay.run([softmax], {scores: trial})
    if weights[..., 0, 1].any():
        raise refusal(softmax, _NOT_CAUSAL)


def _scored(graph: WholeGraph, product: Node) -> tuple[Operand, Operand]:
    """Return the queries and the keys of a product whose result is [..., queries, keys]."""
    pair = [Operand(product, place) for place in range(len(operands(product)))][-2:]
    axes = [token_axes(graph, operand.node) for operand in pair]
    if op_name(product) != "einsum":
        if axes == [[-2], [-1]]:
            return pair[0], pair[1]
    elif len(operands(product)) == 2:
        *given, result = _letters(graph, product)
        for query, key in ((0, 1), (1, 0)):
            if given[query] + given[key] == result and len(given[query]) == 1:
                return pair[query], pair[key]
    raise refusal(product, _UNKNOWN)


def _weighted(graph: WholeGraph, product: Node, weights: Node) -> Operand:
    """Return the values of a product that sums them over the keys."""
    pair = operands(product)
    if len(pair) == 2 and pair.count(weights) == 1:
        place = 1 - pair.index(weights)
        if op_name(product) == "einsum":
            letters = _letters(graph, product)
            fits = letters[2] + letters[place] == letters[1 - place] and len(letters[2]) == 1
        else:
            fits = place == 1 and token_axes(graph, pair[1]) == [-2]
        if fits:
            return Operand(product, place)
    raise refusal(product, _UNKNOWN)


def _letters(graph: WholeGraph, einsum: Node) -> list[list[str | int]]:
    """List the letters of the axes that count tokens, for each operand and then the result."""
    given, arrow, result = str(einsum.args[0]).replace(" ", "").partition("->")
    if not arrow:
        raise refusal(einsum, _UNKNOWN)
    texts = zip((*given.split(","), result), (*operands(einsum), einsum), strict=True)
    return [[letter(text, a, _rank(n)) for a in token_axes(graph, n)] for text, n in texts]


def _rank(node: Node) -> int:
    return node.meta["val"].ndim
