"""Defines a gate program: the formula that turns one token's sums into pre, post and C.

Its inputs are the streams' products with the rows of `fn`, their sums of squares, and the stored
numbers in `base`. Each step makes a small tensor from earlier ones, and repeated rounds are a loop.
Programs are read from files, so they hold only numbers, and each is checked when it is made.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Self, TypeVar

from mhc_export.errors import InputError

MAX_STREAMS = 16
MAX_ROUNDS = 1000
MAX_ROWS = 320
MAX_STEPS = 2048
MAX_RANK = 6
MAX_STEP_CELLS = 1 << 13
MAX_CELLS = 1 << 16  # the cells of all steps together, which bounds the generated source
MAX_WORK = 1 << 22  # the cells that loops compute, with each round counted

_FORMAT, _DIAGONAL_FORMAT = 1, 2  # they differ only in what they promise about `fn`
_LARGEST_FLOAT = 3.4028234e38
_Value = TypeVar("_Value")


class Code(IntEnum):
    """Says what a step does. Files store these numbers."""

    PRODUCTS = 0  # [rows]
    SQUARES = 1  # [groups]
    VALUES = 2  # [values]
    NUMBERS = 3  # `data`
    TAKE = 4  # the cells numbered `data`, among all the cells of its arguments
    CARRY = 5  # opens a loop: its argument at first, then what REPEAT gives it
    REPEAT = 6  # closes a loop of data[0] rounds, with the next value of each CARRY
    # Along the axes that have size 1 in the result:
    SUM = 10
    LARGEST = 11
    # Along the axis data[0]:
    SOFTMAX = 12
    LOG_SOFTMAX = 13
    # For each cell, with broadcasting:
    ABS = 20
    EXP = 21
    LOG = 22
    SQRT = 23
    TANH = 24
    SIGMOID = 25
    SOFTPLUS = 26
    ERF = 27
    SIN = 28
    COS = 29
    ADD = 40
    SUB = 41
    MUL = 42
    DIV = 43
    MAX = 44
    MIN = 45
    LESS = 46  # 1 or 0
    WHERE = 60  # the second argument where the first is not 0, else the third

    @property
    def arity(self) -> int:
        """The number of arguments of an elementwise step. It is 0 for any other step."""
        return self // 20


class Step(NamedTuple):
    """An operation that makes one small tensor for each token. `args` number earlier steps."""

    code: Code
    shape: tuple[int, ...]
    args: tuple[int, ...] = ()
    data: tuple[Any, ...] = ()

    @property
    def size(self) -> int:
        """The number of cells in the step's result."""
        return math.prod(self.shape)


