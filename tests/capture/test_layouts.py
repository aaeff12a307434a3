"""Streams on any axis, gates with no projection, and published forms that stay near misses."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from testkit.capturing import captured_exactly
from testkit.pieces import Pieces

M, H = 4, 24
FUSED = ["Pre", "PostPre", "PostHead"]


def kinds(captured):
    return [site.spec.op.kind for site in captured.sites]


def ops_left(captured):
    return [str(node.target) for node in captured.program.graph.nodes]


def unfolded(folded):
    return folded.unflatten(0, (-1, M)).transpose(1, 2)


def folded(streams):
    return streams.transpose(1, 2).flatten(0, 1)


def added_in_the_batch_axis(s, r):
    streams = unfolded(r)
    p, q, _ = s.gates(streams)
    return r + folded(s.written(q, s.collapsed(p, streams)))


def unfolded_for_each_use(s, r):
    p, q, c = s.gates(unfolded(r))
    return folded(c.mT @ unfolded(r)) + folded(s.written(q, s.collapsed(p, unfolded(r))))


def static_in_the_batch_axis(s, r):
    c = s.base[2 * M :].view(M, M).softmax(-1)
    x = torch.einsum("m,bsmh->bsh", s.base[:M].sigmoid(), unfolded(r))
    y = torch.einsum("m,bsh->bsmh", s.base[M : 2 * M], s.layer(x).tanh())
    return folded(torch.einsum("ij,bsih->bsjh", c, unfolded(r)) + y)


def with_spare_axes(s, r):
    streams = unfolded(r)[:, :, None]
    p, q, _ = s.gates(streams)
    x = torch.einsum("bsfm,bsfmh->bsfh", p, streams).squeeze(2)
    return r + folded(torch.einsum("bsfm,bsfh->bsfmh", q, s.layer(x)[:, :, None].tanh())[:, :, 0])


@pytest.mark.parametrize(
    ("site", "dynamic"),
    [
        (added_in_the_batch_axis, 2),
        (unfolded_for_each_use, 0),
        (static_in_the_batch_axis, 0),
        (with_spare_axes, 0),
    ],
)
def test_streams_folded_into_the_batch_axis(site, dynamic):
    def step(s, x):
        return site(s, site(s, x.repeat_interleave(M, 0))).unflatten(0, (-1, M)).sum(1)

    captured = captured_exactly(Pieces(M, H, step), torch.randn(2, 7, H), dynamic=dynamic)
    assert kinds(captured) == FUSED and not captured.near_misses


def test_static_gates_and_no_c():
    def site(s, r):
        return r + s.written(s.base[M : 2 * M], s.collapsed(s.base[:M], r))

    def step(s, x):
        return site(s, site(s, x.unsqueeze(2) + s.fn[:M, :H])).sum(2)

    captured = captured_exactly(Pieces(M, H, step), torch.randn(2, 7, H))
    assert kinds(captured) == FUSED and not captured.near_misses


def by_einsum(axes):
    """Two sites and a head on streams with these axes. No tensor of them is [..., M, H]."""
    one = axes.replace("m", "")

    def gates(s, r):
        z = torch.einsum(f"{axes},kmh->bsk", r, s.fn.view(-1, M, H)) + s.base
        return z[..., :M].sigmoid(), z[..., M : 2 * M].tanh(), z[..., 2 * M :].unflatten(-1, (M, M))

    def site(s, r):
        p, q, c = gates(s, r)
        y = torch.einsum(f"bsm,{axes}->{one}", p, r).sin()
        mixed = torch.einsum(f"bsmn,{axes}->{axes.replace('m', 'n')}", c.softmax(-1), r)
        return mixed + torch.einsum(f"bsm,{one}->{axes}", q, y)

    def step(s, r):
        r = site(s, site(s, r))
        return torch.einsum(f"bsm,{axes}->{one}", gates(s, r)[0], r)

    return step


@pytest.mark.parametrize("axes", ["bmsh", "mbsh", "bmhs", "bhms", "bshm"])
@pytest.mark.parametrize("tokens", [(2, 7), (M, H)], ids=["distinct sizes", "equal sizes"])
def test_streams_on_any_axis(axes, tokens):
    size = dict(zip("bsmh", (*tokens, M, H), strict=True))
    x = torch.randn([size[axis] for axis in axes])
    captured = captured_exactly(Pieces(M, H, by_einsum(axes)), x, dynamic=0)
    assert kinds(captured) == FUSED and not captured.near_misses
    # The streams are transposed once. With channels first, so is each sublayer's input and output.
    around_sublayers = 5 if axes.replace("m", "") != "bsh" else 0
    assert ops_left(captured).count("aten.permute.default") == 1 + around_sublayers


@pytest.mark.parametrize("dynamic", [0, 1])
def test_the_channels_first_form_of_hyper_connections(dynamic):
    from hyper_connections import hyper_connections_channel_first as code

    expand, reduce = code.get_expand_reduce_stream_functions(M)
    layers = [code.HyperConnections(M, dim=H, branch=nn.Conv2d(H, H, 3, 1, 1)) for _ in range(2)]
    model = nn.Sequential(expand, *layers, reduce).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    captured = captured_exactly(model, torch.randn(2, H, 6, 7), dynamic=dynamic)
    assert kinds(captured) == FUSED and not captured.near_misses


def weighs_channels(s, r):
    p, q, c = s.gates(r)
    normed = F.rms_norm(r.flatten(-2), (M * H,), s.fn[0], 1e-6).view_as(r)
    return s.written(q, s.collapsed(p, normed)) + c.mT @ r


def alternating_updates(s, r):
    """Gemma 3n's AltUp, on [M, B, S, H]."""

    def route(x):
        return F.linear(F.rms_norm(x, (H,), eps=1e-6), s.fn[:M, :H]).tanh()

    c = F.linear(route(r[0]), s.fn[M : M + M * M, :M]).unflatten(-1, (M, M)).mT
    predicted = (r.permute(1, 2, 3, 0) @ c).permute(3, 0, 1, 2) + r
    y = s.layer(predicted[0]).tanh()
    q = (F.linear(route(y), s.fn[:M, -M:]) + 1).permute(2, 0, 1).unsqueeze(-1)
    return (y - predicted[0]).repeat(M, 1, 1, 1) * q + predicted


