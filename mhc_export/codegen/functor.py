"""Writes a gate program as straight-line C++, with one variable for each cell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mhc_export.gates.program import Code, Program, Step

_OPERATORS = {Code.ADD: "+", Code.SUB: "-", Code.MUL: "*", Code.DIV: "/"}
_READS = {Code.PRODUCTS: "z({})", Code.SQUARES: "squares({})", Code.VALUES: "Math::Splat(base[{}])"}


class Function(NamedTuple):
    """The statements that give one result, and the rows of `fn` that they read."""

    lines: list[str]
    rows: list[int]


@dataclass(frozen=True)
class Functor:
    """A program's functions Pre, Post and Comb. Those for results that it lacks are empty."""

    program: Program
    functions: dict[str, Function]

    def rows_read(self, *names: str) -> int:
        """Count the leading rows of `fn` that hold all that these functions read."""
        return max((row + 1 for name in names for row in self.functions[name].rows), default=0)


def functor(program: Program) -> Functor:
    """Write `program` as C++. Each function computes only what its own result needs."""
    writer = _Writer()
    results = zip(("Pre", "Post", "Comb"), program.run(writer.apply, writer.repeat), strict=True)
    return Functor(program, {name: writer.function(cells) for name, cells in results})


class _Writer:
    """Interprets a program over arrays of variables' names."""

    def __init__(self) -> None:
        # Each line is written if one of the variables that it serves is needed.
        self._lines: list[tuple[Sequence[str], str]] = []
        self._sources: dict[str, Sequence[str]] = {}
        self._rows: dict[str, int] = {}
        self._in_scope: dict[str, str] = {}  # variables, by their expression
        self._indent = ""

    def function(self, cells: np.ndarray | None) -> Function:
        names = [] if cells is None else list(cells.flat)
        needed, pending = set(names), list(names)
        while pending:
            fresh = set(self._sources[pending.pop()]) - needed
            needed |= fresh
            pending += fresh
        lines = [line for served, line in self._lines if not needed.isdisjoint(served)]
        lines += [f"out[{index}] = {name};" for index, name in enumerate(names)]
        return Function(lines, sorted(row for name, row in self._rows.items() if name in needed))

    def apply(self, step: Step, args: list[np.ndarray]) -> np.ndarray:
        match step.code:
            case Code.PRODUCTS | Code.SQUARES | Code.VALUES:
                cells = [self._define(_READS[step.code].format(i)) for i in range(step.size)]
                if step.code is Code.PRODUCTS:
                    self._rows |= {name: row for row, name in enumerate(cells)}
            case Code.NUMBERS:
                cells = [self._define(f"Math::Splat({np.float32(x):.9e}f)") for x in step.data]
            case Code.TAKE:
                cells = np.concatenate([a.ravel() for a in args])[list(step.data)].tolist()
            case Code.SUM | Code.LARGEST:
                axes = [axis for axis, extent in enumerate(step.shape) if extent == 1]
                return self._fold(Code.ADD if step.code is Code.SUM else Code.MAX, args[0], axes)
            case Code.SOFTMAX | Code.LOG_SOFTMAX:
                shifted = self._each(Code.SUB, args[0], self._fold(Code.MAX, args[0], step.data))
                powers = self._each(Code.EXP, shifted)
                sums = self._fold(Code.ADD, powers, step.data)
                if step.code is Code.SOFTMAX:
                    return self._each(Code.MUL, powers, self._call("Reciprocal", sums))
                return self._each(Code.SUB, shifted, self._each(Code.LOG, sums))
            case Code.DIV if args[1].size < step.size:
                # Cells that share a divisor share its reciprocal, which a scale keeps in range.
                scales = self._call("DivisorScale", args[1])
                inverses = self._call("Reciprocal", self._each(Code.MUL, args[1], scales))
                return self._each(Code.MUL, self._each(Code.MUL, args[0], scales), inverses)
            case _:
                return self._each(step.code, *args)
        return np.array(cells, dtype=object).reshape(step.shape)

    def repeat(
        self, rounds: int, first: list[np.ndarray], body: Callable[..., list[np.ndarray]]
    ) -> list[np.ndarray]:
        carried = [_map(lambda name: self._declare("V", name, [name]), cells) for cells in first]
        names = [name for cells in carried for name in cells.flat]
        self._lines += [
            (names, f"MHC_GATES_LOOP for (int round = 0; round < {rounds}; ++round) {{")
        ]
        outer, self._indent = dict(self._in_scope), "  "
        # Copies first, as one carried variable may be the next value of another.
        results = [name for cells in body(*carried) for name in cells.flat]
        copies = [self._declare("const V", name, [name]) for name in results]
        for name, copy in zip(names, copies, strict=True):
            self._sources[name] = [*self._sources[name], copy]
            self._lines.append(([name], f"  {name} = {copy};"))
        self._in_scope, self._indent = outer, ""
        self._lines.append((names, "}"))
        return carried

    def _each(self, code: Code, *args: np.ndarray) -> np.ndarray:
        if code not in _OPERATORS:
            return self._call(code.name.title(), *args)
        return _map(lambda a, b: self._define(f"{a} {_OPERATORS[code]} {b}", a, b), *args)

    def _call(self, name: str, *args: np.ndarray) -> np.ndarray:
        return _map(lambda *names: self._define(f"Math::{name}({', '.join(names)})", *names), *args)

    def _fold(self, code: Code, cells: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        """Reduce over `axes` in pairs, which keeps the chain of dependent operations short."""
        for axis in axes:
            while (half := cells.shape[axis] // 2) > 0:
                left, right, odd = np.split(cells, [half, 2 * half], axis)
                cells = np.concatenate([self._each(code, left, right), odd], axis)
        return cells

    def _define(self, expression: str, *sources: str) -> str:
        if expression not in self._in_scope:
            self._in_scope[expression] = self._declare("const V", expression, sources)
        return self._in_scope[expression]

    def _declare(self, kind: str, expression: str, sources: Sequence[str]) -> str:
        name = f"v{len(self._sources)}"
        self._sources[name] = sources
        self._lines.append(([name], f"{self._indent}{kind} {name} = {expression};"))
        return name


def _map(function: Callable[..., str], *arrays: np.ndarray) -> np.ndarray:
    together = np.broadcast(*arrays)
    return np.array([function(*names) for names in together], dtype=object).reshape(together.shape)
