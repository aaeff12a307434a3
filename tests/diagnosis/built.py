"""Models built to be healthy, and to collapse."""

import torch
from torch import nn

from mhc_export import nn as mhc

WIDTH, CLASSES = 16, 11


class Static(nn.Module):
    def __init__(self, streams=4, depth=4, shared=0):
        super().__init__()
        self.streams, self.embed = streams, nn.Embedding(CLASSES, WIDTH)
        self.layers = mhc.static_layers(
            lambda _: nn.Linear(WIDTH, WIDTH), depth, streams, WIDTH, shared
        )
        self.fuse, self.out = mhc.GatedFusion(streams, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, input_ids, attention_mask=None):
        streams = mhc.expand_streams(self.embed(input_ids), self.streams)
        return self.out(self.fuse(self.layers(streams)))


@torch.no_grad()
def static(collapse_from=None, **sizes):
    """From that layer on, every stream gets the same large update."""
    torch.manual_seed(0)
    model = Static(**sizes)
    for index, block in enumerate(model.layers):
        collapses = collapse_from is not None and index >= collapse_from
        block.matrix.copy_(
            torch.full_like(block.matrix, 30) if collapses else torch.eye(block.streams)
        )
    return model.eval()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(x).tanh()


def grown(depth=3, streams=4):
    """mHC around ordinary blocks, and what those blocks computed for `features()`."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Residual() for _ in range(depth)))
    before = model(features()).detach()
    mhc.grow_mhc(model, streams, WIDTH)
    return model, before


def tokens(batch=4, length=6):
    return torch.randint(CLASSES, (batch, length), generator=torch.Generator().manual_seed(1))


def features():
    return torch.randn(4, 6, WIDTH, generator=torch.Generator().manual_seed(1))
