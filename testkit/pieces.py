"""The pieces of a hyper-connection, for a test to put together in its own way."""

import torch
import torch.nn.functional as F
from torch import nn


class Pieces(nn.Module):
    """A model that computes `step(self, *inputs)`. `buffers` become its attributes."""

    def __init__(self, m, h, step, **buffers):
        super().__init__()
        torch.manual_seed(0)
        self.m, self.step, self.layer = m, step, nn.Linear(h, h)
        self.fn = nn.Parameter(torch.randn(m * (m + 2), m * h) * 2 / (m * h) ** 0.5)
        self.base = nn.Parameter(torch.randn(m * (m + 2)))
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.eval()

    def forward(self, *inputs):
        return self.step(self, *inputs)

    def logits(self, streams):
        flat, m = streams.flatten(-2), self.m
        z = F.linear(F.rms_norm(flat, flat.shape[-1:], eps=1e-6), self.fn) + self.base
        return z[..., :m], z[..., m : 2 * m], z[..., 2 * m :].unflatten(-1, (m, m))

    def gates(self, streams):
        pre, post, comb = self.logits(streams)
        return pre.sigmoid(), post.sigmoid(), comb.softmax(-1)

    def collapsed(self, pre, streams):
        return (pre.unsqueeze(-1) * streams).sum(-2)

    def written(self, post, x):
        """The sublayer's output for each stream."""
        return post.unsqueeze(-1) * self.layer(x).tanh().unsqueeze(-2)

    def mix(self, streams, pre, post, comb):
        return self.written(post, self.collapsed(pre, streams)) + comb.mT @ streams

    def site(self, streams):
        return self.mix(streams, *self.gates(streams))
