"""A generator of models: each site composes its own spelling of mHC, or its own gate formula."""

from dataclasses import dataclass, replace
from functools import reduce

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

# Each takes the flattened streams and eps, and gives the normalised streams.
NORMS = {
    "rsqrt": lambda x, e: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + e),
    "divide": lambda x, e: x / torch.sqrt(e + (x * x).sum(-1, keepdim=True) / x.shape[-1]),
    "power": lambda x, e: (x.pow(2).mean(-1) + e).pow(-0.5)[..., None] * x,
    "vector": lambda x, e: x / (x.norm(dim=-1, keepdim=True) ** 2 / x.shape[-1] + e).sqrt(),
    "functional": lambda x, e: F.rms_norm(x, x.shape[-1:], eps=e),
}
# Not mHC's. Each takes streams [..., M, H] and an eps.
OTHER_NORMS = {
    "eps outside": lambda r, e: r / (r.square().mean((-2, -1), keepdim=True).sqrt() + e),
    "L2": lambda r, e: F.normalize(r.flatten(-2), dim=-1, eps=e).view_as(r) * 4,
    "whole LayerNorm": lambda r, e: F.layer_norm(r, r.shape[-2:], eps=e),
    "RMS of each": lambda r, e: F.rms_norm(r, r.shape[-1:], eps=e),
    "L2 of each": lambda r, e: F.normalize(r, dim=-1, eps=e) * 2,
    "LayerNorm of each": lambda r, e: F.layer_norm(r, r.shape[-1:], eps=e),
    "deviation of each": lambda r, e: (r - r.mean(-1, True)) / (r.std(-1, keepdim=True) + 0.1),
    "none": lambda r, e: r,
}
# mHC's as a factor, for after the projection.
LATE_NORMS = {
    "late": lambda x, e: torch.rsqrt(x.square().mean(-1, keepdim=True) + e),
    "late reciprocal": lambda x, e: 1 / (x.pow(2).sum(-1, keepdim=True) / x.shape[-1] + e).sqrt(),
    "late einsum": lambda x, e: (torch.einsum("...k,...k->...", x, x) / x.shape[-1] + e).rsqrt()[
        ..., None
    ],
}
# Each has the weight's layout, and applies it.
PROJECTIONS = {
    "linear": (False, F.linear),
    "matmul": (False, lambda x, w: x @ w.t()),
    "stored transposed": (True, torch.matmul),
    "einsum": (True, lambda x, w: torch.einsum("...k,kn->...n", x, w)),
    "broadcast": (False, lambda x, w: (x.unsqueeze(-2) * w).sum(-1)),
}
CUTS = {
    "slices": lambda z, n: [z[..., sum(n[:i]) : sum(n[: i + 1])] for i in range(len(n))],
    "split": lambda z, n: z.split(n, -1),
    "narrow": lambda z, n: [z.narrow(-1, sum(n[:i]), n[i]) for i in range(len(n))],
    "tensor_split": lambda z, n: z.tensor_split([sum(n[: i + 1]) for i in range(len(n) - 1)], -1),
}
SIGMOIDS = {"sigmoid": torch.sigmoid, "exp": lambda x: 1 / (1 + torch.exp(-x))}
# The steps of random gate formulas. Each keeps moderate values moderate.
STEPS = {
    **{name: getattr(F, name) for name in ("relu", "gelu", "silu", "elu", "selu", "celu", "mish")},
    **{name: getattr(F, name) for name in ("softplus", "softsign", "logsigmoid", "leaky_relu")},
    **{name: getattr(F, name) for name in ("hardsigmoid", "hardswish", "hardtanh", "relu6")},
    **{name: getattr(torch, name) for name in ("tanh", "erf", "sin", "cos", "abs", "neg")},
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "clamp": lambda x: x.clamp(-0.7, 1.1),
    "less the largest": lambda x: x - x.amax(-1, keepdim=True),
    "less the least": lambda x: x - x.min(-1, keepdim=True).values,
    "softmax": lambda x: x.softmax(-1),
    "centred": lambda x: x - x.mean(-1, keepdim=True),
    "LayerNorm": lambda x: F.layer_norm(x, x.shape[-1:], eps=0.5),
    "root": lambda x: (x.square() + 1) ** 0.3,
    "log": lambda x: x.abs().log1p(),
    "where": lambda x: torch.where(x > 0, x, 0.1 * x),
    "neighbours": lambda x: torch.maximum(x, x.roll(1, -1)),
    "running sum": lambda x: x.sigmoid().cumsum(-1) / x.shape[-1],
}
COLLAPSES = {
    "sum": lambda g, r: (g.unsqueeze(-1) * r).sum(-2),
    "einsum": lambda g, r: torch.einsum("...m,...mh->...h", g, r),
    "matmul": lambda g, r: (g[..., None, :] @ r).squeeze(-2),
    "columns": lambda g, r: (r.mT @ g[..., None])[..., 0],
    "loop": lambda g, r: sum(g[..., i, None] * r[..., i, :] for i in range(r.shape[-2])),
}
# Each gives Σ_i C[i, j] · R[i].
MIXES = {
    "matmul": lambda c, r: c.transpose(-1, -2) @ r,
    "einsum": lambda c, r: torch.einsum("...ij,...ih->...jh", c, r),
    "broadcast": lambda c, r: (c.unsqueeze(-1) * r.unsqueeze(-2)).sum(-3),
    "from the right": lambda c, r: (r.mT @ c).mT,
    "loop": lambda c, r: torch.stack(
        [(c[..., j, None] * r).sum(-2) for j in range(r.shape[-2])], -2
    ),
}
WRITES = {
    "broadcast": lambda p, x, mixed: p[..., None] * x[..., None, :] + mixed,
    "einsum": lambda p, x, mixed: mixed + torch.einsum("...m,...h->...mh", p, x),
    "outer": lambda p, x, mixed: mixed + p.unsqueeze(-1) @ x.unsqueeze(-2),
    "addcmul": lambda p, x, mixed: torch.addcmul(mixed, x.unsqueeze(-2), p.unsqueeze(-1)),
    "expand": lambda p, x, mixed: x.unsqueeze(-2).expand_as(mixed) * p[..., None] + mixed,
}
DIVISIONS = {
    "divide": lambda c, axis, e: c / (c.sum(axis, keepdim=True) + e),
    "reciprocal": lambda c, axis, e: c * (c.sum(axis) + e).unsqueeze(axis).reciprocal(),
}


