"""A small language model whose mHC is plain functions, as in a model that users bring.

python examples/small_model.py model.pt
"""

import sys

import torch
from torch import Tensor, nn


def hc_pre(
    streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, rounds: int = 20, eps: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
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


def hc_post(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    mixed = torch.einsum("...ij,...ih->...jh", comb, streams.float())
    return (post * x.unsqueeze(-2) + mixed).to(streams.dtype)


def hc_head(streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, eps: float = 1e-6) -> Tensor:
    flat = streams.flatten(-2).float()
    z = (flat @ fn.float().T) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + eps)
    pre = torch.sigmoid(z * scale + base) + eps
    return (pre.unsqueeze(-1) * streams).sum(-2).to(streams.dtype)


class Gates(nn.Module):
    def __init__(self, rows: int, groups: int, features: int) -> None:
        super().__init__()
        self.fn = nn.Parameter(torch.randn(rows, features) * 3 / features**0.5)
        self.scale = nn.Parameter(0.7 + 0.6 * torch.rand(groups))
        self.base = nn.Parameter(torch.randn(rows))


def rms_norm(h: int) -> nn.RMSNorm:
    norm = nn.RMSNorm(h, eps=1e-5)
    nn.init.uniform_(norm.weight, 0.7, 1.3)
    return norm


class Block(Gates):
    def __init__(self, m: int, h: int, rounds: int) -> None:
        super().__init__(2 * m + m * m, 3, m * h)
        self.rounds, self.norm, self.linear = rounds, rms_norm(h), nn.Linear(h, h)

    def forward(self, streams: Tensor) -> Tensor:
        post, comb, x = hc_pre(streams, self.fn, self.scale, self.base, self.rounds)
        return hc_post(torch.tanh(self.linear(self.norm(x))), streams, post, comb)


class PlainModel(nn.Module):
    def __init__(
        self, m: int = 4, h: int = 32, depth: int = 2, rounds: int = 20, vocabulary: int = 50
    ) -> None:
        super().__init__()
        self.m, self.embed = m, nn.Embedding(vocabulary, h)
        self.blocks = nn.ModuleList(Block(m, h, rounds) for _ in range(depth))
        self.head, self.norm, self.out = Gates(m, 1, m * h), rms_norm(h), nn.Linear(h, vocabulary)

    def forward(self, input_ids: Tensor) -> Tensor:
        streams = self.embed(input_ids).unsqueeze(-2).repeat(1, 1, self.m, 1)
        for block in self.blocks:
            streams = block(streams)
        return self.out(self.norm(hc_head(streams, self.head.fn, self.head.scale, self.head.base)))


def plain_model(seed: int = 0, **sizes: int) -> PlainModel:
    torch.manual_seed(seed)
    return PlainModel(**sizes).eval()


if __name__ == "__main__":
    torch.save(plain_model(h=256, depth=6), sys.argv[1])
