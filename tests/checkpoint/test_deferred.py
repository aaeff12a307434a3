from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from mhc_export.checkpoint import bands, deferred, packed
from mhc_export.checkpoint.deferred import Deferred, pieces
from mhc_export.checkpoint.packed import NumberFormat, Packed, table_of
from mhc_export.hf.experts import expert_linear
from mhc_export.onnx.linear_ops import Storage
from mhc_export.parity.distance import worst_error
from mhc_export.parity.reruns import Widened
from testkit.matrices import stack_of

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


@st.composite
def packed_stacks(draw):
    """Three experts of two packed parts each, and their numbers, worked out the plain way."""
    code, dtype = draw(st.sampled_from([NumberFormat.E4M3, NumberFormat.E2M1])), draw(DTYPES)
    rows, width = draw(st.integers(1, 7)), draw(st.integers(1, 9))
    per_byte, generator = table_of(code).shape[1], torch.Generator().manual_seed(rows * width)
    block = draw(st.integers(1, rows)), per_byte * draw(st.integers(1, width))
    grid, powers = (6, -(-rows // block[0]), -(-width * per_byte // block[1])), draw(st.booleans())
    codes = torch.randint(127, (6, rows, width), generator=generator).to(torch.uint8)
    stored = torch.randint(118, 122, grid, generator=generator).to(torch.uint8)
    scales = 2.0 ** (stored - 127.0) * (1 if powers else 1.2345)
    spread = scales.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)
    numbers = table_of(code)[codes.long()].flatten(2) * spread[:, :rows, : width * per_byte]
    parts = [
        Packed(code, *each, block) for each in zip(codes, stored if powers else scales, strict=True)
    ]
    numbers = numbers.view(3, 2 * rows, -1).to(dtype)
    return torch.nn.Parameter(Deferred(parts, numbers.shape, dtype, True)), numbers


@given(packed_stacks(), st.integers(1, 20))
def test_products_read_a_band_at_a_time_and_never_a_whole_stack(stack, band):
    lazy, numbers = stack
    with torch.no_grad(), mock.patch.object(packed, "_CHUNK", band):
        assert torch.equal(lazy.contiguous(), numbers)
        rows, owners = torch.eye(numbers.shape[2]).repeat(2, 1), torch.tensor([0, 2])
        counts = torch.tensor([1, 0, 1]) * numbers.shape[2]
        expected = numbers[owners].float().mT.flatten(0, 1)
        with (
            mock.patch.object(bands, "BAND", min(band, numbers[0].numel())),
            mock.patch.object(deferred, "joined", wraps=deferred.joined) as joined,
            Widened([torch.bfloat16, torch.float16], torch.float32),
        ):
            found = [
                torch.cat(
                    [
                        functional.linear(x, lazy[e])
                        for x, e in zip(rows.chunk(2), (0, 2), strict=True)
                    ]
                ),
                functional.grouped_mm(rows, lazy.transpose(-2, -1), offs=counts.cumsum(0).int()),
                expert_linear(rows, lazy, counts, owners.repeat_interleave(counts[0]), 1),
            ]
    assert all(torch.equal(product, expected) for product in found)
    assert all(len(call.args[0]) <= 2 for call in joined.call_args_list)


@pytest.mark.parametrize("groups", [2, 3])
@pytest.mark.parametrize("kind", [Storage.BF16, Storage.MXFP8, Storage.FP4])
def test_a_grouped_linear_layer_is_copied_only_if_it_cuts_a_block(kind, groups, monkeypatch):
    torch.manual_seed(0)
    stack, (numbers,) = stack_of(kind, 1, 1536, 1536, (768, 32))
    lazy, x = deferred.row_of(Deferred.of(stack).float(), 0), torch.randn(groups, 5, 1536)
    monkeypatch.setattr(deferred, "joined", joined := mock.Mock(wraps=deferred.joined))
    found = torch.bmm(x, lazy.view(groups, -1, 1536).transpose(1, 2))
    expected = x.double() @ numbers.double().view(groups, -1, 1536).mT
    assert worst_error(found, expected) < 1e-5
    assert joined.called == (groups == 3 and kind.is_packed)


def test_an_embedding_casts_only_its_rows(monkeypatch):
    table, ids = torch.randn(9, 4).bfloat16(), torch.tensor([[8, 0], [3, 3]])
    monkeypatch.setattr(deferred, "joined", None)
    rows = functional.embedding(ids, Deferred.of(table).float())
    torch.testing.assert_close(rows, table.float()[ids], atol=0, rtol=0)
