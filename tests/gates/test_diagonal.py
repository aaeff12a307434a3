"""Programs whose `fn` is block-diagonal or, for static gates, all 0. The zeros are skipped."""

import pytest
import torch

from mhc_export.codegen.build import library
from mhc_export.codegen.libraries import plan_of
from mhc_export.gates.evaluate import with_its_zeros
from mhc_export.gates.program import Code, Program
from mhc_export.gates.tape import Tape
from mhc_export.options import Target
from mhc_export.parity.cases import OFFSET, TYPICAL, make_inputs
from mhc_export.runtimes import torch_kernels
from mhc_export.runtimes.native import NativeLibrary
from mhc_export.spec import DType, Size, Slot, Spec
from testkit.portable import portable
from testkit.problems import failures, same_bits
from testkit.programs import DIAGONAL, ops_of, sample

SIZE = Size(3, 1601, DType.BF16)  # two panels, and a partial last vector


def specs_of(name):
    return [Spec(op, SIZE) for op in ops_of(sample(name, SIZE.m, SIZE.h, diagonal=True))]


def static_specs():
    """Static gates with no C, and those of a head."""
    tape = Tape(SIZE.m)
    pre, post = tape.values([1, 2, 3]), tape.values([4, 5, 6])
    programs = (tape.finish(results).program for results in ([pre, post], [pre]))
    return [Spec(op, SIZE) for program in programs for op in ops_of(program)]


def assert_skips_the_zeros(spec, run):
    for tokens in (1, 7):
        inputs = make_inputs(spec, (tokens,), OFFSET if spec.op.program.centred else TYPICAL)
        fn = inputs[Slot.FN] = with_its_zeros(spec.op.program, inputs[Slot.FN])
        outputs = run(inputs)
        assert not failures(spec, inputs, outputs)
        assert same_bits(outputs, run(inputs | {Slot.FN: fn.where(fn != 0, torch.nan)}))


@pytest.fixture(scope="module")
def native():
    specs = [spec for name in DIAGONAL for spec in specs_of(name)] + static_specs()
    return NativeLibrary(library(plan_of(specs, Target.CPU, c_abi=True)))


@pytest.mark.parametrize("name", DIAGONAL)
def test_the_cpu_kernels(native, name):
    for spec in specs_of(name):
        for isa in native.schedules(spec, "cpu").values():
            assert_skips_the_zeros(
                spec, lambda x, s=spec, i=isa: torch_kernels.run(native, s, x, i)
            )


@pytest.mark.parametrize("name", DIAGONAL)
def test_the_portable_body(name, tmp_path):
    spec = specs_of(name)[0]
    run = portable(spec, tmp_path)
    assert_skips_the_zeros(spec, run)
    assert not run(make_inputs(spec, (0,)))[Slot.COMB_OUT].numel()


def test_static_gates_with_no_c_and_of_a_head(native):
    for spec in static_specs():
        inputs = make_inputs(spec, (37,))
        for isa in native.schedules(spec, "cpu").values():
            outputs = torch_kernels.run(native, spec, inputs, isa)
            assert not failures(spec, inputs, outputs)


def test_a_file_says_that_it_is_diagonal():
    dense, diagonal = (sample("layer_norm", 3, 8, flag) for flag in (False, True))
    assert (dense.numbers[0], diagonal.numbers[0]) == (1, 2)
    assert Program.from_numbers(diagonal.numbers).diagonal
    assert not Program.from_numbers(dense.numbers).diagonal


@pytest.mark.parametrize(
    ("streams", "order"),
    [((1, 1, 0, 0), [2, 0, 3, 1]), ((0, 0, 0, 1), None), ((0, 1, 0), None), ((), None)],
)
def test_rows_go_to_the_streams_in_turn_or_else_stay_dense(streams, order):
    tape = Tape(2)
    cells = tape.products(4, streams=streams)
    program, rows, _ = tape.finish([tape.reduce(Code.SUM, cells.reshape(2, 2), [1])])
    assert program.diagonal == bool(order)
    assert rows == cells[order or slice(None)].tolist()
