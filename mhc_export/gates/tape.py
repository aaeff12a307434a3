"""Records arithmetic on one token's numbers, and turns what the gates need of it into a program.

Every number has a cell, and a tensor is an integer array of cells. So slicing, transposing and
joining tensors is plain numpy, and records nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mhc_export.gates.program import Code, Program, Step
from mhc_export.gates.rolling import rolled

Cells = np.ndarray
_INPUTS = (Code.PRODUCTS, Code.SQUARES, Code.VALUES)
_NEVER_NEGATIVE = (Code.ABS, Code.EXP, Code.SQRT, Code.SIGMOID, Code.SOFTPLUS, Code.SOFTMAX)
_KEEP_SIGN = (Code.ADD, Code.MUL, Code.DIV, Code.MIN, Code.SUM, Code.LARGEST, Code.TAKE)


class Recorded(NamedTuple):
    """A finished program, with what goes into its `fn` and `base`."""

    program: Program
    rows: list[int]  # the cell of `Tape.products` that each row gives; none for static gates
    values: list[float]


class Tape:
    """Records steps for `m` streams, each distinct step once.

    Unlike in a program, the `data` of a TAKE on the tape are the numbers of cells.
    """

    def __init__(self, m: int) -> None:
        self.m = m
        self.steps: list[Step] = []
        self.owners: list[int] = []  # the step of each cell
        self.firsts: list[int] = []  # the first cell of each step
        self._known: dict[Step, int] = {}
        self._streams: dict[int, int] = {}  # the stream of each product that reads only one
        self._projected: list[bool] = []
        self._constant: list[bool] = []
        self._never_negative: list[bool] = []
        # The sums of squares of each stream and of all. A centred program has the shifted ones.
        plain, shifted = self._cells(self._record(Step(Code.SQUARES, (2, m + 1))))
        self.squares, self.all_squares = plain[:m], plain[m:].reshape(())
        self.shifted_squares, self.all_shifted_squares = shifted[:m], shifted[m:].reshape(())

    def products(self, count: int, projected: bool = True, streams: Sequence[int] = ()) -> Cells:
        """Make cells for the streams' products with `count` new rows of `fn`.

        Rows that are plain sums are not `projected`. If each row is 0 outside one stream, `streams`
        may say which, so that kernels skip the rest.
        """
        step = self._record(Step(Code.PRODUCTS, (count,), data=(len(self.steps),)))
        self._projected[step] = projected
        self._streams.update(enumerate(streams, self.firsts[step]))
        return self._cells(step)

    def numbers(self, numbers: Any) -> Cells:
        """Make cells for constants that are part of the formula."""
        if isinstance(numbers, int | float):
            return np.array(
                self.firsts[self._record(Step(Code.NUMBERS, (), (), (float(numbers),)))]
            )
        array = np.asarray(numbers, dtype=float)
        few = _compressed(array)
        step = Step(Code.NUMBERS, few.squeeze().shape, data=tuple(few.ravel().tolist()))
        return np.broadcast_to(self._cells(self._record(step)).reshape(few.shape), array.shape)

    def values(self, numbers: Any) -> Cells:
        """Make cells for constants in `base`. Sites that differ only in these share a program."""
        array = np.asarray(numbers, dtype=float)
        step = Step(Code.VALUES, (array.size,), data=tuple(array.ravel().tolist()))
        return self._cells(self._record(step)).reshape(array.shape)

    def apply(self, code: Code, *operands: Cells | float) -> Cells:
        """Record an elementwise step, with broadcasting. Floats are constants of the formula."""
        arrays = [x if isinstance(x, np.ndarray) else self.numbers(x) for x in operands]
        if code is Code.ABS and self.is_never_negative(arrays[0]):
            return arrays[0]
        full = np.broadcast_shapes(*(x.shape for x in arrays))
        arrays = [_compressed(x.reshape((1,) * (len(full) - x.ndim) + x.shape)) for x in arrays]
        spread = np.broadcast_shapes(*(x.shape for x in arrays))
        unit = tuple(axis for axis, extent in enumerate(spread) if extent == 1)
        arrays = [x.squeeze(unit) if x.size > 1 else x.reshape(()) for x in arrays]
        shape = tuple(extent for extent in spread if extent > 1)
        tensors = [x for x in arrays if x.ndim]
        if tensors and all(x.shape == shape for x in tensors):
            # Any shape will do, and an operand's own saves a step.
            whole = self._whole_step(tensors[0])
            shape = shape if whole is None else self.steps[whole].shape
            arrays = [x.reshape(shape) if x.ndim else x for x in arrays]
        step = self._record(Step(code, shape, tuple(map(self._step_of, arrays))))
        cells = self._cells(step).reshape(spread)
        return cells if spread == full else np.broadcast_to(cells, full)

    def reduce(self, code: Code, cells: Cells, axes: Sequence[int]) -> Cells:
        """Record a SUM or LARGEST along these axes, which stay with size 1."""
        chosen = {axis % cells.ndim for axis in axes}
        kept = [1 if axis in chosen else extent for axis, extent in enumerate(cells.shape)]
        if tuple(kept) == cells.shape:
            return cells
        shape = tuple(new for new, old in zip(kept, cells.shape, strict=True) if old > 1)
        step = self._record(Step(code, shape, (self._step_of(cells.squeeze()),)))
        return self._cells(step).reshape(kept)

    def softmax(self, code: Code, cells: Cells, axis: int) -> Cells:
        """Record a SOFTMAX or LOG_SOFTMAX along an axis."""
        axis %= cells.ndim
        axes = [one for one, extent in enumerate(cells.shape) if extent > 1 or one == axis]
        shape = tuple(cells.shape[one] for one in axes)
        step = Step(code, shape, (self._step_of(cells.reshape(shape)),), (axes.index(axis),))
        return self._cells(self._record(step)).reshape(cells.shape)

    def is_projected(self, cell: int) -> bool:
        """Whether the cell's step depends on a product with stored weights."""
        return self._projected[self.owners[cell]]

    def is_constant(self, cell: int) -> bool:
        """Whether the cell's step is the same for every token."""
        return self._constant[self.owners[cell]]

    def is_never_negative(self, cells: Cells) -> bool:
        """Whether the formula keeps these cells at 0 or more, for any inputs and stored values."""
        return all(self._never_negative[self.owners[cell]] for cell in cells.flat)

    def code(self, cell: int) -> Code:
        """Return the operation that made a cell."""
        return self.steps[self.owners[cell]].code

    def common_code(self, cells: Cells) -> Code | None:
        """Return the operation that made these cells, or None if they are of several steps."""
        first, last = int(cells.min()), int(cells.max())
        return self.code(first) if self.owners[first] == self.owners[last] else None

    def operands(self, cells: Cells) -> list[Cells]:
        """Return the cells that these cells of one step were made from, for each argument.

        A reduction gives the line that it combined, along a new last axis. A softmax gives its
        argument, and then that argument's line.
        """
        number = self.owners[cells.flat[0]]
        step, places = self.steps[number], cells - self.firsts[number]
        arguments = [
            np.reshape(source.data, source.shape) if source.code is Code.TAKE else self._cells(one)
            for one, source in ((one, self.steps[one]) for one in step.args)
        ]
        if step.code.arity:
            return [np.broadcast_to(x, step.shape).ravel()[places] for x in arguments]
        (whole,) = arguments
        axes = step.data or [axis for axis, extent in enumerate(step.shape) if extent == 1]
        kept = [1 if axis in axes else extent for axis, extent in enumerate(whole.shape)]
        lines = np.moveaxis(whole, axes, range(-len(axes), 0)).reshape(*kept, -1)
        lines = np.broadcast_to(lines, (*step.shape, lines.shape[-1])).reshape(step.size, -1)
        return [whole.ravel()[places], lines[places]] if step.data else [lines[places]]

    def needs(self, results: Sequence[Cells]) -> np.ndarray:
        """Return a mask for each cell, in which bit i is set if results[i] depends on the cell."""
        needs = np.zeros(len(self.owners), dtype=np.uint8)
        for index, cells in enumerate(results):
            needs[cells] |= 1 << index
        for number, step in reversed(list(enumerate(self.steps))):
            own = needs[self._cells(number)]
            if step.code is Code.TAKE:
                np.bitwise_or.at(needs, np.array(step.data), np.ravel(own))
            elif step.args and own.any():
                if step.data:  # a softmax
                    own = np.bitwise_or.reduce(own, step.data, keepdims=True)
                for argument in step.args:
                    np.bitwise_or.at(needs, *np.broadcast_arrays(self._cells(argument), own))
        return needs

    def finish(self, results: Sequence[Cells], sums: Sequence[int] = ()) -> Recorded:
        """Build the program that gives `results`: pre, and then post and C if it has them.

        Giving `sums`, the products that sum each group of streams, makes the program centred.
        """
        outputs = [self._step_of(np.asarray(cells).ravel(), any_shape=True) for cells in results]
        needs = self.needs([self._cells(step) for step in outputs])
        wanted: dict[Code, list[int]] = {code: [] for code in _INPUTS}
        for cell in np.flatnonzero(needs).tolist():
            wanted.get(self.steps[self.owners[cell]].code, []).append(cell)
        # Kernels get pre soonest if its rows come first, and then those of post.
        rows = sorted(wanted[Code.PRODUCTS], key=lambda cell: int(needs[cell]) & -int(needs[cell]))
        rows = [*sums, *(cell for cell in rows if cell not in sums)]
        in_turn = self._in_turn(rows, sums)
        rows = in_turn or rows
        stored = wanted[Code.VALUES]
        values = [self.constant(cell) for cell in stored] or [0.0]
        each = self.shifted_squares if sums else self.squares
        total = [int(self.all_shifted_squares if sums else self.all_squares)]
        groups = self.m if needs[each].any() or len(sums) > 1 else 1

        steps: list[Step] = []
        places: dict[int, tuple[int, int]] = {}  # each cell's new step, and its place there

        def add(step: Step, cells: Sequence[int]) -> None:
            places.update((cell, (len(steps), index)) for index, cell in enumerate(cells))
            steps.append(step)

        if rows:
            add(Step(Code.PRODUCTS, (len(rows),)), rows)
        if wanted[Code.SQUARES]:
            add(Step(Code.SQUARES, (groups,)), each.tolist() if groups > 1 else total)
            if groups > 1 and needs[total].any():
                add(Step(Code.SUM, (1,), (len(steps) - 1,)), total)
        if stored:
            add(Step(Code.VALUES, (len(stored),)), stored)
        needed = [
            number
            for number, step in enumerate(self.steps)
            if step.code not in _INPUTS and needs[self._cells(number)].any()
        ]
        # Constants go first, where they do not interrupt the rounds of a loop.
        for number in sorted(
            needed, key=lambda number: self.steps[number].code is not Code.NUMBERS
        ):
            step, cells = self.steps[number], self._cells(number).ravel().tolist()
            if step.code is Code.TAKE:
                # A cell that nothing needs may come from a step that is gone.
                used = [places[c] for c, own in zip(step.data, cells, strict=True) if needs[own]]
                step = _take(steps, step.shape, [places.get(cell, used[0]) for cell in step.data])
            else:
                step = step._replace(args=tuple(places[self.firsts[one]][0] for one in step.args))
            add(step, cells)
        steps, outputs = rolled(steps, [places[self.firsts[step]][0] for step in outputs])
        pre, post, comb = [*outputs, None, None][:3]
        assert pre is not None
        sizes = (self.m, len(rows) or 1, groups, bool(sums), len(values))
        return Recorded(Program(*sizes, tuple(steps), pre, post, comb, bool(in_turn)), rows, values)

    def _in_turn(self, rows: list[int], sums: Sequence[int]) -> list[int]:
        """Order the rows for a diagonal program, in which row r reads only stream r % m.

        Return no rows if they do not divide evenly among the streams.
        """
        streams = self._streams | ({c: i for i, c in enumerate(sums)} if len(sums) > 1 else {})
        shares = [[cell for cell in rows if streams.get(cell) == i] for i in range(self.m)]
        if self.m == 1 or any(len(share) * self.m != len(rows) for share in shares):
            return []
        return [cell for turn in zip(*shares, strict=True) for cell in turn]

    def constant(self, cell: int) -> float:
        """Return the number in a cell that `numbers` or `values` made."""
        step = self.owners[cell]
        return self.steps[step].data[cell - self.firsts[step]]

    def _record(self, step: Step) -> int:
        """Return the number of a step, and append the step first if it is new."""
        if step not in self._known:
            taken = step.code is Code.TAKE
            sources = {self.owners[cell] for cell in step.data} if taken else step.args
            signs = [self._never_negative[one] for one in sources]
            self._projected.append(any(self._projected[one] for one in sources))
            reads = step.code in (Code.PRODUCTS, Code.SQUARES)
            self._constant.append(not reads and all(self._constant[one] for one in sources))
            self._never_negative.append(
                step.code in (*_NEVER_NEGATIVE, Code.SQUARES, Code.LESS)
                or (step.code in _KEEP_SIGN and all(signs))
                or (step.code is Code.MAX and any(signs))
                or (step.code is Code.NUMBERS and min(step.data) >= 0)
            )
            self._known[step] = len(self.steps)
            self.firsts.append(len(self.owners))
            self.owners += [len(self.steps)] * step.size
            self.steps.append(step)
        return self._known[step]

    def _cells(self, step: int) -> Cells:
        first = self.firsts[step]
        return np.arange(first, first + self.steps[step].size).reshape(self.steps[step].shape)

    def _whole_step(self, cells: Cells) -> int | None:
        """Return the step whose result is exactly these cells in order, or None.

        Input steps never count, because `finish` rearranges their cells.
        """
        step = self.owners[cells.flat[0]]
        first = self.firsts[step]
        whole = cells.ravel().tolist() == list(range(first, first + self.steps[step].size))
        return step if whole and self.steps[step].code not in _INPUTS else None

    def _step_of(self, cells: Cells, any_shape: bool = False) -> int:
        """Return a step whose result is these cells, and record a TAKE if there is none."""
        step = self._whole_step(cells)
        if step is not None and (any_shape or self.steps[step].shape == cells.shape):
            return step
        return self._record(Step(Code.TAKE, cells.shape, data=tuple(cells.ravel().tolist())))


def _take(steps: Sequence[Step], shape: tuple[int, ...], places: list[tuple[int, int]]) -> Step:
    """Make the TAKE step that gathers `places`, each a step's number and an index in its result."""
    offsets, total = {}, 0
    for source in sorted({source for source, _ in places}):
        offsets[source] = total
        total += steps[source].size
    return Step(Code.TAKE, shape, tuple(offsets), tuple(offsets[s] + index for s, index in places))


def _compressed(array: np.ndarray) -> np.ndarray:
    """Return the smallest array that broadcasts to this one."""
    for axis, extent in enumerate(array.shape):
        if extent > 1 and (array == (first := array.take([0], axis))).all():
            array = first
    return array
