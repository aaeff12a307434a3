"""Decoders as researchers write them, with no cache of their own."""

import math

import torch
import torch.nn.functional as F
from hyper_connections import mc_get_init_and_expand_reduce_stream_functions
from torch import Tensor, nn


class Attention(nn.Module):
    """Causal self-attention, by torch's fused op or by hand with a stored triangle."""

    def __init__(self, width: int, heads: int, context: int, fused: bool) -> None:
        super().__init__()
        self.norm, self.heads, self.fused = nn.LayerNorm(width), heads, fused
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        if not fused:
            self.register_buffer("seen", torch.ones(1, 1, context, context).tril())

    def forward(self, x: Tensor) -> Tensor:
        """Mix each token with the ones before it."""
        batch, length, width = x.shape
        parts = self.qkv(self.norm(x)).split(width, dim=2)
        q, k, v = (t.view(batch, length, self.heads, -1).transpose(1, 2) for t in parts)
        if self.fused:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = q @ k.transpose(-2, -1) / math.sqrt(k.shape[-1])
            hidden = self.get_buffer("seen")[:, :, :length, :length] == 0
            y = scores.masked_fill(hidden, -math.inf).softmax(-1) @ v
        return self.out(y.transpose(1, 2).contiguous().view(batch, length, width))


class Gpt(nn.Module):
    """A GPT in nanoGPT's manner, with four streams from `hyper-connections`."""

    def __init__(
        self,
        words: int = 50,
        width: int = 32,
        heads: int = 2,
        layers: int = 1,
        context: int = 48,
        fused: bool = True,
        last_only: bool = True,
    ) -> None:
        super().__init__()
        connect, self.expand, self.reduce = mc_get_init_and_expand_reduce_stream_functions(4)
        self.context, self.last_only = context, last_only
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential()
        for _ in range(layers):
            up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
            mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)
            for branch in (Attention(width, heads, context, fused), mlp):
                self.blocks.append(connect(dim=width, branch=branch, layer_index=len(self.blocks)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)

    def forward(self, idx: Tensor) -> tuple[Tensor, None]:
        """Return the logits, and no loss."""
        assert idx.shape[1] <= self.context
        x = self.words(idx) + self.places(torch.arange(0, idx.shape[1], dtype=torch.long))
        x = self.norm(self.reduce(self.blocks(self.expand(x))))
        return self.head(x[:, [-1], :] if self.last_only else x), None
