import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mhc_export.checkpoint.deferred import Deferred, pieces

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def merged(gates, ups, dtype, wrap):
    """What transformers does to the experts of one layer."""
    stacks = [torch.stack([wrap(t)[...].to("cpu", dtype) for t in group]) for group in (gates, ups)]
    return torch.cat(stacks, dim=1)


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 5), DTYPES, DTYPES)
def test_merged_experts_stay_deferred_and_read_as_if_copied(experts, rows, columns, saved, dtype):
    gates, ups = torch.randn(2, experts, rows, columns).to(saved)
    expected = merged(gates, ups, dtype, lambda tensor: tensor)
    lazy = torch.nn.Parameter(merged(gates, ups, dtype, Deferred.of))

    assert isinstance(lazy, Deferred)
    assert {part.untyped_storage().data_ptr() for part in lazy.parts} == {gates.data_ptr()}
    assert torch.equal(torch.cat([piece.flatten() for piece in pieces(lazy)]), expected.flatten())
    assert torch.equal(lazy.contiguous(), expected)
    assert torch.equal(lazy * 2, expected * 2)
    for row in range(-experts, experts):
        assert torch.equal(lazy[row], expected[row])


def test_a_second_cast_keeps_the_rounding_of_the_first():
    tensor = torch.randn(3, 5)
    assert torch.equal(Deferred.of(tensor).bfloat16().float(), tensor.bfloat16().float())
    assert torch.equal(Deferred.of(tensor).bfloat16()[1], tensor.bfloat16()[1])


def test_other_joins_are_made_at_once():
    a, b = torch.randn(2, 3), torch.randn(2, 4)
    assert torch.equal(torch.cat([Deferred.of(a), Deferred.of(b)], 1), torch.cat([a, b], 1))
    assert torch.equal(torch.stack([Deferred.of(a)] * 2, 1), torch.stack([a, a], 1))


def test_a_write_is_refused_because_it_would_be_lost():
    with pytest.raises(TypeError, match="mapped from its file"):
        Deferred.of(torch.ones(2)).zero_()
