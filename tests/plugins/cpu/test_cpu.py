"""The CPU kernels against fp64, on every instruction set that this CPU has."""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mhc_export import ops
from mhc_export.benchmark.contenders import torch_threads
from mhc_export.codegen.build import library
from mhc_export.codegen.libraries import plan_of
from mhc_export.codegen.plan import Plan
from mhc_export.errors import InputError
from mhc_export.options import Target
from mhc_export.parity.cases import DISTINCT_RECIPE, hard_cases, make_inputs
from mhc_export.runtimes import torch_kernels
from mhc_export.runtimes.native import NativeLibrary
from mhc_export.spec import OPS, DType, Recipe, Size, Slot, Spec
from testkit import programs
from testkit.problems import (
    BOUNDARY,
    FAMILIES,
    FAULTS,
    Problem,
    failures,
    same_bits,
    subnormal_column,
)

FP32, BF16, FP16 = DType.FP32, DType.BF16, DType.FP16
SMALL = (Size(3, 77, FP32), Size(4, 100, BF16), Size(2, 33, FP16))
NARROW = (Size(1, 9, FP32), Size(2, 1, FP16), Size(3, 3, FP32), Size(4, 15, BF16))
WIDE = (
    *(Size(4, h, BF16) for h in (2048, 4096, 5120, 7168)),
    Size(3, 8191, FP32),
    Size(2, 4097, FP16),
    Size(8, 1025, BF16),
    Size(16, 70, FP32),
)


@pytest.fixture(scope="module")
def native():
    return NativeLibrary(library(Plan(Target.CPU, SMALL + NARROW + WIDE, c_abi=True)))


def _check(native, spec, inputs):
    for name, isa in native.schedules(spec, "cpu").items():
        outputs = torch_kernels.run(native, spec, inputs, isa)
        assert not failures(spec, inputs, outputs), (name, spec)


def _check_bits(native, spec, inputs, shares):
    """Check that the last tokens keep their bits, for each (threads, number of tokens)."""
    for isa in native.schedules(spec, "cpu").values():
        with torch_threads(1):
            whole = torch_kernels.run(native, spec, inputs, isa)
        for threads, count in shares:
            some = {s: t if s.is_parameter else t[-count:] for s, t in inputs.items()}
            with torch_threads(threads):
                outputs = torch_kernels.run(native, spec, some, isa)
            assert same_bits(outputs, {slot: t[-count:] for slot, t in whole.items()})


@pytest.mark.parametrize("size", SMALL, ids=str)
def test_every_op(native, size):
    for op in OPS.values():
        spec = Spec(op, size, DISTINCT_RECIPE)
        _check(native, spec, make_inputs(spec, (5,)))


@pytest.mark.parametrize("size", NARROW + WIDE, ids=str)
def test_every_size(native, size):
    for op in FAMILIES:
        # Two or three whole groups and a part of one, on one thread: every kind of slice.
        with torch_threads(1):
            for tokens in (11, 15):
                _check(native, *Problem(op).make(size, tokens))


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_that_other_kernels_shipped(native, fault):
    for size in (*SMALL, WIDE[0]):
        _check(native, *FAULTS[fault].make(size, 21))


@pytest.mark.parametrize("op", ["MhcPre", "MhcPreExp", "MhcPreSoftRows"])
def test_sinkhorn_divides_by_a_subnormal_sum(native, op):
    _check(native, *subnormal_column(op, SMALL[0]))


@given(
    st.sampled_from(list(OPS.values())),
    st.sampled_from(SMALL + NARROW),
    st.integers(0, 70),
    st.integers(1, 30),
    st.booleans(),
    st.integers(0, 3),
)
def test_any_op_size_and_recipe(native, op, size, tokens, rounds, transposed, case):
    spec = Spec(op, size, Recipe(sinkhorn_iters=rounds, transpose_comb=int(transposed)))
    _check(native, spec, make_inputs(spec, (tokens,), hard_cases(spec)[case]))


@pytest.mark.parametrize("size", [SMALL[0], WIDE[3], WIDE[4], WIDE[6]], ids=str)
@pytest.mark.parametrize("op", [BOUNDARY, "MhcPreExpEqual", "MhcPostHead", "MhcHeadNorm"])
def test_bits_depend_neither_on_threads_nor_on_other_tokens(native, op, size):
    spec, inputs = replace(FAULTS["races in reductions"], op=op).make(size, 37)
    shares = [(2, 37), (3, 37), (2, 1), (5, 2), (3, 3), (2, 4), (2, 8), (2, 9), (2, 16)]
    _check_bits(native, spec, inputs, shares)


