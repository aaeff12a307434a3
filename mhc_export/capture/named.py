"""Recognises the gates of the named ops, and an RMSNorm, in the plain ways of writing them.

Whatever is not recognised here becomes a generated op, which is as fast. Named ops need no code
of their own in a library, and `diagnose` knows their rounds.
"""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from mhc_export.capture import algebra
from mhc_export.capture.algebra import Expr, NoMatchError, Source, Term
from mhc_export.capture.recorder import Recorder, RowPart, expression_array
from mhc_export.gates.program import Code
from mhc_export.gates.tape import Cells
from mhc_export.spec import MAX_ROUNDS, SINKHORN, Mix, Recipe, Slot

_ROWS, _COLUMNS = 1, 0  # the axis that a normalisation sums over
_MAX_DEPTH = 32  # the deepest arithmetic between two functions that is multiplied out
_Item = TypeVar("_Item")


class Named(NamedTuple):
    """Gates that a named op computes, with its parameters in fp64."""

    mix: Mix
    recipe: Recipe
    parameters: dict[Slot, Tensor]


class _Logit(NamedTuple):
    """One logit: Σ coefficient · (a row's product) / sqrt(mean(R²) + rms_eps) + bias."""

    rows: dict[int, Expr]  # each coefficient, like the bias, is made of numbers and live cells
    rms_eps: float
    bias: Expr


def read_gates(recorder: Recorder, gates: Sequence[Sequence[Expr] | None]) -> Named | None:
    """Recognise the gates as those of a named op, or return None.

    `gates` are pre, and then post and C if the op has them. A gate that nothing uses is None.
    """
    with suppress(NoMatchError):
        return _Reader(recorder).gates(gates)
    return None


def read_rms_norm(recorder: Recorder, x: Expr) -> tuple[Term, float, float] | None:
    """Return the term, gain and eps if `x` is an RMSNorm of the recorder's one stream."""
    if len(x.terms) == 1:
        ((term, coefficient),) = x.terms.items()
        if term.streams == ((Source.STREAM, 0),) and not term.summed:
            with suppress(NoMatchError):
                reader = _Reader(recorder)
                factor = reader.expanded(Expr({Term(term.cells): coefficient}))
                ((product, gain),) = _exactly(1, factor.terms.items())
                (inverse,) = _exactly(1, product.cells)
                more, eps = reader.norm(inverse)
                return term, gain * more, eps
    return None


def _require(condition: object) -> None:
    if not condition:
        raise NoMatchError("it is not a named op's formula")


def _exactly(count: int, items: Collection[_Item]) -> Collection[_Item]:
    _require(len(items) == count)
    return items


def _same(values: Sequence[float]) -> float:
    """Return the one value that all of these have, or refuse the match."""
    _require(values and all(math.isclose(v, values[0], rel_tol=1e-12) for v in values))
    return values[0]


