"""Defines `Call`, which gives a rule its arguments and its arithmetic, and the table of rules."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mhc_export.capture import algebra
from mhc_export.capture.algebra import AxesError, Expr, NoMatchError
from mhc_export.capture.grid import Axis, Dim, Grid, Operand, broadcast_dims, expressions_of, extent
from mhc_export.capture.recorder import NOT_LINEAR, Recorder, expression_array
from mhc_export.gates.program import MAX_STEP_CELLS, Code

TOO_MANY = "it makes more values for each token than gates are made from"
_MAX_WHOLE_POWER = 64


@dataclass(frozen=True)
class Call:
    """One node's arguments, as grids, constants and numbers, with methods for arithmetic on them.

    What is linear in the streams stays a polynomial, and so do sums over the width until they
    are put to use, so that parts of one projection become one row. The rest goes on the tape.
    """

    target: Any
    name: str
    args: dict[str, Any]
    shape: Any  # the result's shape, or a list of shapes if there are several results
    recorder: Recorder
    max_cells: int  # the most expressions that a tensor with a width may hold
    in_post: bool  # whether a stored vector of size H is a bias, as in POST, and not gates

    def grid(self, key: str = "input") -> Grid:
        """Return an argument that must depend on the streams."""
        if not isinstance(self.args[key], Grid):
            raise NoMatchError(f"its argument `{key}` does not come from the streams")
        return self.args[key]

    def dims(self) -> Sequence[int]:
        """Return the dimensions that a reduction names, or all of them if it names none."""
        dim = self.args.get("dim")
        return [dim] if isinstance(dim, int) else dim or range(len(self.grid().dims))

    def apply(self, code: Code, *operands: Operand) -> Grid:
        """Record an elementwise step on values of a token."""
        return self._recorded(code, *self._aligned(operands))

    def add(self, a: Operand, b: Operand, sign: int = 1) -> Grid:
        """Return a + b, or a − b if `sign` is -1."""
        dims, (x, y) = self._aligned([a, b])
        kinds = {_kind(x), _kind(y)}
        if not (kinds & {"wide", "zero"} or kinds <= {"number", "one"} or kinds == {"sum"}):
            return self._recorded(Code.ADD if sign > 0 else Code.SUB, dims, [x, y])
        y = y if sign > 0 else _each(lambda cell: cell.scaled(-1), y)
        if kinds == {"wide", "sum"}:
            pair = (x, y) if _kind(x) == "wide" else (y, x)
            centred = _each(self.recorder.less_mean, *pair)
            if all(cell is not None for cell in centred.flat):
                return Grid(centred, dims)
        if "wide" in kinds:
            x, y = self._sums_on_tape(x), self._sums_on_tape(y)
        return Grid(_each(Expr.__add__, x, y), dims)

    def sub(self, a: Operand, b: Operand) -> Grid:
        """Return a − b."""
        return self.add(a, b, -1)

    def mul(self, a: Operand, b: Operand) -> Any:
        """Return a · b. Both may be constants."""
        if isinstance(b, int | float) and b == 1:
            return a
        if not isinstance(a, Grid) and not isinstance(b, Grid):
            return _in_fp64(a) * _in_fp64(b)
        dims, (x, y) = self._aligned([a, b])
        kinds = {_kind(x), _kind(y)}
        if "wide" in kinds:
            x, y = self._sums_on_tape(x), self._sums_on_tape(y)
        elif not (kinds & {"zero", "one"} or kinds in ({"number"}, {"number", "sum"})):
            return self._recorded(Code.MUL, dims, [x, y])
        return Grid(_each(Expr.__mul__, x, y), dims)

    def div(self, a: Operand, b: Operand) -> Any:
        """Return a / b. Both may be constants."""
        if isinstance(b, int | float) and not b:
            raise NoMatchError("it divides by zero")
        kind = _kind(a.cells) if isinstance(a, Grid) else None
        if isinstance(b, Grid):
            if kind != "wide":
                return self.apply(Code.DIV, a, b)
            return self.mul(a, self.apply(Code.DIV, 1.0, b))
        if kind == "cell":
            return self.apply(Code.DIV, a, b)
        return self.mul(a, 1 / _in_fp64(b))

    def power(self, x: Operand, exponent: float) -> Any:
        """Raise `x`, which may be a constant, to a fixed power."""
        if not isinstance(x, Grid):
            return torch.as_tensor(x, dtype=torch.float64) ** exponent
        if exponent < 0:
            return self.div(1.0, self.power(x, -exponent))
        if exponent in (0, 1):
            return x if exponent else x.map(lambda _: algebra.number(1))
        if exponent == 0.5:
            return self.apply(Code.SQRT, x)
        if exponent % 1:
            return self.apply(Code.EXP, self.mul(self.apply(Code.LOG, x), exponent))
        if exponent > _MAX_WHOLE_POWER:
            raise NoMatchError(f"its exponent is above {_MAX_WHOLE_POWER}")
        half = self.power(x, exponent // 2)
        return self.mul(self.mul(half, half), x if exponent % 2 else 1)

    def sum(self, x: Grid, dims: Iterable[int]) -> Grid:
        """Sum along these dimensions, which stay with size 1."""
        chosen, over_width = x.along(dims)
        if over_width:
            x = x.map(self.recorder.sum_over_width)
        if _kind(x.cells) == "cell":
            return self._reduced(Code.SUM, x, chosen)
        kept = [d for d in range(len(x.dims)) if d not in chosen]
        count = math.prod(x.cells.shape[d] for d in chosen)
        lines = x.cells.transpose(kept + chosen).reshape(-1, count)
        return x.reduced(chosen, expression_array([algebra.total(line) for line in lines]))

    def mean(self, x: Grid, dims: Iterable[int]) -> Grid:
        """Average along these dimensions, which stay with size 1."""
        sums = self.sum(x, dims)
        return self.div(sums, math.prod(x.shape) // math.prod(sums.shape))

    def largest(self, x: Grid, dims: Iterable[int]) -> Grid:
        """Take the maximum along these dimensions, which stay with size 1."""
        return self._reduced(Code.LARGEST, x, x.along(dims)[0])

    def softmax(self, code: Code, x: Grid, d: int) -> Grid:
        """Record a SOFTMAX or LOG_SOFTMAX along a dimension."""
        (d,), over_width = x.along([d])
        if over_width:
            raise NoMatchError(NOT_LINEAR)
        cells = self.recorder.tape.softmax(code, self.recorder.cells(x.cells), d)
        return Grid(self.recorder.expressions(cells), x.dims)

    def _reduced(self, code: Code, x: Grid, chosen: list[int]) -> Grid:
        cells = self.recorder.tape.reduce(code, self.recorder.cells(x.cells), chosen)
        return x.reduced(chosen, self.recorder.expressions(cells))

    def _aligned(self, operands: Sequence[Operand]) -> tuple[tuple[Dim, ...], list[np.ndarray]]:
        """Broadcast the operands. Return the result's dimensions, and each one's expressions."""
        if not any(isinstance(x, Grid) for x in operands):
            raise NoMatchError("a part of it does not come from the streams")
        dims = broadcast_dims(operands, self.recorder.h if self.in_post else None)
        cells = math.prod(extent(dim, Axis.SMALL) for dim in dims)
        wide = any(axis is Axis.WIDTH for dim in dims for axis, _ in dim)
        if cells > (self.max_cells if wide else min(8 * self.max_cells, MAX_STEP_CELLS)):
            raise AxesError(TOO_MANY)
        return dims, [expressions_of(x, dims, self.recorder) for x in operands]

    def _recorded(self, code: Code, dims: tuple[Dim, ...], arrays: Sequence[np.ndarray]) -> Grid:
        cells = self.recorder.tape.apply(code, *map(self.recorder.cells, arrays))
        return Grid(self.recorder.expressions(cells), dims)

    def _sums_on_tape(self, x: np.ndarray) -> np.ndarray:
        """Put any sums over the width in `x` on the tape, so that they can multiply the streams."""
        if any(cell.is_sum for cell in x.flat) and _kind(x) != "wide":
            return self.recorder.expressions(self.recorder.cells(x))
        return x


def _kind(cells: np.ndarray) -> str:
    """Classify these expressions, which decides whether arithmetic on them goes on the tape.

    They are "wide" if any depends on h, "zero", "one" or "number" if all are constants, "sum" if
    all are sums over h that are not on the tape yet, and otherwise "cell".
    """
    flat = cells.ravel().tolist()
    if any(cell.varies for cell in flat):
        return "wide"
    if all(cell.is_number for cell in flat):
        values = {cell.constant for cell in flat}
        return "zero" if values == {0} else "one" if values == {1} else "number"
    return "sum" if all(cell.is_sum for cell in flat) else "cell"


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    together = np.broadcast(*arrays)
    return expression_array([function(*cells) for cells in together]).reshape(together.shape)


def _in_fp64(x: Any) -> Any:
    return x.double() if isinstance(x, torch.Tensor) else x


Rule = Callable[[Call], Grid | list[Grid]]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Make the decorated function the rule of these ATen ops."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
