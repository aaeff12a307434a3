"""`use_kernels`: the torch ops and modules on the kernels, through the native adapter."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mhc_export import nn, ops, reference
from mhc_export.parity.cases import DISTINCT_RECIPE, make_inputs
from mhc_export.runtimes import torch_kernels
from mhc_export.runtimes.torch_kernels import kernel_overload, kernels_in_use
from mhc_export.spec import OPS, DType, Size, Slot, Spec
from testkit.problems import BOUNDARY, FAMILIES, failures, same_bits

SIZE = Size(2, 8, DType.FP32)
SPEC = Spec(OPS[BOUNDARY], SIZE, DISTINCT_RECIPE)


@pytest.fixture
def first_calls(monkeypatch):
    """The ops whose calls the adapter has left to Python."""
    seen, run = [], torch_kernels.run
    monkeypatch.setattr(torch_kernels, "run", lambda *a: seen.append(a[1].op.name) or run(*a))
    return seen


@given(
    st.sampled_from(FAMILIES),
    st.sampled_from([SIZE, replace(SIZE, dtype=DType.BF16)]),
    st.lists(st.integers(0, 4), max_size=3),
    st.integers(1, 3),
)
def test_any_op_token_axes_and_attributes(name, size, tokens, rounds):
    spec = Spec(OPS[name], size, replace(DISTINCT_RECIPE, sinkhorn_iters=rounds))
    inputs = make_inputs(spec, tuple(tokens))
    with kernels_in_use():
        first, second = (ops.call(spec.op, spec.recipe, inputs) for _ in range(2))
    assert not failures(spec, inputs, second)
    assert same_bits(first, second)


def test_only_the_first_call_reaches_python(first_calls):
    spec = replace(SPEC, recipe=replace(DISTINCT_RECIPE, rms_eps=0.125))
    with kernels_in_use():
        for tokens in [(3,), (1,), (2, 5)]:
            ops.call(spec.op, spec.recipe, make_inputs(spec, tokens))
    assert first_calls == [BOUNDARY]


def test_any_strides_and_a_pending_negation():
    inputs = make_inputs(SPEC, (4,))
    negated = torch.complex(inputs[Slot.X], -inputs[Slot.X]).conj().imag
    odd = inputs | {Slot.RESIDUAL: inputs[Slot.RESIDUAL].mT.contiguous().mT, Slot.X: negated}
    with kernels_in_use():
        dense = ops.call(SPEC.op, SPEC.recipe, inputs)
        assert same_bits(ops.call(SPEC.op, SPEC.recipe, odd), dense)


def test_the_switch_holds_for_the_ops_but_not_for_those_of_compiled_graphs():
    inputs = make_inputs(SPEC, (40,))
    exact = reference.run(SPEC.op, SPEC.recipe, inputs)
    with kernels_in_use():
        fast = ops.call(SPEC.op, SPEC.recipe, inputs)
    assert not same_bits(fast, exact)
    assert same_bits(ops.call(SPEC.op, SPEC.recipe, inputs), exact)
    for _ in range(2):
        always = kernel_overload(SPEC.op)(*inputs.values(), **SPEC.attributes)
        assert same_bits(dict(zip(SPEC.op.outputs, always, strict=True)), fast)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.connection, self.head = nn.HyperConnection(2, 8), nn.HyperHead(2, 8)
        self.sublayer = torch.nn.Linear(8, 8)

    def forward(self, residual):
        post, comb, x = self.connection(residual)
        return self.head(self.connection.mix(self.sublayer(x), residual, post, comb))


def _ops_called(function, *inputs):
    with torch.profiler.profile() as profile:
        result = function(*inputs)
    return result, {event.name for event in profile.events() if event.name.startswith("mhc::")}


@pytest.mark.parametrize("way", ["fp32", "bf16", "autocast", "compiled"])
def test_modules_run_on_the_kernels(way):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if way == "bf16" else torch.float32
    block, residual = Block().to(dtype), torch.randn(5, 2, 8, dtype=dtype)
    with torch.autocast("cpu", enabled=way == "autocast"):
        expected = block(residual)
        with kernels_in_use():
            trained, while_training = _ops_called(block, residual)
            if way == "compiled":
                block = torch.compile(block, backend="eager", fullgraph=True)
            inferred, while_inferring = _ops_called(torch.no_grad()(block), residual)
    assert while_training == {"mhc::post"}
    torch.testing.assert_close(trained, expected)
    assert while_inferring == {"mhc::pre", "mhc::post", "mhc::head"}
    torch.testing.assert_close(inferred, expected)


def test_large_outputs_are_reused_only_once_they_are_free():
    spec, tokens = Spec(OPS["MhcPost"], SIZE), 40_000  # 2.6 MB of streams
    inputs = [make_inputs(spec, (tokens,), seed=seed) for seed in range(2)]
    with kernels_in_use():
        ops.call(spec.op, spec.recipe, make_inputs(spec, (1,)))
        held = [ops.call(spec.op, spec.recipe, inputs[n % 2]) for n in range(9)]
        places = [outputs[Slot.RESIDUAL_OUT].data_ptr() for outputs in held]
        del held[2:]
        again = ops.call(spec.op, spec.recipe, inputs[1])
    assert len(set(places)) == 9 and again[Slot.RESIDUAL_OUT].data_ptr() in places[2:]
    assert same_bits(again, held[1]) and not failures(spec, inputs[0], held[0])
    grown = again[Slot.RESIDUAL_OUT].resize_(2 * tokens, SIZE.m, SIZE.h)
    assert torch.equal(grown[:tokens], held[1][Slot.RESIDUAL_OUT])