def _rounds(c, divide, axes, rounds, eps):
    for _ in range(rounds):
        for axis in axes:
            c = divide(c, axis, eps)
    return c


def _deepseek(logits, divide, axes, rounds, eps):
    c = divide(logits.softmax(axes[0]) + eps, axes[1], eps)
    return _rounds(c, divide, axes, rounds - 1, eps)


def _log_vectors(logits, divide, axes, rounds, eps):
    v = torch.zeros_like(logits.sum(axes[1], keepdim=True))
    for _ in range(rounds):
        u = -(logits + v).logsumexp(axes[0], keepdim=True)
        v = -(logits + u).logsumexp(axes[1], keepdim=True)
    return (logits + u + v).exp()


def _vectors(logits, divide, axes, rounds, eps):
    k, v = logits.exp(), 1.0
    for _ in range(rounds):
        u = 1 / (k * v).sum(axes[0], keepdim=True)
        v = 1 / (k * u).sum(axes[1], keepdim=True)
    return v * k * u


SINKHORNS = {
    "deepseek": _deepseek,
    "paper": lambda x, *rest: _rounds(x.exp(), *rest),
    "shifted": lambda x, d, a, n, e: _rounds((x - x.amax((-2, -1), True)).exp(), d, a, n, 0),
    "softmax, same axis": lambda x, d, a, n, e: _rounds(x.softmax(a[0]) + e, d, a, n, e),
    "softmax, other axis": lambda x, d, a, n, e: _rounds(x.softmax(a[1]), d, a, n, e),
    "log": lambda x, d, a, n, e: _rounds(
        x, lambda c, axis, _: c - c.logsumexp(axis, keepdim=True), a, n, 0
    ).exp(),
    "log_softmax": lambda x, d, a, n, e: _rounds(
        x, lambda c, axis, _: c.log_softmax(axis), a, n, 0
    ).exp(),
    "log vectors": _log_vectors,
    "vectors": _vectors,
}


