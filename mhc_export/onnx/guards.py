"""Nodes that make a run fail at input sizes for which the graph may be wrong.

ONNX has no assertion. A guard reshapes an input to its own shape, made longer if the guard is
broken, which ONNX does not allow. The node's name, which the error shows, gives the reason.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir
import sympy

from mhc_export.onnx.builder import Builder
from mhc_export.onnx.conditions import symbol
from mhc_export.onnx.limits import Limits
from mhc_export.onnx.proofs import DIVISIONS
from mhc_export.onnx.ranges import MARK
from mhc_export.options import Range
from mhc_export.progress import log

_INT, _REAL = ir.DataType.INT64, ir.DataType.DOUBLE
_NAMED_ONE_BY_ONE = 3  # inputs that share an axis. More, as in a cache, get one guard in all
_FOLDS = {name: name for name in ("Add", "Mul", "Max", "Min", "And", "Or")} | {
    "Equality": "Equal",
    "LessThan": "LessOrEqual",
    "StrictLessThan": "Less",
    "GreaterThan": "GreaterOrEqual",
    "StrictGreaterThan": "Greater",
    "IntTrueDiv": "Div",
    "FloatTrueDiv": "Div",
}
_ROUNDINGS = {
    "CeilToInt": "Ceil",
    "FloorToInt": "Floor",
    "RoundToInt": "Round",
    "ceiling": "Ceil",
    "floor": "Floor",
}


def add_guards(model: ir.Model, limits: Limits) -> list[str]:
    """Guard `limits`, and that axes of one name agree. Returns the conditions as text."""
    graph, conditions = model.graph, limits.conditions
    dynamic = [value for value in graph.inputs if _axes(value)]
    if not dynamic:
        return []
    sizes = _Sizes(graph)
    checks = dict(_range_checks(sizes, limits.ranges, graph)) | dict(sizes.agreements())
    relations = {}
    for relation in conditions.relations:
        try:
            relations[describe(relation)] = sizes.holds(relation)
        except NotImplementedError:
            log.warning("%s cannot be checked in ONNX, so its axes are fixed.", describe(relation))
            for axis in relation.free_symbols:
                fixed = sympy.Eq(axis, conditions.traced_sizes[axis.name])
                relations[describe(fixed)] = sizes.evaluate(fixed)
    if checks | relations:
        _enforce(graph, sizes.b, max(dynamic, key=lambda v: bool(v.uses())), checks | relations)
    return list(relations)


def describe(relation: Any) -> str:
    """A relation as users see it, in the report and in the name of its guard."""
    sign = getattr(relation, "rel_op", None)
    return f"{relation.lhs} {sign} {relation.rhs}" if sign else str(relation)


def _axes(value: ir.Value) -> dict[int, str]:
    return {i: str(size) for i, size in enumerate(value.shape or ()) if not isinstance(size, int)}


def _range_checks(
    sizes: "_Sizes", ranges: Mapping[str, Range], graph: ir.Graph
) -> Iterator[tuple[str, ir.Value]]:
    for axis, (lower, upper) in ranges.items():
        # An empty axis that every output has leaves nothing to be wrong.
        harmless = lower == 1 and all(axis in _axes(value).values() for value in graph.outputs)
        if lower > 0 and not harmless:
            yield f"{axis} >= {lower}", sizes.evaluate(symbol(axis) >= lower)
        if upper is not None:
            yield f"{axis} <= {upper}", sizes.evaluate(symbol(axis) <= upper)


def _enforce(graph: ir.Graph, b: Builder, source: ir.Value, checks: Mapping[str, ir.Value]) -> None:
    uses = [use for use in source.uses() if use.node.graph is not None]
    shape, guarded = b.Shape(source), source
    longer = b.Add(shape, b.ints(*(int(not isinstance(size, int)) for size in source.shape or ())))
    for text, holds in checks.items():
        guarded = b.Reshape(guarded, b.Where(holds, shape, longer), allowzero=1)
        guarded.type, guarded.shape = source.type, source.shape
        b.nodes[-1].name = f"{MARK} {text}"
    if len(graph):
        graph.insert_before(graph[0], b.nodes)
    else:
        graph.extend(b.nodes)
    for node, index in uses:
        node.replace_input_with(index, guarded)


class _Sizes:
    """Evaluates sympy expressions of the inputs' axes, as tensors of one element."""

    def __init__(self, graph: ir.Graph) -> None:
        self.b = Builder("guard_")
        self.places: dict[str, list[tuple[ir.Value, int]]] = {}
        for value in graph.inputs:
            for index, axis in _axes(value).items():
                self.places.setdefault(axis, []).append((value, index))
        self.evaluate = functools.cache(self._evaluate)

    def size(self, value: ir.Value, index: int) -> ir.Value:
        return self.b.Shape(value, start=index, end=index + 1)

    def agreements(self) -> Iterator[tuple[str, ir.Value]]:
        """Runtimes do not compare axes that share a name."""
        for axis, ((first, _), *others) in self.places.items():
            if len(others) > _NAMED_ONE_BY_ONE:
                sizes = [self.evaluate(symbol(axis)), *(self.size(*place) for place in others)]
                text = f"the axis {axis} to have one size in all inputs"
                yield text, self.b.Equal(self.b.Min(*sizes), self.b.Max(*sizes))
                continue
            for value, index in others:
                text = f"axis {index} of {value.name} to equal {axis} of {first.name}"
                yield text, self.b.Equal(self.evaluate(symbol(axis)), self.size(value, index))

    def holds(self, relation: Any) -> ir.Value:
        """A relation that would divide by zero does not hold."""
        divisions = (term for term in sympy.preorder_traversal(relation) if _may_fail(term))
        needs = [relation, *(sympy.Ne(term.args[1], 0, evaluate=False) for term in divisions)]
        return functools.reduce(self.b.And, map(self.evaluate, needs))

    def _evaluate(self, term: Any) -> ir.Value:
        b, kind = self.b, type(term).__name__
        if term.is_Symbol:
            return self.size(*self.places[term.name][0])
        if term.is_Integer:
            return b.ints(int(term))
        if term.is_Number:
            return b.Constant(value=ir.tensor([float(term)], dtype=_REAL))
        if kind in ("Pow", "PowByNatural") and term.args[1].is_Integer and term.args[1] > 0:
            return functools.reduce(b.Mul, [self.evaluate(term.args[0])] * int(term.args[1]))
        operands = [self.evaluate(argument) for argument in term.args]
        if _is_real(term) or any(map(_is_real, term.args)):
            operands = [b.Cast(operand, to=_REAL) for operand in operands]
        if _may_fail(term):
            operands[1] = b.Where(b.Equal(operands[1], b.ints(0)), b.ints(1), operands[1])
        if kind in _FOLDS:
            return functools.reduce(getattr(b, _FOLDS[kind]), operands)
        if kind in _ROUNDINGS:
            return b.Cast(getattr(b, _ROUNDINGS[kind])(*operands), to=_INT)
        match kind:
            case "Unequality":
                return b.Not(b.Equal(*operands))
            case "Not":
                return b.Not(*operands)
            case "Mod" | "PythonMod":
                return b.Mod(*operands)
            case "FloorDiv" | "CleanDiv":  # Div rounds towards zero
                return b.Div(b.Sub(operands[0], b.Mod(*operands)), operands[1])
            case "TruncToInt":
                return b.Cast(*operands, to=_INT)
            case "ToFloat":
                return operands[0]
        raise NotImplementedError(kind)


def _may_fail(term: Any) -> bool:
    return type(term).__name__ in DIVISIONS and not term.args[1].is_Number


def _is_real(term: Any) -> bool:
    return isinstance(term, sympy.Expr) and not term.is_integer
