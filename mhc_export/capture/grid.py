"""Holds symbolic tensors: an expression for each stream or gate, at any token and any h.

Every dimension is a product of factors, each of a known kind. The kinds, and not the sizes, say
which axis is which, so sizes may coincide. Whatever would move data between tokens, or between
positions along the width, is refused.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import torch

from mhc_export.capture import algebra
from mhc_export.capture.algebra import AxesError, Expr, NoMatchError
from mhc_export.capture.live import is_uniform
from mhc_export.capture.recorder import Recorder, expression_array

ACROSS_TOKENS = "it mixes values across tokens"


class Axis(Enum):
    """Says what the positions along one factor of a dimension stand for."""

    TOKEN = auto()
    SMALL = auto()  # streams, gates, rows of fn: each position has its own expression
    WIDTH = auto()


class Factor(NamedTuple):
    """A part of a dimension. The dimension [batch · streams] has two factors."""

    axis: Axis
    size: int


Dim = tuple[Factor, ...]  # outermost first; empty for size 1


def _merged(factors: Iterable[Factor]) -> Dim:
    """Join neighbouring factors of the same kind, and drop those of size 1."""
    result: list[Factor] = []
    for axis, size in factors:
        if result and result[-1].axis is axis:
            result[-1] = Factor(axis, result[-1].size * size)
        elif size != 1:
            result.append(Factor(axis, size))
    return tuple(result)


def layout_of(factors: Iterable[Factor]) -> Dim:
    """Return a tensor's factors, or none if they are [tokens, cells, width] in row-major order."""
    merged = _merged(factors)
    order = [factor.axis.value for factor in merged]
    return () if order == sorted(order) else merged


def extent(dim: Dim, axis: Axis | None = None) -> int:
    """Return the size of a dimension, or only of its factors of one kind."""
    return math.prod(size for kind, size in dim if axis is None or kind is axis)


def small(size: int) -> Dim:
    """Make a dimension that has its own expression at each position."""
    return (Factor(Axis.SMALL, size),) if size != 1 else ()


