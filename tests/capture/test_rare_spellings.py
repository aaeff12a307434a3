"""One step at a time, written in a way that the generator of spellings does not draw."""

import math

import pytest
import torch
import torch.nn.functional as F
from einops import einsum, rearrange, reduce
from torch import nn

from testkit.capturing import captured_exactly, names

M, H, EPS = 4, 12, 1e-4


def sinkhorn(c, step, axes=(-1, -2)):
    for axis in axes * 3:
        c = step(c, axis)
    return c


def by_sum(c, axis):
    return c / (c.sum(axis, keepdim=True) + EPS)


def by_diagonal(c, axis):
    scaling = torch.diag_embed(1 / (c.sum(axis) + EPS))
    return scaling @ c if axis == -1 else c @ scaling


def by_ones(c, axis):
    return c / (c @ torch.ones(M, 1) if axis == -1 else torch.ones(1, M) @ c)


def with_marginals(z):
    u, v, marginal = torch.zeros_like(z[..., 0]), torch.zeros_like(z[..., 0]), -math.log(M)
    for _ in range(3):
        u = marginal - (z + v.unsqueeze(-2)).logsumexp(-1)
        v = marginal - (z + u.unsqueeze(-1)).logsumexp(-2)
    return (z + u.unsqueeze(-1) + v.unsqueeze(-2)).exp() * M


def by_vectors(z, marginal=1):
    k = z.exp()
    v = torch.ones_like(k[..., :1])
    for _ in range(3):
        u = marginal / (k @ v)
        v = marginal / (k.mT @ u)
    return u * k * v.mT / marginal


def by_transposing(z):
    c = z.exp()
    for _ in range(6):
        c = by_sum(c, -1).mT
    return c


def flat_rms(x):
    return x.square().mean(-1, keepdim=True) + EPS


def mix(c, r):
    return c.mT @ r


USUAL = {
    "project": lambda r, w: F.linear(r.flatten(-2), w) * flat_rms(r.flatten(-2)).rsqrt(),
    "cut": lambda z: z.split([M, M, M * M], -1),
    "gates": lambda a, b: (a.sigmoid() + EPS, 2 * b.sigmoid()),
    "comb": lambda z: sinkhorn(z.exp(), by_sum),
    "collapse": lambda g, r: (g[..., None] * r).sum(-2),
    "post": lambda p, x, c, r: p[..., None] * x[..., None, :] + mix(c, r),
    "norm": lambda x, w: F.rms_norm(x, (H,), w, EPS),
}


def normed(norm):
    return lambda r, w: F.linear(norm(r.flatten(-2)), w)


def gated(sigmoid):
    return lambda a, b: (sigmoid(a), 2 * sigmoid(b))