class ProgramError(InputError):
    """A gate program is malformed, or over a limit."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"its gate program {cause}")


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """The gates of a generated op, for `m` streams.

    The streams form `groups` groups, either one of all or one of each, and each group has a sum of
    squares. If the program is `centred`, as for a LayerNorm, adding a constant to a group does not
    change its gates: the first `groups` rows of `fn` sum the groups, and the other rows sum to 0.
    Kernels then subtract a value near each group's mean, so that the variance does not cancel.

    If it is `diagonal`, row r of `fn` is 0 outside stream r % m, and kernels may skip those zeros.
    """

    m: int
    rows: int
    groups: int
    centred: bool
    values: int
    steps: tuple[Step, ...]
    # The steps that are the results. C's cells are in row-major order.
    pre: int
    post: int | None
    comb: int | None
    diagonal: bool = False

    def __post_init__(self) -> None:
        _check(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.numbers == other.numbers

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Program({self.digest})"

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        """The program as 64-bit integers, as a file stores it."""
        results = (-1 if step is None else step for step in (self.pre, self.post, self.comb))
        words = [_DIAGONAL_FORMAT if self.diagonal else _FORMAT, self.m, self.rows, self.groups]
        words += [int(self.centred), self.values, *results]
        for code, shape, args, data in self.steps:
            stored = _recast("d", "q", data) if code is Code.NUMBERS else data
            words += [int(code), len(shape), len(args), len(data), *shape, *args, *stored]
        return tuple(words)

    @cached_property
    def digest(self) -> str:
        """A hash that names the program, so that a file and a library cannot disagree about it."""
        packed = struct.pack(f"<{len(self.numbers)}q", *self.numbers)
        return hashlib.sha256(packed).hexdigest()[:16]

    @classmethod
    def from_numbers(cls, numbers: Sequence[int]) -> Self:
        """Read a program from its `numbers`. Raises ProgramError if they are no valid program."""
        words = iter(numbers)

        def read(count: int) -> tuple[int, ...]:
            taken = tuple(islice(words, count)) if 0 <= count <= MAX_STEP_CELLS else None
            _require(taken is not None and len(taken) == count, "is cut short")
            return taken or ()

        version, m, rows, groups, centred, values, pre, post, comb = read(9)
        diagonal = version == _DIAGONAL_FORMAT
        _require(
            diagonal or version == _FORMAT, f"has format {version}, which needs a later mhc-export"
        )
        steps: list[Step] = []
        for code in words:
            _require(len(steps) < MAX_STEPS, f"has more than {MAX_STEPS} steps")
            _require(code in tuple(Code), f"has the unknown operation {code}")
            shape, args, data = map(read, read(3))
            literal = code == Code.NUMBERS
            steps.append(
                Step(Code(code), shape, args, _recast("q", "d", data) if literal else data)
            )
        first, second = (None if step == -1 else step for step in (post, comb))
        return cls(
            m, rows, groups, bool(centred), values, tuple(steps), pre, first, second, diagonal
        )

    @property
    def static(self) -> bool:
        """Whether the gates are the same for every token, and so need no sums."""
        return all(step.code not in (Code.PRODUCTS, Code.SQUARES) for step in self.steps)

    @property
    def rounds(self) -> tuple[int, ...]:
        """The number of rounds of each loop."""
        return tuple(step.data[0] for step in self.steps if step.code is Code.REPEAT)

    def run(
        self,
        apply: Callable[[Step, list[_Value]], _Value],
        repeat: Callable[[int, list[_Value], Callable[..., list[_Value]]], Sequence[_Value]],
    ) -> tuple[_Value, _Value | None, _Value | None]:
        """Interpret the program over any kind of value, and return pre, post and C.

        `apply(step, arguments)` does one step. `repeat(rounds, first, body)` does a loop, where
        `body(*carried)` gives the next carried values.
        """
        known: dict[int, _Value] = {}

        def do(numbers: range) -> None:
            for number in numbers:
                step = self.steps[number]
                known[number] = apply(step, [known[argument] for argument in step.args])

        done = 0
        for carried, inside in self._loops():

            def body(
                *now: _Value, carried: range = carried, inside: range = inside
            ) -> list[_Value]:
                known.update(zip(carried, now, strict=True))
                do(inside)
                return [known[argument] for argument in self.steps[inside.stop].args]

            do(range(done, carried.start))
            first = [known[self.steps[number].args[0]] for number in carried]
            last = repeat(self.steps[inside.stop].data[0], first, body)
            known.update(zip(carried, last, strict=True))
            done = inside.stop + 1
        do(range(done, len(self.steps)))
        post, comb = (None if step is None else known[step] for step in (self.post, self.comb))
        return known[self.pre], post, comb

    def _loops(self) -> Iterator[tuple[range, range]]:
        """Yield each loop's CARRY steps, and the steps from there to its REPEAT."""
        first = None
        for number, step in enumerate(self.steps):
            if step.code is Code.CARRY and first is None:
                first = number
            elif step.code is Code.REPEAT and first is not None:
                yield range(first, first + len(step.args)), range(first + len(step.args), number)
                first = None


def _recast(source: str, target: str, items: Sequence[Any]) -> tuple[Any, ...]:
    """Read the bits of these numbers as another type. The types are `struct` codes."""
    return struct.unpack(f"<{len(items)}{target}", struct.pack(f"<{len(items)}{source}", *items))


def _require(condition: bool, cause: str) -> None:
    if not condition:
        raise ProgramError(cause)


