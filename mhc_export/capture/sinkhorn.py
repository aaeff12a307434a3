"""Reads a Sinkhorn recipe off the expressions of C, by peeling one normalisation at a time."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from mhc_export.capture import algebra
from mhc_export.capture.algebra import Expr, Fn, NoMatchError, sole
from mhc_export.capture.formulas import Logit, read_logit, same
from mhc_export.capture.grid import cell_array
from mhc_export.spec import MAX_ROUNDS, SINKHORN, Mix

_ROWS, _COLUMNS = 1, 0  # the axis that a normalisation sums over


@dataclass(frozen=True)
class Comb:
    mix: Mix
    logits: tuple[Logit, ...]  # row-major, turned so that the first normalisation is by rows
    transposed: bool  # whether the matrix that was read is the transpose of that one
    rounds: int
    softmax_eps: float
    sinkhorn_eps: float


@dataclass(frozen=True)
class _Step:
    axis: int
    eps: float  # added to the sums
    offset: float  # added to the result
    gain: float  # of the result; the next step, or a factor at the end, must cancel it


def read_comb(cells: np.ndarray, h: int, log_domain: bool) -> Comb:
    """`cells` is M × M. The log domain has the same formula as plain division, so it is told."""
    steps: list[_Step] = []
    ratio, factor = cells.flat[0].multiple_of(Fn.RATIO)
    factor = factor if ratio and factor else 1.0
    unscaled = [Expr({p: c / factor for p, c in x.terms.items()}) for x in cells.flat]
    cells = cell_array(unscaled).reshape(cells.shape)
    while all(cell.variable.only(Fn.RATIO) for cell in cells.flat):
        step, cells = _peel(cells, steps[-1] if steps else None)
        steps.append(step)
    steps.reverse()
    exponentials = [cell.only(Fn.EXP) for cell in cells.flat]
    if not steps or not all(exponentials):
        raise NoMatchError("C is not a Sinkhorn normalisation of exponentials")

    gains = [step.gain for step in steps[:-1]] if any(s.eps or s.offset for s in steps) else []
    if not all(math.isclose(gain, 1, rel_tol=1e-12) for gain in [*gains, steps[-1].gain * factor]):
        raise NoMatchError("C's rows or columns are scaled to a sum other than 1")

    logits = cell_array([e.args[0] for e in exponentials if e]).reshape(cells.shape)
    transposed = steps[0].axis == _COLUMNS
    rows = logits.T if transposed else logits
    shifts = [[_shift(logit) for logit in row] for row in rows]
    shifted = any(shift.terms for row in shifts for shift in row)
    if shifted and (steps[0].eps or any(len(set(row)) > 1 for row in shifts)):
        raise NoMatchError("a maximum is subtracted from the logits and does not cancel")
    read = tuple(read_logit(logit - _shift(logit), len(cells), h) for logit in rows.flat)

    mix, rounds = _form(steps, shifted, log_domain)
    if rounds > MAX_ROUNDS:
        raise NoMatchError(f"it has more than {MAX_ROUNDS} Sinkhorn rounds")
    return Comb(mix, read, transposed, rounds, steps[0].offset, steps[-1].eps)


def _shift(logit: Expr) -> Expr:
    return Expr({product: c for product, c in logit.terms.items() if sole(product, Fn.MAX)})


def _peel(cells: np.ndarray, later: _Step | None) -> tuple[_Step, np.ndarray]:
    """The last normalisation of `cells`, and the matrix before it."""
    offset = same([cell.constant for cell in cells.flat], "the eps added to C")
    ratios = [cell.variable.only(Fn.RATIO).args for cell in cells.flat]
    tops, bottoms = (cell_array(part).reshape(cells.shape) for part in zip(*ratios, strict=True))
    for axis in (_ROWS, _COLUMNS):
        lines, divisors = (x if axis == _ROWS else x.T for x in (tops, bottoms))
        if not (divisors == divisors[:, :1]).all():
            continue
        if later and later.axis != axis and not later.eps and not offset:
            lines = _with_cancelled_scaling(lines, divisors[:, 0])
        weight = next(iter(divisors[0, 0].variable.terms.values()), 0)
        pairs = list(zip(map(algebra.total, lines), divisors[:, 0], strict=True))
        if weight > 0 and all(t.variable.scaled(weight) == d.variable for t, d in pairs):
            eps = same([d.constant / weight - t.constant for t, d in pairs], "sinkhorn_eps")
            return _Step(axis, eps, offset, 1 / weight), lines if axis == _ROWS else lines.T
    raise NoMatchError("a Sinkhorn step does not divide by the row or column sums")


def _with_cancelled_scaling(lines: np.ndarray, divisors: np.ndarray) -> np.ndarray:
    """Sinkhorn by scaling vectors divides K[i, j] by Σ_j K[i, j] / w[j].

    That is the row normalisation of K / w, times w, and the column normalisation that follows
    cancels w. So K / w stands for the earlier matrix. Other forms come back unchanged.
    """
    ratios = [ratio for term in divisors[0].terms if (ratio := sole(term, Fn.RATIO))]
    scaling = dict(ratio.args for ratio in ratios)
    if not all(top in scaling for top in lines[0]):
        return lines
    w = [scaling[top] for top in lines[0]]
    scaled = [algebra.atom(Fn.RATIO, *pair) for line in lines for pair in zip(line, w, strict=True)]
    return cell_array(scaled).reshape(lines.shape)


def _form(steps: list[_Step], shifted: bool, log_domain: bool) -> tuple[Mix, int]:
    """The form that has exactly these steps, and its round count."""
    if steps[0].offset < 0 or steps[-1].eps < 0 or any(step.offset for step in steps[1:]):
        raise NoMatchError("something other than an eps is added between Sinkhorn steps")
    # Exact forms that could overflow or underflow where the model's own does not are left out.
    eps = steps[-1].eps
    starts = ["softmax"] if shifted else ["exp", "softmax"]
    if log_domain and not eps and not steps[0].offset:
        starts = ["log"]
    for start, (mix, form) in itertools.product(starts, SINKHORN.items()):
        counted = steps[1:] if start == "softmax" else steps
        rounds, odd = divmod(len(counted) + form.skipped_steps, 2)
        by_rows = [step.axis == steps[0].axis for step in counted]
        # The first eps is read off a sum that also holds M offsets, which costs it digits.
        noise = 1e-12 * steps[0].offset
        if (
            form.start == start
            and rounds > 0
            and not odd
            and by_rows == [form.rows_first == (index % 2 == 0) for index in range(len(counted))]
            and all(math.isclose(step.eps, eps, rel_tol=1e-12, abs_tol=noise) for step in counted)
            and not (steps[0].eps if start == "softmax" else steps[0].offset)
            and not (start == "log" and eps)
        ):
            return mix, rounds
    raise NoMatchError("the Sinkhorn steps do not alternate in whole rounds with one eps")
