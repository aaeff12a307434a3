"""Puts a region's arithmetic on a tape, and keeps the weights that its sums over the width use."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mhc_export.capture import algebra
from mhc_export.capture.algebra import Expr, NoMatchError, Source, Stream, Term
from mhc_export.capture.folding import Product, Row, sums_of_products
from mhc_export.capture.live import LiveTensor, identity, is_live, picks_of
from mhc_export.gates.evaluate import evaluate
from mhc_export.gates.program import Code, Program, ProgramError
from mhc_export.gates.tape import Cells, Tape

NOT_LINEAR = "it applies a function to each element of the streams, and not to their projection"
_CENTRED_AND_NOT = "it uses the streams both with and without their mean"


class RowPart(NamedTuple):
    """The part of a row of `fn` that meets one stream: a number times some stored vectors."""

    stream: Stream
    weights: tuple[int, ...]
    coefficient: float


class Generated(NamedTuple):
    """A gate program with its parameters, in fp64."""

    program: Program
    fn: Tensor
    base: Tensor


def expression_array(expressions: Sequence[Expr]) -> np.ndarray:
    """Make a one-dimensional numpy array of these expressions."""
    return np.fromiter(expressions, dtype=object, count=len(expressions))


class Recorder:
    """Records the formulas of one region, for `m` streams of width `h`.

    A sum over h of streams times stored vectors becomes a row of `fn`, and all other arithmetic on
    a token's values becomes steps of the tape.
    """

    def __init__(self, m: int, h: int) -> None:
        self.m, self.h, self.tape = m, h, Tape(m)
        self.rows: dict[
            int, tuple[RowPart, ...]
        ] = {}  # each row of `fn`, by the cell of its product
        self._row_cells: dict[tuple[RowPart, ...], int] = {}
        self._weights: list[Row] = []
        self._weight_numbers: dict[tuple[int, ...], int] = {}
        self._group_sums: dict[Source, list[int]] = {}
        # What each cell of a live tensor holds: an element, or a sum over h of stored vectors.
        self.live: dict[int, Row | tuple[int, ...]] = {}
        self._live_cells: dict[int | tuple[int, ...], Cells] = {}

    def vectors(self, table: Tensor) -> list[Expr]:
        """Return an expression for the value at h of each row of a stored matrix [n, H]."""
        found = []
        for index in range(len(table)):
            key: tuple[int, ...] = (identity(table), index)
            if not is_live(table):
                key = (table[index].data_ptr(), table.stride(1), table.dtype.itemsize)
            if key not in self._weight_numbers:
                self._weight_numbers[key] = len(self._weights)
                self._weights.append(Row(table, index))
            found.append(Expr({Term(weights=(self._weight_numbers[key],)): 1.0}))
        return found

    def stored(self, values: Tensor) -> np.ndarray:
        """Return an expression for each element of a small stored tensor."""
        if isinstance(values, LiveTensor):
            whole, places = picks_of(values)
            table = whole.reshape(-1, 1)
            rows = [Row(table, index) for index in range(len(table))]
            return self._live_values(identity(table), rows)[places.reshape(-1).numpy()].reshape(
                values.shape
            )
        if not values.isfinite().all():
            raise NoMatchError("it uses a constant that is NaN or infinite")
        return self.expressions(self.tape.values(values.double().numpy()))

    def _live_values(
        self, key: int | tuple[int, ...], sources: Sequence[Row | tuple[int, ...]]
    ) -> np.ndarray:
        """Return cells for stored numbers that have no value yet, and note their `sources`."""
        if key not in self._live_cells:
            # On the tape they are NaN, which equals no other value.
            cells = self._live_cells[key] = self.tape.values([math.nan] * len(sources))
            self.live.update(zip(cells.tolist(), sources, strict=True))
        return self.expressions(self._live_cells[key])

    def unknown(self, count: int) -> list[Expr]:
        """Make values of a token that no program can compute, such as gates from elsewhere."""
        return list(self.expressions(self.tape.products(count, projected=False)))

    def product(self, weights: Sequence[int], factor: float = 1.0) -> Tensor:
        """Multiply these stored vectors and a number, giving a tensor [H]."""
        return sums_of_products([[self._factors(weights, factor)]], self.h).reshape(-1)

    def _factors(self, weights: Sequence[int], factor: float = 1.0) -> Product:
        return Product(factor, tuple(self._weights[weight] for weight in weights))

    def fn(self, rows: Sequence[Sequence[RowPart]], source: Source = Source.STREAM) -> Tensor:
        """Return these rows as [rows, M·H]. `source` says which mean their streams have lost."""
        sums: list[list[Product]] = [[] for _ in range(len(rows) * self.m)]
        for index, parts in enumerate(rows):
            for (kind, stream), weights, coefficient in parts:
                if weights or kind is not Source.LESS_OWN_MEAN:  # else its sum over h is 0
                    sums[index * self.m + stream].append(self._factors(weights, coefficient))
        fn = sums_of_products(sums, self.h, source is Source.LESS_OWN_MEAN).reshape(len(rows), -1)
        if source is Source.LESS_MEAN:
            fn = torch.cat([fn[:1], fn[1:] - fn[1:].mean(-1, keepdim=True)])  # the first is the sum
        return fn

    def values(self, polynomials: Sequence[Expr]) -> Tensor:
        """Return the values of expressions that have no factors but `live` cells."""
        sources = {c: self.live[c] for x in polynomials for term in x.terms for c in term.cells}
        rows = {cell: source for cell, source in sources.items() if isinstance(source, Row)}
        if summed := {c: source for c, source in sources.items() if isinstance(source, tuple)}:
            vectors = sums_of_products([[self._factors(w)] for w in summed.values()], self.h)
            table = vectors.sum(-1, keepdim=True)
            rows |= {cell: Row(table, index) for index, cell in enumerate(summed)}
        sums = [
            [Product(c, tuple(rows[cell] for cell in term.cells)) for term, c in x.terms.items()]
            for x in polynomials
        ]
        return sums_of_products(sums, 1).reshape(-1)

    def is_projected(self, x: Expr) -> bool:
        """Whether `x` depends on a product of the streams with stored weights."""
        return any(
            (term.summed and bool(term.weights)) or any(map(self.tape.is_projected, term.cells))
            for term in x.terms
        )

    def is_constant(self, x: Expr) -> bool:
        """Whether `x` is the same for every token."""
        return all(not t.streams and all(map(self.tape.is_constant, t.cells)) for t in x.terms)

    def static_gate(self, gate: Sequence[Expr]) -> Tensor:
        """Compute, as [M, 1], the values of a gate that `is_constant`."""
        program, _, base = self.finish([gate])
        unused = torch.zeros(1, dtype=base.dtype)
        return evaluate(program, unused, unused, base)[0]

    def sum_over_width(self, x: Expr) -> Expr:
        """Sum `x` over h. Only projections and plain squares of the streams are accepted."""
        parts = []
        for term, coefficient in x.terms.items():
            if any(map(self.tape.is_projected, term.cells)):
                raise NoMatchError("it projects the streams after they have been gated")
            if len(set(term.streams)) > 1:
                raise NoMatchError("it multiplies different streams with each other")
            if len(term.streams) > 2 or (len(term.streams) == 2 and term.weights):
                raise NoMatchError("it sums a power of the streams other than their plain squares")
            if not term.varies:
                parts.append(Expr({term: coefficient * self.h}))
            elif term.streams:
                parts.append(Expr({term._replace(summed=True): coefficient}))
            else:
                parts.append(Expr({Term(term.cells): coefficient}) * self._total(term.weights))
        return algebra.total(parts)

    def _total(self, weights: tuple[int, ...]) -> Expr:
        """Return the sum over h of the product of these stored vectors."""
        if any(is_live(self._weights[weight].table) for weight in weights):
            return self._live_values(weights, [weights])[0]
        return self.stored(self.product(weights).sum()[None])[0]

    def less_mean(self, stream: Expr, other: Expr) -> Expr | None:
        """Return `stream` + `other` as one factor if it is a stream less a mean, else None.

        This is the first step of a LayerNorm.
        """
        if len(stream.terms) != 1 or len(other.terms) not in (1, self.m):
            return None
        ((term, factor),) = stream.terms.items()
        if len(term.streams) != 1 or term != Term(streams=((Source.STREAM, term.streams[0][1]),)):
            return None
        index, own = term.streams[0][1], len(other.terms) == 1
        group = [index] if own else range(self.m)
        shares = [other.terms.get(Term((), ((Source.STREAM, i),), (), True), 0.0) for i in group]
        if all(math.isclose(-s * len(group) * self.h, factor, rel_tol=1e-12) for s in shares):
            source = Source.LESS_OWN_MEAN if own else Source.LESS_MEAN
            return algebra.of_stream(source, index).scaled(factor)
        return None

    def expressions(self, cells: Cells) -> np.ndarray:
        """Wrap cells of the tape as expressions."""
        expressions = [algebra.of_cell(cell) for cell in cells.ravel().tolist()]
        return expression_array(expressions).reshape(cells.shape)

    def cells(self, expressions: np.ndarray) -> Cells:
        """Return cells of the tape that hold these expressions, recording any missing steps."""
        shape, flat = expressions.shape, expressions.ravel().tolist()
        if min(known := [x.cell for x in flat]) >= 0:
            return np.reshape(known, shape)
        # All elements are computed together, so shorter formulas are padded with 0 and 1.
        sums = [list(self._summands(x)) for x in flat]
        result = None
        for place in range(max(1, *map(len, sums))):
            products = [one[place] if place < len(one) else (0.0, []) for one in sums]
            numbers = np.reshape([number for number, _ in products], shape)
            factors = []
            for depth in range(max(len(cells) for _, cells in products)):
                one = int(self.tape.numbers(1.0))
                chosen = [cells[depth] if depth < len(cells) else one for _, cells in products]
                factors.append(np.reshape(chosen, shape))
            if not factors or (numbers != 1).any():
                factors.append(self.tape.numbers(numbers))
            product = factors[0]
            for factor in factors[1:]:
                product = self.tape.apply(Code.MUL, product, factor)
            result = product if result is None else self.tape.apply(Code.ADD, result, product)
        assert result is not None
        return result

    def _summands(self, x: Expr) -> Iterator[tuple[float, list[int]]]:
        """Yield the terms of `x`, each as a number and the cells that it multiplies.

        Sums over h that have the same other factors become one row of `fn`.
        """
        rows: dict[tuple[int, ...], list[RowPart]] = defaultdict(list)
        squares: dict[tuple[tuple[int, ...], Source, float], list[int]] = defaultdict(list)
        for term, coefficient in x.terms.items():
            if term.varies:
                raise NoMatchError(NOT_LINEAR)
            if not term.summed:
                yield coefficient, list(term.cells)
            elif len(term.streams) == 1:
                rows[term.cells].append(RowPart(term.streams[0], term.weights, coefficient))
            else:
                source, index = term.streams[0]
                squares[term.cells, source, coefficient].append(index)
        for cells, parts in rows.items():
            shared = parts[0].coefficient if len({part.coefficient for part in parts}) == 1 else 1.0
            row = tuple(part._replace(coefficient=part.coefficient / shared) for part in parts)
            yield shared, [*cells, self._row_cell(row)]
        for (cells, source, coefficient), indexes in squares.items():
            for cell in self._squares(source, indexes):
                yield coefficient, [*cells, cell]

    def _row_cell(self, row: tuple[RowPart, ...]) -> int:
        """Return the cell for the streams' product with this row of `fn`."""
        if row not in self._row_cells:
            streams = {part.stream for part in row}
            # A row that has lost the mean of all the streams is not 0 on the others.
            own = [
                i for source, i in streams if len(streams) == 1 and source is not Source.LESS_MEAN
            ]
            (cell,) = self.tape.products(1, any(part.weights for part in row), own).tolist()
            self._row_cells[row], self.rows[cell] = cell, row
        return self._row_cells[row]

    def _squares(self, source: Source, indexes: list[int]) -> list[int]:
        """Return cells that add up to the sum of these streams' squares."""
        tape, whole = self.tape, len(indexes) == self.m
        if source is Source.STREAM:
            return [int(tape.all_squares)] if whole else tape.squares[indexes].tolist()
        own = source is Source.LESS_OWN_MEAN
        if not (own or whole):
            raise NoMatchError(_CENTRED_AND_NOT)
        # Kernels subtract a value near the mean, and the program takes off what is left of it.
        sums, count = np.array(self._sums(source)), self.h if own else self.m * self.h
        excess = tape.apply(Code.DIV, tape.apply(Code.MUL, sums, sums), count)
        shifted = tape.shifted_squares if own else tape.all_shifted_squares
        exact = tape.apply(Code.MAX, tape.apply(Code.SUB, shifted, excess), 0.0)
        return exact[indexes if own else [0]].tolist()

    def _sums(self, source: Source) -> list[int]:
        """Return the cells that sum each group of streams: a centred program's first rows."""
        if source not in self._group_sums:
            groups = self.m if source is Source.LESS_OWN_MEAN else 1
            self._group_sums[source] = self.tape.products(groups, projected=False).tolist()
        return self._group_sums[source]

    def finish(self, gates: Sequence[Sequence[Expr]]) -> Generated:
        """Build the program and parameters that give `gates`: pre, and then post and C if any."""
        results = [self.cells(expression_array(gate).reshape(self.m, -1)) for gate in gates]
        needs = self.tape.needs(results)
        sources = {part.stream[0] for cell in self.rows if needs[cell] for part in self.rows[cell]}
        sources |= {source for source, cells in self._group_sums.items() if needs[cells].any()}
        if needs[self.tape.squares].any() or needs[self.tape.all_squares]:
            sources.add(Source.STREAM)
        if len(sources) > 1:
            raise NoMatchError(_CENTRED_AND_NOT)
        (source,) = sources or {Source.STREAM}
        sums = [] if source is Source.STREAM else self._sums(source)
        try:
            program, rows, values = self.tape.finish(results, sums)
        except ProgramError as error:
            raise NoMatchError(str(error)) from error
        if not all(cell in self.rows for cell in rows[len(sums) :]):
            raise NoMatchError("it reads a tensor that was never filled")
        groups = np.arange(self.m).reshape(len(sums), -1).tolist() if sums else []
        parts: list[Sequence[RowPart]] = [
            [RowPart((Source.STREAM, index), (), 1.0) for index in group] for group in groups
        ]
        parts += [self.rows[cell] for cell in rows[len(sums) :]]
        live = iter(cell for cell in sorted(self.live) if needs[cell])  # in the order of `values`
        base = [algebra.of_cell(next(live)) if math.isnan(v) else algebra.number(v) for v in values]
        return Generated(program, self.fn(parts or [()], source), self.values(base))
