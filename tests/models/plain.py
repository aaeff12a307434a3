"""A small language model whose mHC is plain functions, as in a model that users bring."""

import torch
from torch import nn


def hc_pre(streams, fn, scale, base, rounds=20, eps=1e-6):
    m = streams.shape[-2]
    flat = streams.flatten(-2).float()
    z = (flat @ fn.float().T) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + eps)
    pre = torch.sigmoid(z[..., :m] * scale[0] + base[:m]) + eps
    post = torch.sigmoid(z[..., m : 2 * m] * scale[1] + base[m : 2 * m]) * 2
    comb = (z[..., 2 * m :] * scale[2] + base[2 * m :]).unflatten(-1, (m, m)).softmax(-1) + eps
    comb = comb / (comb.sum(-2, keepdim=True) + eps)
    for _ in range(rounds - 1):
        comb = comb / (comb.sum(-1, keepdim=True) + eps)
        comb = comb / (comb.sum(-2, keepdim=True) + eps)
    return post.unsqueeze(-1), comb, (pre.unsqueeze(-1) * streams).sum(-2).to(streams.dtype)


def hc_post(x, streams, post, comb):
    mixed = torch.einsum("...ij,...ih->...jh", comb, streams.float())
    return (post * x.unsqueeze(-2) + mixed).to(streams.dtype)


def hc_head(streams, fn, scale, base, eps=1e-6):
    flat = streams.flatten(-2).float()
    z = (flat @ fn.float().T) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + eps)
    pre = torch.sigmoid(z * scale + base) + eps
    return (pre.unsqueeze(-1) * streams).sum(-2).to(streams.dtype)


class Gates(nn.Module):
    def __init__(self, rows, groups, features):
        super().__init__()
        self.fn = nn.Parameter(torch.randn(rows, features) * 3 / features**0.5)
        self.scale = nn.Parameter(0.7 + 0.6 * torch.rand(groups))
        self.base = nn.Parameter(torch.randn(rows))


def rms_norm(h):
    norm = nn.RMSNorm(h, eps=1e-5)
    nn.init.uniform_(norm.weight, 0.7, 1.3)
    return norm


class Block(Gates):
    def __init__(self, m, h, rounds):
        super().__init__(2 * m + m * m, 3, m * h)
        self.rounds, self.norm, self.linear = rounds, rms_norm(h), nn.Linear(h, h)

    def forward(self, streams):
        post, comb, x = hc_pre(streams, self.fn, self.scale, self.base, self.rounds)
        return hc_post(torch.tanh(self.linear(self.norm(x))), streams, post, comb)


class PlainModel(nn.Module):
    def __init__(self, m=4, h=32, depth=2, rounds=20, vocabulary=50):
        super().__init__()
        self.m, self.embed = m, nn.Embedding(vocabulary, h)
        self.blocks = nn.ModuleList(Block(m, h, rounds) for _ in range(depth))
        self.head, self.norm, self.out = Gates(m, 1, m * h), rms_norm(h), nn.Linear(h, vocabulary)

    def forward(self, input_ids):
        streams = self.embed(input_ids).unsqueeze(-2).repeat(1, 1, self.m, 1)
        for block in self.blocks:
            streams = block(streams)
        return self.out(self.norm(hc_head(streams, self.head.fn, self.head.scale, self.head.base)))


def plain_model(seed=0, **sizes):
    torch.manual_seed(seed)
    return PlainModel(**sizes).eval()