RARE = {
    "project": {
        "abs squared": normed(lambda x: x / (x.abs().pow(2).mean(-1, True) + EPS).sqrt()),
        "vector norm, no eps": normed(lambda x: x / x.norm(dim=-1, keepdim=True) * (M * H) ** 0.5),
        "hypot": normed(
            lambda x: x / torch.hypot(x.norm(dim=-1, keepdim=True), x.new_tensor(0.1)) * 7
        ),
        "exp of log": normed(lambda x: x * (-0.5 * flat_rms(x).log()).exp()),
        "in fp64": lambda r, w: USUAL["project"](r.double(), w.double()).float(),
        "over two axes": lambda r, w: F.linear(F.rms_norm(r, (M, H), eps=EPS).flatten(-2), w),
        "mean of means": lambda r, w: F.linear(
            (r * (r.square().mean(-1, True).mean(-2, True) + EPS).rsqrt()).flatten(-2), w
        ),
        "matrix norm": lambda r, w: (
            F.linear(r.flatten(-2), w)
            / (torch.linalg.matrix_norm(r)[..., None] ** 2 / (M * H) + EPS).sqrt()
        ),
        "width first": lambda r, w: USUAL["project"](r.mT, w),
        "weights on the left": lambda r, w: (
            (w @ r.flatten(-2)[..., None]).squeeze(-1) / flat_rms(r.flatten(-2)).sqrt()
        ),
        "tokens as columns": lambda r, w: (
            (w @ r.reshape(-1, M * H).T).T.reshape(*r.shape[:2], -1)
            / flat_rms(r.flatten(-2)).sqrt()
        ),
        "convolution": lambda r, w: (
            F.conv1d(r.flatten(-2).mT, w[..., None]).mT / flat_rms(r.flatten(-2)).sqrt()
        ),
        "stream by stream": lambda r, w: (
            sum(F.linear(s, part) for s, part in zip(r.unbind(-2), w.chunk(M, 1), strict=True))
            / flat_rms(r.flatten(-2)).sqrt()
        ),
        "unflattened": lambda r, w: (
            torch.einsum("bsmh,nmh->bsn", r, w.view(-1, M, H)) / flat_rms(r.flatten(-2)).sqrt()
        ),
        "joined": lambda r, w: F.linear(
            F.rms_norm(torch.cat(r.unbind(-2), -1), (M * H,), eps=EPS), w
        ),
        "inner": lambda r, w: torch.inner(r.flatten(-2), w) / flat_rms(r.flatten(-2)).sqrt(),
    },
    "cut": {
        "dsplit": lambda z: z.dsplit([M, 2 * M]),
        "chunks": lambda z: (*z[..., : 2 * M].chunk(2, -1), z[..., 2 * M :]),
        "rows of M": lambda z: (
            z.unflatten(-1, (-1, M))[..., 0, :],
            z.unflatten(-1, (-1, M))[..., 1, :],
            z.unflatten(-1, (-1, M))[..., 2:, :].flatten(-2),
        ),
        "interleaved": lambda z: (z[..., : 2 * M : 2], z[..., 1 : 2 * M : 2], z[..., 2 * M :]),
        "indices": lambda z: (z[..., [3, 1, 2, 0]], z[..., torch.arange(4, 8)], z[..., -M * M :]),
    },
    "gates": {
        "exp over 1 + exp": gated(lambda z: z.exp() / (1 + z.exp())),
        "logsigmoid": gated(lambda z: F.logsigmoid(z).exp()),
        "one minus": gated(lambda z: 1 - torch.sigmoid(-z)),
        "tanh": gated(lambda z: 0.5 + 0.5 * torch.tanh(z / 2)),
        "one sigmoid": lambda a, b: (
            torch.cat([a, b], -1).sigmoid() * torch.tensor([1.0] * M + [2.0] * M)
        ).chunk(2, -1),
    },
    "comb": {
        "exp2": lambda z: sinkhorn(z.exp2(), by_sum),
        "power of e": lambda z: sinkhorn(math.e**z, by_sum),
        "temperature": lambda z: sinkhorn((z / 0.7).exp(), by_sum),
        "diagonal matrices": lambda z: sinkhorn(z.exp(), by_diagonal),
        "products with ones": lambda z: sinkhorn(z.exp(), by_ones),
        "means": lambda z: sinkhorn(z.exp(), lambda c, a: c / (c.mean(a, True) * M + EPS)),
        "L1 norms": lambda z: sinkhorn(z.exp(), lambda c, a: c / (c.norm(1, a, True) + EPS)),
        "marginals": with_marginals,
        "vectors": by_vectors,
        "vectors with marginals": lambda z: by_vectors(z, 1 / M),
        "transposing": by_transposing,
        "softmax by hand": lambda z: sinkhorn(
            (e := (z - z.max(-1, True).values).exp()) / e.sum(-1, True) + EPS, by_sum
        ),
        "softmin": lambda z: sinkhorn(F.softmin(z, -1), by_sum),
        "exp of log_softmax": lambda z: sinkhorn(z.log_softmax(-1).exp() + EPS, by_sum),
        "log of sums": lambda z: sinkhorn(z, lambda c, a: c - c.exp().sum(a, True).log()).exp(),
        "in fp64": lambda z: sinkhorn(z.double().exp(), by_sum).float(),
        "a near-identity start": lambda z: sinkhorn((z + 3 * torch.eye(M)).exp(), by_sum),
    },
    "collapse": {
        "bmm": lambda g, r: torch.bmm(g.reshape(-1, 1, M), r.flatten(0, 1)).view_as(r[..., 0, :]),
        "einops": lambda g, r: reduce(
            rearrange(g, "b s m -> b s m 1") * r, "b s m h -> b s h", "sum"
        ),
        "streams first": lambda g, r: (g.movedim(-1, 0)[..., None] * r.movedim(-2, 0)).sum(0),
        "flat": lambda g, r: sum((g.repeat_interleave(H, -1) * r.flatten(-2)).chunk(M, -1)),
    },
    "post": {
        "baddbmm": lambda p, x, c, r: torch.baddbmm(
            (p[..., None] * x[..., None, :]).flatten(0, 1), c.flatten(0, 1).mT, r.flatten(0, 1)
        ).view_as(r),
        "einops": lambda p, x, c, r: (
            einsum(p, x, "b s m, b s h -> b s m h") + einsum(c, r, "b s i j, b s i h -> b s j h")
        ),
        "two loops": lambda p, x, c, r: torch.stack(
            [
                p[..., j, None] * x + sum(c[..., i, j, None] * r[..., i, :] for i in range(M))
                for j in range(M)
            ],
            -2,
        ),
        "streams first": lambda p, x, c, r: (
            p.permute(2, 0, 1)[..., None] * x + torch.einsum("bsij,bsih->jbsh", c, r)
        ).permute(1, 2, 0, 3),
    },
    "norm": {
        "Gemma's": lambda x, w: x * flat_rms(x).rsqrt() * (1 + w),
        "no weight": lambda x, w: x / flat_rms(x).sqrt(),
    },
}


class Block(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.fn = nn.Parameter(torch.randn(2 * M + M * M, M * H) * 2 / (M * H) ** 0.5)
        self.base, self.weight = nn.Parameter(torch.randn(24)), nn.Parameter(torch.rand(H))

    def forward(self, r):
        do = self.steps
        a, b, c = do["cut"](0.9 * do["project"](r, self.fn) + self.base)
        pre, post = do["gates"](a, b)
        x = do["norm"](do["collapse"](pre, r), self.weight).sin()
        return do["post"](post, x, do["comb"](c.unflatten(-1, (M, M))), r)


@pytest.mark.parametrize(("step", "name"), [(s, name) for s in RARE for name in RARE[s]])
def test_it_is_captured_whole(step, name):
    torch.manual_seed(0)
    steps = USUAL | {step: RARE[step][name]}
    captured = captured_exactly(nn.Sequential(Block(steps), Block(steps)), torch.randn(2, 5, M, H))
    assert [miss.reason for miss in captured.near_misses] == []
    assert [s.spec.op.kind for s in captured.sites] == ["Pre", "PostPre", "Post"], names(captured)
    assert captured.sites[1].spec.op.norm
