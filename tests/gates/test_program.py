"""Gate programs as data from a file, and the rolling of their loops."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mhc_export.codegen.functor import functor
from mhc_export.gates import tape as tape_module
from mhc_export.gates.evaluate import evaluate
from mhc_export.gates.program import MAX_ROUNDS, Code, Program, ProgramError, Step
from mhc_export.gates.tape import Tape
from mhc_export.onnx.functions import function
from testkit.programs import SAMPLES, ops_of, sample


def run(program):
    generator = torch.Generator().manual_seed(0)
    sizes = ((3, program.rows), (3, program.groups), (program.values,))
    return evaluate(program, *(torch.rand(size, generator=generator).double() for size in sizes))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_program_is_read_back(name):
    program = sample(name, 3, 8)
    again = Program.from_numbers(program.numbers)
    assert (again.steps, again.digest) == (program.steps, program.digest)
    assert program != sample(name, 4, 8)


def test_the_samples_use_every_step():
    assert {step.code for name in SAMPLES for step in sample(name, 4, 8).steps} == set(Code)


@settings(max_examples=300)
@given(
    st.sampled_from(SAMPLES),
    st.floats(0, 1, exclude_max=True),
    st.integers(-2, 70) | st.sampled_from([2**31, 2**62, -(2**63), 2**63 - 1]),
    st.sampled_from(["change", "insert", "cut"]),
)
def test_damaged_numbers_are_refused_or_are_a_sound_program(name, place, number, damage):
    numbers = list(sample(name, 2, 8).numbers)
    index = int(place * len(numbers))
    rest = {"change": numbers[index + 1 :], "insert": numbers[index:], "cut": []}[damage]
    try:
        program = Program.from_numbers([*numbers[:index], number, *rest])
    except ProgramError:
        return
    assert run(program)[0].shape == (3, program.m, 1)
    assert functor(program).functions["Pre"].lines
    assert len(function(ops_of(program)[0]))


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([Step(Code.TAKE, (1 << 40,), (0,))], "shape"),
        ([Step(Code.NUMBERS, (), data=(float("nan"),))], "malformed"),
        ([Step(Code.EXP, (2,), (0,))] * 3000, "2048 steps"),
        ([Step(Code.TAKE, (8000,), (0,), (0,) * 8000)] * 9, "65536 values"),
        ([Step(Code.CARRY, (2,), (0,)), Step(Code.REPEAT, (), (1,), (MAX_ROUNDS + 1,))], "rounds"),
        ([Step(Code.CARRY, (2,), (0,))], "no end"),
    ],
)
def test_the_limits(steps, cause):
    with pytest.raises(ProgramError, match=cause):
        Program(2, 2, 1, False, 1, (Step(Code.PRODUCTS, (2,)), *steps), 0, None, None)


# Each takes the last two matrices and the first one.
ROUND_STEPS = {
    "rows": lambda t, a, b, first: t.apply(Code.DIV, b, t.reduce(Code.SUM, b, [1])),
    "transpose": lambda t, a, b, first: t.apply(Code.ADD, b.T, 0.5),
    "with the one before": lambda t, a, b, first: t.apply(Code.TANH, t.apply(Code.ADD, a, b)),
    "with the first": lambda t, a, b, first: t.apply(Code.SIGMOID, t.apply(Code.MUL, b, first)),
}


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from(list(ROUND_STEPS)), min_size=1, max_size=3),
    st.integers(1, 12),
    st.floats(0, 1),
)
def test_rolling_changes_no_result(names, rounds, kept):
    def recorded():
        tape = Tape(2)
        matrices = [tape.apply(Code.EXP, tape.products(4).reshape(2, 2))] * 2
        for name in names * rounds:
            matrices.append(ROUND_STEPS[name](tape, *matrices[-2:], matrices[0]))
        earlier = matrices[int(kept * (len(matrices) - 1))]
        return tape.finish([earlier[0], np.diagonal(matrices[-2]), matrices[-1]]).program

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tape_module, "rolled", lambda steps, results: (steps, results))
        plain = recorded()
    program = recorded()
    assert all(map(torch.equal, run(program), run(plain)))
    assert program.rounds or rounds < 12