def _orthogonalised(logits, divide, axes, rounds, eps):
    c = logits / (torch.linalg.matrix_norm(logits, keepdim=True) + 1)
    for _ in range(2 * rounds):
        c = 1.5 * c - 0.5 * c @ c.mT @ c
    return c


# What else makes a C of logits.
OTHER_MATRICES = {
    "L1": lambda x, d, a, n, e: _rounds(
        (x - x.amax(a[0], True)).exp(), lambda c, axis, _: F.normalize(c, 1, axis), a, 2 * n, 0
    ),
    "rows only": lambda x, d, a, n, e: x.softmax(a[0]),
    "near the identity": lambda x, *_: torch.eye(x.shape[-1]) + 0.3 * x.tanh(),
    "triangular": lambda x, *_: x.sigmoid().tril(),
    "Newton-Schulz": _orthogonalised,
}


@dataclass(frozen=True)
class Spelling:
    """The choices that one site makes. The defaults are DeepSeek's formula."""

    norm: str = "rsqrt"
    norm_weight: bool = False
    projection: str = "linear"
    cut: str | None = "slices"  # None: a projection for each group of rows
    order: tuple[int, ...] = (0, 1, 2)
    sigmoid: str = "sigmoid"
    collapse: str = "sum"
    mix: str = "matmul"
    write: str = "broadcast"
    sinkhorn: str | None = "deepseek"  # None: no C
    division: str = "divide"
    axes: tuple[int, int] = (-1, -2)
    transposed: bool = False
    rounds: int = 2
    eps: float = 1e-3
    rms_eps: float = 1e-5
    multiplier: float = 2.0
    flat: bool = False  # work on [T, M, H]
    bias: bool = False  # the sublayer's, mixed in apart
    joined: bool = False  # the collapse and the mix are one product
    steps: tuple[tuple[str, ...], ...] = ((), (), ())  # done to each group of logits


def _one_of(options):
    return st.sampled_from(list(options))


spellings = st.builds(
    Spelling,
    norm=_one_of(NORMS | LATE_NORMS),
    norm_weight=st.booleans(),
    projection=_one_of(PROJECTIONS),
    cut=_one_of([*CUTS, None]),
    order=st.permutations([0, 1, 2]).map(tuple),
    sigmoid=_one_of(SIGMOIDS),
    collapse=_one_of(COLLAPSES),
    mix=_one_of(MIXES),
    write=_one_of(WRITES),
    sinkhorn=_one_of([*SINKHORNS, None]),
    division=_one_of(DIVISIONS),
    axes=_one_of([(-1, -2), (-2, -1)]),
    transposed=st.booleans(),
    rounds=st.integers(1, 3),
    eps=_one_of([0.0, 1e-6, 1e-3]),
    rms_eps=_one_of([0.0, 1e-20, 1e-5]),
    multiplier=_one_of([1.0, 2.0, 0.5]),
    flat=st.booleans(),
    bias=st.booleans(),
    joined=st.booleans(),
)
# Any of those, with a random formula for its gates.
formulas = st.builds(
    replace,
    spellings,
    norm=_one_of([*OTHER_NORMS, "rsqrt", "late"]),
    rms_eps=_one_of([1e-5, 1e-2]),
    sigmoid=_one_of([*SIGMOIDS, "tanh", "softplus", "softmax"]),
    sinkhorn=_one_of([*OTHER_MATRICES, "deepseek", "paper", "log", None]),
    steps=st.tuples(*[st.lists(_one_of(STEPS), max_size=3).map(tuple)] * 3),
)
# Among them H = M, H = M², and H equal to the traced sequence length or the rows of fn.
sizes = _one_of([(2, 2), (2, 8), (3, 3), (3, 5), (4, 4), (4, 16), (4, 24), (5, 7), (3, 300)])