def cayley(s, r):
    p, q, c = s.logits(r)
    skew = c - c.mT
    c = torch.linalg.solve(torch.eye(M) + skew, torch.eye(M) - skew)
    return s.mix(r, p.sigmoid(), q.sigmoid(), c)


def attention_residuals(s, x):
    """Kimi K3's: each sublayer attends over the outputs so far, and nothing is mixed back."""
    stack = torch.stack([x, s.layer(x), s.layer(x.sin())])
    logits = torch.einsum("h,nbsh->nbs", s.fn[0, :H], F.rms_norm(stack, (H,), eps=1e-6))
    return s.layer(torch.einsum("nbs,nbsh->bsh", logits.softmax(0), stack))


@pytest.mark.parametrize(
    ("step", "shape", "reason"),
    [
        (weighs_channels, (2, 7, M, H), "a stored weight for each channel"),
        (alternating_updates, (M, 2, 7, H), "from the sublayer's output"),
        (cayley, (2, 7, M, H), "solve`"),
        (attention_residuals, (2, 7, H), "no post · x + Cᵀ · R"),
        (attention_residuals, (2, 40, H), "no post · x + Cᵀ · R"),
    ],
)
def test_other_published_forms_are_near_misses(step, shape, reason):
    captured = captured_exactly(Pieces(M, H, step), torch.randn(shape), dynamic=0)
    assert [reason in miss.reason for miss in captured.near_misses] == [True], captured.near_misses
