"""Finds the tensors of a graph that are too large for a runtime that counts in 32 bits."""

import bisect
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from mhc_export.onnx.builder import RUNTIME_DOMAIN
from mhc_export.onnx.guards import add_guards
from mhc_export.sizes.contract import Contract, Relation
from mhc_export.sizes.terms import Term, evaluate, parse
from mhc_export.spec import DOMAIN

LIMIT = 1 << 31  # elements
# Ops that reach a tensor's elements in 64 bits on the CUDA provider, or not at all.
_ANY_SIZE = {"MatMul", "Gemm", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Shape"}


class Volumes:
    """Counts the elements of some tensors. An axis whose size the file lacks counts as 1."""

    def __init__(self, values: Iterable[ir.Value]) -> None:
        # Each shape, with the name of one tensor that has it.
        self.shapes = {tuple(v.shape): v.name for v in values if v.shape is not None}

    def too_large(self, sizes: Mapping[str, int]) -> str | None:
        """Describe the largest tensor at these sizes of the axes, if it reaches `LIMIT`."""
        lengths = {axis: _length(axis, sizes) for axis in set().union(*self.shapes)}
        shapes = {tuple(map(lengths.__getitem__, axes)): name for axes, name in self.shapes.items()}
        largest = max(shapes, key=math.prod, default=())
        if math.prod(largest) < LIMIT:
            return None
        return f"the tensor {shapes[largest]!r} of shape {list(largest)} has 2³¹ elements or more"

    def longest(self, sizes_at: Callable[[int], Mapping[str, int]], most: int) -> int:
        """Return the greatest n up to `most` at which no tensor of `sizes_at(n)` is too large."""
        lengths = range(1, most + 1)
        return bisect.bisect_left(lengths, True, key=lambda n: bool(self.too_large(sizes_at(n))))

    def guard(self, model: ir.Model) -> bool:
        """Make `model` refuse the sizes at which a tensor is too large. Tell if there are any.

        ONNX Runtime's CUDA kernels crash or give wrong results there, and a server's config cannot
        bound an axis.
        """
        axes = {str(a) for v in model.graph.inputs for a in v.shape or () if not isinstance(a, int)}
        if not (relations := self._limits(axes)):
            return False
        earlier = set(model.graph)
        add_guards(model, Contract(relations=relations))
        for node in set(model.graph) - earlier:  # the contract's guards have the same names
            node.name = f"{node.name} (for CUDA)"
            node.outputs[0].name = f"cuda_{node.outputs[0].name}"
        NameFixPass()(model)
        return True

    def _limits(self, axes: Collection[str]) -> tuple[Relation, ...]:
        """Return a bound on each product of dynamic sizes that a tensor has."""
        factors: dict[tuple[str, ...], int] = {}  # dynamic sizes, and their largest fixed factor
        for shape in self.shapes:
            dynamic = tuple(sorted(str(a) for a in shape if not isinstance(_term(a, axes), int)))
            fixed = math.prod(a for a in shape if isinstance(a, int))
            if dynamic and fixed > 0:
                factors[dynamic] = max(fixed, factors.get(dynamic, 1))
        relations = []
        for sizes, fixed in sorted(factors.items()):
            text, most = "*".join(s if s in axes else f"({s})" for s in sizes), (LIMIT - 1) // fixed
            product = ("mul", *(_term(size, axes) for size in sizes))
            relations.append(Relation(f"{text} <= {most}", ("le", product, most)))
        return tuple(relations)


def on_cuda(model: ir.Model, wide_gather: bool = True) -> Volumes:
    """Collect the tensors on which the CUDA provider would crash, or be wrong, past 2³¹.

    `wide_gather` says that its `Gather` reads a table of any size. Its ops for experts always read
    weights of any size.
    """
    values: list[ir.Value | None] = []
    for node in model.graph.all_nodes():
        if node.domain == RUNTIME_DOMAIN:
            values += [*(v for v in node.inputs if v and not v.is_initializer()), *node.outputs]
        elif node.domain != DOMAIN and node.op_type not in _ANY_SIZE:
            skips_table = wide_gather and node.op_type == "Gather"
            values += [*(node.inputs[1:] if skips_table else node.inputs), *node.outputs]
    return Volumes(filter(None, values))


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    """Yield every tensor that a node of `model` reads or writes."""
    for node in model.graph.all_nodes():
        yield from filter(None, (*node.inputs, *node.outputs))


def _length(axis: int | ir.SymbolicDim, sizes: Mapping[str, int]) -> int:
    try:
        return int(evaluate(_term(axis, sizes), sizes))
    except ArithmeticError:
        return 1


def _term(axis: int | str | ir.SymbolicDim, known: Collection[str]) -> Term:
    """Return an axis's size in terms of the `known` axes, or 1 if the file does not give it."""
    if isinstance(axis, int):
        return axis
    if (text := str(axis)) in known:
        return text
    try:
        term = parse(text) or 1
        evaluate(term, dict.fromkeys(known, 1 << 10))
    except (ArithmeticError, KeyError, TypeError):
        return 1
    return term