def _check(program: Program) -> None:
    """Raise ProgramError unless the program is well formed and within the limits."""
    m, steps = program.m, program.steps
    _require(1 <= m <= MAX_STREAMS, f"has {m} streams, and the most is {MAX_STREAMS}")
    _require(program.groups in (1, m), "sums the squares of neither all streams nor each")
    _require(
        (program.groups if program.centred else 1) <= program.rows <= MAX_ROWS,
        f"has {program.rows} rows of weights, and the most is {MAX_ROWS}",
    )
    if program.diagonal:
        even = program.rows % m == 0 and (program.groups == m or not program.centred)
        _require(even, "is diagonal, and has rows that do not go evenly to the streams")
    _require(1 <= program.values <= MAX_STEP_CELLS, f"has {program.values} stored numbers")
    _require(len(steps) <= MAX_STEPS, f"has more than {MAX_STEPS} steps")

    visible: set[int] = set()
    carried: list[int] = []  # the CARRY steps of the loop that is open
    cells = work = 0
    for number, step in enumerate(steps):
        sound = len(step.shape) <= MAX_RANK and all(extent > 0 for extent in step.shape)
        _require(sound and step.size <= MAX_STEP_CELLS, f"has a step of shape {list(step.shape)}")
        _require(visible.issuperset(step.args), f"has a step, {number}, whose argument is missing")
        shapes = [steps[argument].shape for argument in step.args]
        if step.code is Code.CARRY:
            in_place = not carried or (
                carried[-1] == number - 1 and max(step.args, default=0) < carried[0]
            )
            fits = shapes == [step.shape] and not step.data and in_place
            carried.append(number)
        elif step.code is Code.REPEAT:
            fits = bool(carried) and shapes == [steps[one].shape for one in carried]
            fits = fits and len(step.data) == 1 and step.data[0] > 0
        else:
            fits = _fits(program, step, shapes)
        _require(fits, f"has a malformed step, {number}")
        visible.add(number)
        cells += step.size
        if step.code is Code.REPEAT:
            _require(step.data[0] <= MAX_ROUNDS, f"has a loop of more than {MAX_ROUNDS} rounds")
            work += step.data[0] * sum(one.size for one in steps[carried[0] : number])
            visible -= set(range(carried[-1] + 1, number + 1))
            carried = []
        _require(cells <= MAX_CELLS, f"computes more than {MAX_CELLS} values")
    _require(not carried, "has a loop with no end")
    _require(work <= MAX_WORK, f"computes more than {MAX_WORK} values in its loops")
    _require(program.post is not None or program.comb is None, "gives C and no post gate")
    for result, size in ((program.pre, m), (program.post, m), (program.comb, m * m)):
        fits = result is None or (result in visible and steps[result].size == size)
        _require(fits, "has a result of the wrong size")


def _fits(program: Program, step: Step, shapes: list[tuple[int, ...]]) -> bool:
    """Whether a step that is no part of a loop's frame has the arguments that it needs."""
    code, shape, _, data = step

    def spreads(small: tuple[int, ...], large: tuple[int, ...]) -> bool:
        return len(small) == len(large) and all(
            a in (1, b) for a, b in zip(small, large, strict=True)
        )

    match code:
        case Code.PRODUCTS | Code.SQUARES | Code.VALUES:
            size = (program.rows, program.groups, program.values)[code]
            return shape == (size,) and not shapes and not data
        case Code.NUMBERS:
            finite = all(abs(number) <= _LARGEST_FLOAT for number in data)
            return finite and len(data) == step.size and not shapes
        case Code.TAKE:
            available = sum(map(math.prod, shapes))
            within = all(0 <= index < available for index in data)
            return within and len(data) == step.size and available <= MAX_CELLS
        case Code.SUM | Code.LARGEST:
            return (
                len(shapes) == 1 and spreads(shape, shapes[0]) and shape != shapes[0] and not data
            )
        case Code.SOFTMAX | Code.LOG_SOFTMAX:
            return shapes == [shape] and len(data) == 1 and 0 <= data[0] < len(shape)
    tensors = [one for one in shapes if one]
    return (
        len(shapes) == code.arity
        and not data
        and all(spreads(one, shape) for one in tensors)
        and tuple(map(max, zip(*tensors, strict=True))) == shape
    )