class Gates(nn.Module):
    """The projection and the collapse, which a block and a head share."""

    def __init__(self, m, h, spelling, rows):
        super().__init__()
        self.spelling, self.rows = spelling, rows
        self.order = [group for group in spelling.order if group < len(rows)]
        counts = [sum(rows)] if spelling.cut else [rows[group] for group in self.order]
        weights = [torch.randn(count, m * h) * 2 / (m * h) ** 0.5 for count in counts]
        if PROJECTIONS[spelling.projection][0]:
            weights = [weight.T.contiguous() for weight in weights]
        self.weights = nn.ParameterList(weights)
        self.gamma = nn.Parameter(0.5 + torch.rand(m * h))
        self.scale = nn.Parameter(0.7 + 0.6 * torch.rand(len(rows)))
        self.bases = nn.ParameterList(torch.randn(count) for count in rows)

    def logits(self, streams):
        s = self.spelling
        flat = streams.flatten(-2).float()
        x = NORMS[s.norm](flat, s.rms_eps) if s.norm in NORMS else flat
        x = (
            OTHER_NORMS[s.norm](streams.float(), s.rms_eps).flatten(-2)
            if s.norm in OTHER_NORMS
            else x
        )
        x = x * self.gamma if s.norm_weight else x
        parts = [PROJECTIONS[s.projection][1](x, weight) for weight in self.weights]
        if s.norm in LATE_NORMS:
            parts = [part * LATE_NORMS[s.norm](flat, s.rms_eps) for part in parts]
        if s.cut:
            parts = CUTS[s.cut](parts[0], [self.rows[group] for group in self.order])
        return [
            reduce(
                lambda z, step: STEPS[step](z),
                s.steps[group],
                parts[self.order.index(group)] * self.scale[group] + base,
            )
            for group, base in enumerate(self.bases)
        ]

    def activation(self, logits):
        return (SIGMOIDS | STEPS)[self.spelling.sigmoid](logits)

    def collapse(self, logits, streams):
        gate = self.activation(logits) + self.spelling.eps
        return COLLAPSES[self.spelling.collapse](gate, streams.float()).to(streams.dtype)


class Head(Gates):
    """The last collapse of the streams."""

    def __init__(self, m, h, spelling):
        super().__init__(m, h, spelling, [m])

    def forward(self, streams):
        return self.collapse(self.logits(streams)[0], streams)


class Block(Gates):
    """A small sublayer in a hyper-connection. Tests override its steps."""

    def __init__(self, m, h, spelling, linear=nn.Linear):
        super().__init__(m, h, spelling, [m, m, m * m] if spelling.sinkhorn else [m, m])
        self.norm, self.linear = nn.RMSNorm(h), linear(h, h)
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)
        self.bias = nn.Parameter(torch.randn(h)) if spelling.bias else None

    def gates(self, logits):
        s, m = self.spelling, self.rows[0]
        post, comb = s.multiplier * self.activation(logits[1]), None
        if s.sinkhorn:
            square = logits[2].unflatten(-1, (m, m))
            make = (SINKHORNS | OTHER_MATRICES)[s.sinkhorn]
            comb = make(square, DIVISIONS[s.division], s.axes, s.rounds, s.eps)
        return post, comb

    def post(self, x, streams, post, comb):
        s, mixed = self.spelling, streams.float()
        if comb is not None:
            mixed = MIXES[s.mix](comb.mT if s.transposed else comb, mixed)
        return self.write(post, x, mixed).to(streams.dtype)

    def write(self, post, x, mixed):
        mixed = WRITES[self.spelling.write](post, x.float(), mixed)
        return mixed if self.bias is None else mixed + post.unsqueeze(-1) * self.bias

    def sublayer(self, x):
        return self.linear(self.norm(x)).sin()

    def forward(self, given):
        streams = given.reshape(-1, *given.shape[-2:]) if self.spelling.flat else given
        logits = self.logits(streams)
        if self.spelling.joined and self.spelling.sinkhorn:
            (post, comb), pre = self.gates(logits), self.activation(logits[0]) + self.spelling.eps
            both = torch.cat([pre.unsqueeze(-1), comb], -1).mT @ streams
            x = self.sublayer(both[..., 0, :])
            return self.write(post, x, both[..., 1:, :]).reshape(given.shape)
        x = self.sublayer(self.collapse(logits[0], streams))
        return self.post(x, streams, *self.gates(logits)).reshape(given.shape)


def build(m, h, block_spellings, head_spelling=None, block=Block):
    """Streams [..., M, H] → [..., H], or → streams if there is no head."""
    torch.manual_seed(0)
    layers = [block(m, h, spelling) for spelling in block_spellings]
    return nn.Sequential(*layers, *([Head(m, h, head_spelling)] if head_spelling else [])).eval()
