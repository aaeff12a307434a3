"""Nodes that make a run fail at input sizes which the file's contract does not allow.

ONNX has no assertion. A guard reshapes an input to its own shape, made longer if the guard is
broken, which ONNX does not allow. The node's name, which the error shows, gives the reason.
"""

import functools
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from mhc_export.onnx.builder import Builder
from mhc_export.onnx.cache_inputs import EARLIER_TOKENS, is_updated_in_place
from mhc_export.options import Range
from mhc_export.sizes.contract import Contract
from mhc_export.sizes.terms import Term, parts

MARK = "mhc-export: this file needs"  # starts the name of each guard

_INT, _REAL = ir.DataType.INT64, ir.DataType.DOUBLE
# Up to this many inputs that repeat an axis get a guard each. More, as in a cache, share one.
_NAMED_ONE_BY_ONE = 3
_FOLDS = {name: name.title() for name in ("add", "mul", "max", "min", "and", "or")} | {
    "eq": "Equal",
    "le": "LessOrEqual",
    "lt": "Less",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "truediv": "Div",
}
_ROUNDINGS = ("ceil", "floor", "round", "trunc")


def add_guards(model: ir.Model, contract: Contract) -> None:
    """Make `model` refuse the sizes outside `contract`, and axes of one name that differ."""
    graph = model.graph
    dynamic = [value for value in _guarded(graph) if _axes(value)]
    if not dynamic:
        return
    sizes = SizeNodes(graph)
    checks = dict(_range_checks(sizes, contract.ranges, graph)) | dict(sizes.agreements())
    checks |= {text: sizes.holds(term) for text, term in contract.relations}
    if checks:
        # A runtime would drop the guards of an input that nothing reads.
        source = next((value for value in dynamic if value.uses()), dynamic[0])
        _enforce(graph, sizes.b, source, checks)


def _guarded(graph: ir.Graph) -> list[ir.Value]:
    """Return the inputs whose sizes the guards read.

    A fused attention's cache is left out: it may be longer than the tokens in it, and that op
    checks it.
    """
    return [value for value in graph.inputs if not is_updated_in_place(value)]


def _axes(value: ir.Value) -> dict[int, str]:
    """Return the name of each dynamic axis of `value`, by its index."""
    return {i: str(size) for i, size in enumerate(value.shape or ()) if not isinstance(size, int)}


def _range_checks(
    sizes: "SizeNodes", ranges: Mapping[str, Range], graph: ir.Graph
) -> Iterator[tuple[str, ir.Value]]:
    """Yield the text of each bound on an axis, with a tensor that tells whether it holds."""
    for axis, (lower, upper) in ranges.items():
        # If every output has this axis, a size of 0 gives empty results, which cannot be wrong.
        harmless = lower == 1 and all(axis in _axes(value).values() for value in graph.outputs)
        if lower > 0 and not harmless:
            yield f"{axis} >= {lower}", sizes.evaluate(("ge", axis, lower))
        if upper is not None:
            yield f"{axis} <= {upper}", sizes.evaluate(("le", axis, upper))


def _enforce(graph: ir.Graph, b: Builder, source: ir.Value, checks: Mapping[str, ir.Value]) -> None:
    """Pass the input `source` through one guard for each check, before any node reads it."""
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


class SizeNodes:
    """Writes nodes that compute terms from the inputs' sizes, as tensors of one element.

    The nodes collect in `b`, and the caller inserts them into the graph.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.b = Builder("guard_")
        self.places: dict[str, list[tuple[ir.Value, int]]] = {}
        for value in _guarded(graph):
            for index, axis in _axes(value).items():
                self.places.setdefault(axis, []).append((value, index))
        self._known: dict[str, ir.Value] = {}  # by text, since 2 and 2.0 are equal as keys
        buffers = filter(is_updated_in_place, graph.inputs)
        self._of_buffers = {axis for v in buffers for axis in _axes(v).values()} - set(self.places)

    def evaluate(self, term: Term) -> ir.Value:
        """Return the value of `term`. Each term gets its nodes only once."""
        if repr(term) not in self._known:
            self._known[repr(term)] = self._evaluate(term)
        return self._known[repr(term)]

    def size(self, value: ir.Value, index: int) -> ir.Value:
        """Return the size of the axis `index` of `value`."""
        return self.b.Shape(value, start=index, end=index + 1)

    def agreements(self) -> Iterator[tuple[str, ir.Value]]:
        """Yield checks that axes of one name have one size, which runtimes do not test."""
        for axis, ((first, _), *others) in self.places.items():
            if len(others) > _NAMED_ONE_BY_ONE:
                sizes = [self.evaluate(axis), *(self.size(*place) for place in others)]
                text = f"the axis {axis} to have one size in all inputs"
                yield text, self.b.Equal(self.b.Min(*sizes), self.b.Max(*sizes))
                continue
            for value, index in others:
                text = f"axis {index} of {value.name} to equal {axis} of {first.name}"
                yield text, self.b.Equal(self.evaluate(axis), self.size(value, index))

    def holds(self, relation: Term) -> ir.Value:
        """Return whether `relation` is true. It is false where it would divide by zero."""
        divisors = (("ne", term[2], 0) for term in parts(relation) if _may_fail(term))  # type: ignore[index]
        return self.evaluate(("and", relation, *divisors))

    def _evaluate(self, term: Term) -> ir.Value:
        b = self.b
        if isinstance(term, str) and term in self._of_buffers:
            # Count the tokens in such a buffer, since its axis includes the spare room.
            return self.evaluate(EARLIER_TOKENS)
        if isinstance(term, str):
            return self.size(*self.places[term][0])
        if isinstance(term, int):
            return b.ints(term)
        if isinstance(term, float):
            return b.Constant(value=ir.tensor([term], dtype=_REAL))
        kind, operands = term[0], [self.evaluate(operand) for operand in term[1:]]
        if _may_fail(term):
            operands[1] = b.Where(b.Equal(operands[1], b.ints(0)), b.ints(1), operands[1])
        if kind in _ROUNDINGS or _is_real(term) or any(map(_is_real, term[1:])):
            operands = [b.Cast(operand, to=_REAL) for operand in operands]
        match kind:
            case "ne":
                return b.Not(b.Equal(*operands))
            case "not":
                return b.Not(*operands)
            case "mod":
                return b.Mod(*operands)
            case "floordiv":  # Div rounds towards zero
                return b.Div(b.Sub(operands[0], b.Mod(*operands)), operands[1])
            case "ceil" | "floor" | "round":
                return b.Cast(getattr(b, kind.title())(*operands), to=_INT)
            case "trunc":
                return b.Cast(*operands, to=_INT)
            case "float":
                return operands[0]
        return functools.reduce(getattr(b, _FOLDS[kind]), operands)


def _may_fail(term: Term) -> bool:
    """Tell whether `term` divides by a size, which may be zero."""
    divides = isinstance(term, tuple) and term[0] in ("floordiv", "mod")
    return divides and not isinstance(term[2], int)  # type: ignore[index]


def _is_real(term: Term) -> bool:
    if not isinstance(term, tuple):
        return isinstance(term, float)
    arithmetic = term[0] in ("add", "mul", "max", "min")
    return term[0] in ("truediv", "float") or (arithmetic and any(map(_is_real, term[1:])))