@dataclass(frozen=True, eq=False)
class Grid:
    """A symbolic tensor: an array of expressions, and the meaning of each dimension."""

    cells: np.ndarray  # of Expr, with one axis for each dimension: its small factors
    dims: tuple[Dim, ...]

    @classmethod
    def dense(cls, cells: Sequence[Expr], tokens: int, width: int) -> "Grid":
        """Make the flat tensor whose elements are [tokens, cells, width] in row-major order."""
        sizes = (tokens, len(cells), width)
        flat = _merged(Factor(axis, size) for axis, size in zip(Axis, sizes, strict=True))
        return cls(expression_array(cells), (flat,))

    @property
    def factors(self) -> Dim:
        """The factors of all the tensor's dimensions, outermost first."""
        return _merged(factor for dim in self.dims for factor in dim)

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape."""
        return tuple(map(extent, self.dims))

    def size(self, axis: Axis) -> int:
        """Return the product of the tensor's factors of one kind."""
        return math.prod(extent(dim, axis) for dim in self.dims)

    @property
    def is_dense(self) -> bool:
        """Whether the tensor is [tokens, cells, width] in row-major order. Any may be absent."""
        return not layout_of(self.factors)

    def map(self, function: Callable[[Expr], Expr]) -> "Grid":
        """Apply a function to each expression."""
        cells = expression_array([function(cell) for cell in self.cells.flat])
        return Grid(cells.reshape(self.cells.shape), self.dims)

    def reshape(self, shape: Sequence[int]) -> "Grid":
        """Give the same elements another shape. Splitting the width refuses the match."""
        pending = list(reversed(self.factors))
        dims = []
        for size in shape:
            dim = []
            while size != 1 and pending:
                axis, available = pending.pop()
                taken = min(size, available)
                if size % taken or available % taken or (axis is Axis.WIDTH and taken < available):
                    raise NoMatchError("it regroups the streams' elements")
                if taken < available:
                    pending.append(Factor(axis, available // taken))
                dim.append(Factor(axis, taken))
                size //= taken
            dims.append(tuple(dim))
        if pending or tuple(map(extent, dims)) != tuple(shape):
            raise NoMatchError("it changes the number of elements")
        return Grid(self.cells.reshape([extent(dim, Axis.SMALL) for dim in dims]), tuple(dims))

    def padded(self, rank: int) -> "Grid":
        """Add leading dimensions of size 1, up to this rank."""
        if not (missing := rank - len(self.dims)):
            return self
        return Grid(self.cells[(None,) * missing + (...,)], ((),) * missing + self.dims)

    def permute(self, order: Sequence[int]) -> "Grid":
        """Put the dimensions in this order. Reordering the tokens refuses the match."""
        tokens = [d for d in order if extent(self.dims[d], Axis.TOKEN) > 1]
        if tokens != sorted(tokens):
            raise AxesError("it reorders the tokens")
        return Grid(self.cells.transpose(order), tuple(self.dims[d] for d in order))

    def with_dim(self, d: int, dim: Dim, cells: np.ndarray) -> "Grid":
        """Return a grid with these expressions, and with dimension `d` replaced by `dim`."""
        dims = list(self.dims)
        dims[d] = dim
        return Grid(cells, tuple(dims))

    def _unit(self, d: int) -> Dim:
        """Return the factors of one item along dimension `d`: none, or a stream's width."""
        dim = self.dims[d]
        unit = dim[1:] if dim and dim[0].axis is Axis.SMALL else dim
        if extent(unit, Axis.TOKEN) > 1:
            raise AxesError(ACROSS_TOKENS)
        if len(unit) > 1:
            raise NoMatchError("it regroups the streams' elements")
        return unit

    def take(self, d: int, positions: Sequence[int]) -> "Grid":
        """Select these positions along dimension `d`."""
        if positions == range(extent(self.dims[d])):
            return self
        unit = self._unit(d)
        step = extent(unit)
        if step > 1:
            run = isinstance(positions, range) and positions.step == 1
            if not run or not positions or positions[0] % step or len(positions) % step:
                raise NoMatchError("it takes a part of the width")
            positions = range(positions[0] // step, (positions[0] + len(positions)) // step)
        return self.with_dim(d, small(len(positions)) + unit, self.cells.take(positions, d))

    def along(self, dims: Iterable[int]) -> tuple[list[int], bool]:
        """Check a reduction's dimensions. Return them sorted, and whether they span the width."""
        if not self.dims:
            raise NoMatchError("it reduces a single number")
        chosen = sorted({d % len(self.dims) for d in dims})
        factors = tuple(factor for d in chosen for factor in self.dims[d])
        if extent(factors, Axis.TOKEN) > 1:
            raise AxesError(ACROSS_TOKENS)
        return chosen, extent(factors, Axis.WIDTH) > 1

    def reduced(self, chosen: Sequence[int], cells: np.ndarray) -> "Grid":
        """Return a reduction's result: these expressions, with size 1 in the `chosen` axes."""
        dims = tuple(() if d in chosen else dim for d, dim in enumerate(self.dims))
        return Grid(cells.reshape([extent(dim, Axis.SMALL) for dim in dims]), dims)


Operand = Grid | torch.Tensor | float


def concatenate(parts: Sequence[Operand], d: int) -> Grid:
    """Join the parts along dimension `d`."""
    grids = [part for part in parts if isinstance(part, Grid)]
    if len(grids) < len(parts):
        raise NoMatchError("it joins the streams or gates with a constant")
    if len(grids) == 1:
        return grids[0]
    unit = grids[0]._unit(d)
    if len({(grid._unit(d), grid.with_dim(d, (), grid.cells).dims) for grid in grids}) > 1:
        raise NoMatchError("it joins tensors of different layouts")
    cells = np.concatenate([grid.cells for grid in grids], d)
    return grids[0].with_dim(d, small(cells.shape[d]) + unit, cells)


def broadcast_dims(operands: Sequence[Operand], width: int | None = None) -> tuple[Dim, ...]:
    """Return the dimensions of an elementwise result. At least one operand must be a Grid.

    If no operand has a width, a constant's last dimension is taken for the width if its size is
    `width`.
    """
    shapes = [x.shape for x in operands if isinstance(x, Grid | torch.Tensor)]
    rank = max(map(len, shapes))
    grids = [x.padded(rank) for x in operands if isinstance(x, Grid)]
    widest = max(grid.size(Axis.WIDTH) for grid in grids)
    dims = []
    for d in range(rank):
        # A dimension that is only small yields to one that holds tokens or the width.
        found = sorted((g.dims[d] for g in grids if g.dims[d]), key=lambda x: x == small(extent(x)))
        size = max(shape[d - rank] for shape in shapes if rank - d <= len(shape))
        if not found and (size, widest, d) == (width, 1, rank - 1):
            found, widest = [(Factor(Axis.WIDTH, size),)], size
        dims.append(found[0] if found else small(size))
    factors = tuple(factor for dim in dims for factor in dim)
    if extent(factors, Axis.TOKEN) != grids[0].size(Axis.TOKEN):
        raise AxesError(ACROSS_TOKENS)
    if extent(factors, Axis.WIDTH) > widest:
        raise NoMatchError("it mixes values along the width")
    return tuple(dims)


def expressions_of(x: Operand, dims: Sequence[Dim], recorder: Recorder) -> np.ndarray:
    """Return the expressions of `x`, ready to broadcast against a grid with these dimensions."""
    if isinstance(x, torch.Tensor):
        return _stored(x.reshape((1,) * (len(dims) - x.dim()) + tuple(x.shape)), dims, recorder)
    if not isinstance(x, Grid):
        return expression_array([algebra.number(x)]).reshape((1,) * len(dims))
    x = x.padded(len(dims))
    cells = x.cells
    for d, (own, wanted) in enumerate(zip(x.dims, dims, strict=True)):
        if own and own != wanted:
            first = cells.take([0], d)
            if own != small(extent(own)) or not (cells == first).all():
                raise NoMatchError("it pairs axes of different meaning")
            cells = first
    return cells


def _stored(tensor: torch.Tensor, dims: Sequence[Dim], recorder: Recorder) -> np.ndarray:
    """Return the expressions of a constant tensor whose dimensions have these meanings."""
    present = [dim if size != 1 else () for dim, size in zip(dims, tensor.shape, strict=True)]
    factors = [factor for dim in present for factor in dim]
    tensor = tensor.reshape([factor.size for factor in factors])
    for d, factor in enumerate(factors):
        if factor.axis is Axis.TOKEN:
            if not is_uniform(tensor, d):
                raise AxesError("it uses a constant that differs between tokens")
            tensor = tensor.narrow(d, 0, 1)
    widths = [d for d, factor in enumerate(factors) if factor.axis is Axis.WIDTH]
    if widths:
        rows = tensor.movedim(widths[0], -1).reshape(-1, factors[widths[0]].size)
        cells = expression_array(recorder.vectors(rows))
    else:
        cells = recorder.stored(tensor)
    return cells.reshape([extent(dim, Axis.SMALL) for dim in present])