@pytest.mark.parametrize("size", SMALL, ids=str)
def test_nan_spoils_its_own_token_alone(native, size):
    spec, inputs = Problem().make(size, 6)
    inputs[Slot.X][2, -1] = torch.nan
    for isa in native.schedules(spec, "cpu").values():
        for tensor in torch_kernels.run(native, spec, inputs, isa).values():
            assert tensor.flatten(1).isnan().any(1).tolist() == [n == 2 for n in range(6)]


@pytest.mark.parametrize("slot", [Slot.POST, Slot.COMB, Slot.PRE], ids=str)
def test_no_nan_in_a_gate_is_rounded_away(native, slot):
    spec, inputs = Problem("MhcPostPreDelayed").make(WIDE[0], 2)
    inputs[slot].view(torch.int32)[:] = torch.tensor([2**31 - 1, -1]).view(2, 1, 1)
    for isa in native.schedules(spec, "cpu").values():
        assert torch_kernels.run(native, spec, inputs, isa)[Slot.LAYER_INPUT].isnan().all()


def test_offsets_beyond_31_bits(native):
    spec, last = Problem("MhcHeadMean").make(WIDE[6], 2)
    tokens = 2**31 // (spec.size.m * spec.size.h) + 3
    # Pages that are only read are all one page of zeros.
    zeros = mmap.mmap(-1, tokens * last[Slot.RESIDUAL][0].nbytes, mmap.MAP_PRIVATE)
    zeros.madvise(mmap.MADV_HUGEPAGE)
    residual = torch.frombuffer(zeros, dtype=torch.bfloat16).view(tokens, spec.size.m, -1)
    residual[-2:] = last[Slot.RESIDUAL]
    hidden = torch_kernels.run(native, spec, {Slot.RESIDUAL: residual})[Slot.HIDDEN]
    assert not failures(spec, last, {Slot.HIDDEN: hidden[-2:]})


@pytest.mark.parametrize("tokens", [1, 70])
def test_the_most_streams_run_on_a_small_stack(native, tokens):
    spec, inputs = Problem().make(WIDE[-1], tokens)
    outputs = ops.allocate_outputs(spec.op, inputs)
    addresses = {slot: tensor.data_ptr() for slot, tensor in (inputs | outputs).items()}
    before = threading.stack_size(96 << 10)
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(native.launch, spec, "cpu", tokens, addresses, threads=2).result()
    finally:
        threading.stack_size(before)
    assert not failures(spec, inputs, outputs)


# The first has several panels and a partial last vector, and the second has neither.
GENERATED = (Size(4, 1601, BF16), Size(3, 1024, FP32))
SAMPLES = [(name, GENERATED[0]) for name in programs.SAMPLES] + [("layer_norm", GENERATED[1])]
DIAGONAL = ("layer_norm", GENERATED[0], True)  # its `fn` is large enough for threads to share


def _specs(name, size, diagonal=False):
    program = programs.sample(name, size.m, size.h, diagonal)
    return [Spec(op, size, DISTINCT_RECIPE) for op in programs.ops_of(program)]


@pytest.fixture(scope="module")
def generated():
    specs = [spec for sample in (*SAMPLES, DIAGONAL) for spec in _specs(*sample)]
    return NativeLibrary(library(plan_of(specs, Target.CPU, c_abi=True)))


@pytest.mark.parametrize(("name", "size"), SAMPLES, ids=str)
def test_generated_gates(generated, name, size):
    for spec in _specs(name, size):
        for case in hard_cases(spec):
            inputs = make_inputs(spec, (19,), case)
            with torch_threads(1):
                _check(generated, spec, inputs)
            _check_bits(generated, spec, inputs, [(2, 1)])


def test_threads_share_a_diagonal_fn(generated):
    for spec in _specs(*DIAGONAL):
        _check_bits(generated, spec, make_inputs(spec, (9,)), [(2, 1), (3, 4)])


def test_a_program_for_another_number_of_streams_is_refused(generated):
    spec = _specs(*SAMPLES[0])[0]
    object.__setattr__(spec, "size", GENERATED[1])  # as a C caller could
    with pytest.raises(InputError, match="generated for another number of streams"):
        generated.launch(spec, "cpu", 0, dict.fromkeys(Slot, 0))