class _Reader:
    """Multiplies out the tape's arithmetic, to compare it with the named ops' formulas.

    In the results, a cell `~c` stands for 1 / c. Each method raises NoMatchError if the formula is
    another.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.tape = recorder, recorder.tape
        self._expanded: dict[int, Expr] = {}
        self._norms: dict[int, tuple[float, float]] = {}

    def gates(self, gates: Sequence[Sequence[Expr] | None]) -> Named:
        """Read the variant, the recipe and the parameters off the gates."""
        m, mix, recipe = self.recorder.m, Mix.IDENTITY, Recipe(pre_eps=0.0)
        groups: list[list[_Logit]] = [[] for _ in gates]
        for index, gate in enumerate(gates):
            if gate is None:
                continue
            cells = self.recorder.cells(expression_array(gate).reshape(m, -1))
            if index == 2:
                mix, recipe, cells = self.sinkhorn(cells, recipe)
            else:
                multiplier, eps, cells = self.sigmoid(cells)
                _require(index or multiplier == 1)
                fields = {"post_mult": multiplier, "post_eps": eps} if index else {"pre_eps": eps}
                recipe = replace(recipe, **fields)  # type: ignore[arg-type]
            groups[index] = [self.logit(cell) for cell in cells.ravel().tolist()]
        rms_eps = _same([logit.rms_eps for group in groups for logit in group])
        return Named(mix, replace(recipe, rms_eps=rms_eps), self.parameters(groups))

    def parameters(self, groups: Sequence[Sequence[_Logit]]) -> dict[Slot, Tensor]:
        """Build `fn`, `scale` and `base`. A group that the model does not use gets zeros."""
        recorder, m, one = self.recorder, self.recorder.m, algebra.number(1)
        rows: list[list[RowPart]] = []
        base, scales = [], []
        for logits, count in zip(groups, (m, m, m * m), strict=False):
            factors = [factor for logit in logits for factor in logit.rows.values()]
            # Numbers that differ within a group cannot be its scale, and go into fn.
            shared = bool(factors) and all(factor == factors[0] for factor in factors)
            _require(shared or all(factor.is_number for factor in factors))
            scales.append(factors[0] if shared else one)
            for logit in logits or [_Logit({}, 0.0, algebra.number(0))] * count:
                base.append(logit.bias)
                rows.append([])
                for cell, factor in logit.rows.items():
                    gain = 1.0 if shared else factor.constant
                    rows[-1] += [
                        part._replace(coefficient=part.coefficient * gain)
                        for part in recorder.rows[cell]
                    ]
        scale, bias = recorder.values(scales), recorder.values(base)
        return {Slot.FN: recorder.fn(rows), Slot.SCALE: scale, Slot.BASE: bias}

    def expanded(self, x: Expr) -> Expr:
        """Write `x` as a polynomial in the inputs and in the results of functions."""
        return algebra.total(
            reduce(self._times, map(self._cell, term.cells), algebra.number(coefficient))
            for term, coefficient in x.terms.items()
        )

    def _cell(self, cell: int, depth: int = 0) -> Expr:
        if cell not in self._expanded:
            self._expanded[cell] = self._expand(cell, depth)
        return self._expanded[cell]

    def _expand(self, cell: int, depth: int) -> Expr:
        code = self.tape.code(cell)
        if code in (Code.NUMBERS, Code.VALUES) and cell not in self.recorder.live:
            return Expr({algebra.ONE: self.tape.constant(cell)})
        if code not in (Code.ADD, Code.SUB, Code.MUL, Code.DIV, Code.SUM):
            return algebra.of_cell(cell)
        _require(depth < _MAX_DEPTH)
        cells = [int(one) for operand in self.tape.operands(np.array(cell)) for one in operand.flat]
        if code is Code.MUL and cells[0] == cells[1] and self.tape.code(cells[0]) is Code.SQRT:
            return self._cell(self._argument(cells[0]), depth + 1)
        parts = [self._cell(one, depth + 1) for one in cells]
        if code is Code.DIV:
            ((term, factor),) = _exactly(1, parts[1].terms.items())
            _require(factor)
            parts[1] = Expr({Term(tuple(sorted(~one for one in term.cells))): 1 / factor})
        if code in (Code.MUL, Code.DIV):
            return self._times(*parts)
        return self._plus([parts[0], parts[1].scaled(-1)] if code is Code.SUB else parts)

    # A stored number may be 0, and what it multiplies must still show the structure.
    @staticmethod
    def _times(a: Expr, b: Expr) -> Expr:
        _require(len(a.terms) * len(b.terms) <= 64)
        return _Reader._plus(
            [
                Expr({Term(tuple(sorted(p.cells + q.cells))): c * d})
                for p, c in a.terms.items()
                for q, d in b.terms.items()
            ]
        )

    @staticmethod
    def _plus(parts: Sequence[Expr]) -> Expr:
        terms: dict[Term, float] = {}
        for term, coefficient in (item for part in parts for item in part.terms.items()):
            terms[term] = terms.get(term, 0.0) + coefficient
        return Expr(terms)

    def _argument(self, cell: int) -> int:
        return int(self.tape.operands(np.array(cell))[0])

    def norm(self, inverse: int) -> tuple[float, float]:
        """Return the gain and eps, where the factor `inverse` is gain / sqrt(mean(R²) + eps)."""
        if inverse not in self._norms:
            _require(inverse < 0 and self.tape.code(~inverse) is Code.SQRT)
            inside = self._cell(self._argument(~inverse))
            shares = {term.cells: c for term, c in inside.variable.terms.items()}
            each = {(cell,) for cell in self.tape.squares.tolist()}
            _require(shares.keys() in (each, {(int(self.tape.all_squares),)}))
            factor = self.recorder.m * self.recorder.h * _same(list(shares.values()))
            _require(factor > 0 and inside.constant >= 0)
            self._norms[inverse] = factor**-0.5, inside.constant / factor
        return self._norms[inverse]

    def logit(self, cell: int) -> _Logit:
        """Read a cell as a normalised projection plus a bias."""
        live, rows, epsilons = self.recorder.live, dict[int, Expr](), []
        bias = algebra.number(0)
        for term, coefficient in self._cell(cell).terms.items():
            factor = Expr({Term(tuple(one for one in term.cells if one in live)): coefficient})
            if not (others := [one for one in term.cells if one not in live]):
                bias += factor
                continue
            inverse, row = _exactly(2, others)
            parts = self.recorder.rows.get(row)
            _require(parts and all(part.stream[0] is Source.STREAM for part in parts))
            gain, eps = self.norm(inverse)
            rows[row] = rows.get(row, algebra.number(0)) + factor.scaled(gain)
            epsilons.append(eps)
        return _Logit(rows, _same(epsilons), bias)

    def sigmoid(self, cells: Cells) -> tuple[float, float, Cells]:
        """Return k, eps and the logits, where each cell is k · sigmoid(logit) + eps."""
        multipliers, epsilons, logits = [], [], []
        for x in map(self._cell, cells.ravel().tolist()):
            ((term, multiplier),) = _exactly(1, x.variable.terms.items())
            (cell,) = _exactly(1, term.cells)
            _require(cell >= 0 and self.tape.code(cell) is Code.SIGMOID)
            multipliers.append(multiplier)
            epsilons.append(x.constant)
            logits.append(self._argument(cell))
        return _same(multipliers), _same(epsilons), np.array(logits)

    def sinkhorn(self, comb: Cells, recipe: Recipe) -> tuple[Mix, Recipe, Cells]:
        """Undo one normalisation after another, and return C's variant, recipe and logits."""
        steps: list[tuple[int, float]] = []  # each one's axis and eps, the last one first
        start, offset = "exp", 0.0
        if self.tape.common_code(comb) is Code.EXP:
            start, (comb,) = "log", self.tape.operands(comb)
        while self.tape.common_code(comb) is (Code.LOG_SOFTMAX if start == "log" else Code.DIV):
            comb, other = self.tape.operands(comb)
            eps = 0.0
            if start != "log":
                sums, eps = self._less_eps(other)
                _require(self.tape.common_code(sums) is Code.SUM)
                (other,) = self.tape.operands(sums)
            steps.append((_axis(comb, other), eps))
        if start == "exp":
            comb, offset = self._less_eps(comb)
            code = self.tape.common_code(comb)
            _require(code is Code.SOFTMAX or (code is Code.EXP and not offset))
            start, (comb, *lines) = code.name.lower(), self.tape.operands(comb)  # type: ignore[union-attr]
        _require(steps)
        # The op turns the logits so that its start, or else its first step, is by rows.
        rows = _axis(comb, *lines) if start == "softmax" else steps[-1][0]
        by_rows = [axis == rows for axis, _ in reversed(steps)]
        for mix, form in SINKHORN.items():
            rounds, odd = divmod(len(steps) + form.skipped_steps, 2)
            alternating = [form.rows_first == (index % 2 == 0) for index in range(len(steps))]
            if form.start == start and not odd and by_rows == alternating and rounds <= MAX_ROUNDS:
                found = replace(
                    recipe,
                    softmax_eps=offset,
                    sinkhorn_eps=_same([eps for _, eps in steps]),
                    sinkhorn_iters=rounds,
                    transpose_comb=int(rows == _COLUMNS),
                )
                return mix, found, comb.T if rows == _COLUMNS else comb
        raise NoMatchError("its steps do not alternate in whole rounds")

    def _less_eps(self, cells: Cells) -> tuple[Cells, float]:
        """Return x and eps, where the cells are x + eps. The eps may be 0."""
        if self.tape.common_code(cells) is Code.ADD:
            operands = self.tape.operands(cells)
            for x, eps in (operands, operands[::-1]):
                if self.tape.common_code(eps) in (Code.NUMBERS, Code.VALUES):
                    _require(self.recorder.live.keys().isdisjoint(eps.flat))
                    value = _same([self.tape.constant(cell) for cell in set(eps.ravel().tolist())])
                    _require(value >= 0)
                    return x, value
        return cells, 0.0


def _axis(matrix: Cells, lines: Cells) -> int:
    """Return _ROWS if `lines`, [M, M, M], holds each cell's row, and _COLUMNS if its column."""
    _require(lines.shape == (len(matrix),) * 3)
    if (lines == matrix[:, None]).all():
        return _ROWS
    _require((lines == matrix.T[None]).all())
    return _COLUMNS
