"""Whole models with the hyper-connections that people publish, other than DeepSeek's.

`FORMS` are written here from their maths. `PACKAGES` use other projects' own code, unchanged.
Each takes M, H and a number of sublayers, and gives a model from [B, S, H] to [B, S, H].
"""

import importlib
import itertools
import math
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn


def sublayer(h):
    """A small stand-in for attention or an MLP."""
    return nn.Sequential(nn.RMSNorm(h), nn.Linear(h, h), nn.Tanh())


def _weight(rows, columns):
    return nn.Parameter(torch.randn(rows, columns) * 2 / math.sqrt(columns))


class _Connection(nn.Module):
    """A sublayer in a hyper-connection, whose subclass gives pre, post and C."""

    def __init__(self, m, h, branch, rows=None):
        super().__init__()
        self.m, self.h, self.branch = m, h, branch
        self.rows = [m, m, rows or m * m]
        self.fn = _weight(sum(self.rows), m * h)
        self.scale = nn.Parameter(0.7 + 0.6 * torch.rand(3))
        self.base = nn.Parameter(torch.randn(sum(self.rows)))

    def logits(self, z):
        parts = zip(z.split(self.rows, -1), self.scale, self.base.split(self.rows), strict=True)
        return [part * scale + base for part, scale, base in parts]

    def forward(self, streams):
        pre, post, comb = self.gates(streams)
        y = self.branch((pre.unsqueeze(-1) * streams).sum(-2))
        return post.unsqueeze(-1) * y.unsqueeze(-2) + comb.mT @ streams


class EpsOutside(_Connection):
    """megatron-core's default: the eps is added to the root, and the bias is mixed in apart."""

    def __init__(self, m, h, branch):
        super().__init__(m, h, branch)
        self.bias = nn.Parameter(torch.randn(h))

    def forward(self, streams):
        flat = streams.flatten(-2)
        inverse = 1 / (flat.norm(dim=-1, keepdim=True) / math.sqrt(flat.shape[-1]) + 1e-6)
        pre, post, comb = self.logits(F.linear(flat, self.fn) * inverse)
        comb = comb.unflatten(-1, (self.m, self.m)).softmax(-1) + 1e-6
        for axis in [-2] + [-1, -2] * 19:
            comb = comb / (comb.sum(axis, keepdim=True) + 1e-6)
        y = self.branch(((pre.sigmoid() + 1e-6).unsqueeze(-1) * streams).sum(-2))
        post = 2 * post.sigmoid().unsqueeze(-1)
        return comb.mT @ streams + post * y.unsqueeze(-2) + post * self.bias


class Clamped(_Connection):
    """Clamped logits, a maximum that does not cancel, and sums that are held above an eps."""

    def gates(self, streams):
        flat = streams.flatten(-2)
        pre, post, comb = self.logits(
            F.linear(F.rms_norm(flat, flat.shape[-1:], eps=1e-6), self.fn)
        )
        comb = comb.clamp(-20, 20).unflatten(-1, (self.m, self.m))
        comb = (comb - comb.amax((-2, -1), keepdim=True)).exp()
        for axis in [-1, -2] * 20:
            comb = comb / comb.sum(axis, keepdim=True).clamp_min(1e-6)
        return pre.clamp(-10, 10).sigmoid(), 2 * post.clamp(-10, 10).sigmoid(), comb.mT


class Permutations(_Connection):
    """mHC-lite: C is a softmax over all permutation matrices."""

    def __init__(self, m, h, branch):
        super().__init__(m, h, branch, math.factorial(m))
        self.gamma = nn.Parameter(0.3 * torch.randn(m * h))
        self.register_buffer("matrices", torch.eye(m)[list(itertools.permutations(range(m))), :])

    def gates(self, streams):
        normed = F.normalize(streams.flatten(-2), dim=-1) * math.sqrt(self.m * self.h)
        pre, post, shares = self.logits(F.linear(normed * (1 + self.gamma), self.fn))
        comb = torch.einsum("...k,kij->...ij", shares.softmax(-1), self.matrices)
        return pre.sigmoid(), 2 * post.sigmoid(), comb


class Original(nn.Module):
    """The first Hyper-Connections: a LayerNorm of each stream, tanh, and one product."""

    def __init__(self, m, h, branch):
        super().__init__()
        self.branch, self.norm = branch, nn.LayerNorm(h)
        self.width_fn, self.depth_fn = _weight(m + 1, h), _weight(1, h)
        self.scale = nn.Parameter(0.2 + 0.2 * torch.rand(2))
        self.width_base = nn.Parameter(torch.rand(m, m + 1) * 2 / m)
        self.depth_base = nn.Parameter(torch.rand(m, 1))
        for parameter in self.norm.parameters():
            parameter.data += 0.3 * torch.randn(h)

    def forward(self, streams):
        normed = self.norm(streams)
        width = self.scale[0] * F.linear(normed, self.width_fn).tanh() + self.width_base
        depth = self.scale[1] * F.linear(normed, self.depth_fn).tanh() + self.depth_base
        mixed = width.mT @ streams
        return mixed[..., 1:, :] + depth * self.branch(mixed[..., 0, :]).unsqueeze(-2)


class Static(_Connection):
    """Gates and C that are functions of parameters alone."""

    def __init__(self, m, h, branch):
        super().__init__(m, h, branch)
        del self.fn, self.scale

    def gates(self, streams):
        pre, post, comb = self.base.split(self.rows)
        comb = comb.view(self.m, self.m).exp()
        for axis in [-1, -2] * 20:
            comb = comb / comb.sum(axis, keepdim=True)
        return pre.softmax(0), 2 * post.sigmoid(), comb


class Stack(nn.Module):
    """Copies its input into M streams, runs the connections, and sums the streams."""

    def __init__(self, m, connections):
        super().__init__()
        self.m, self.connections = m, nn.Sequential(*connections)

    def forward(self, x):
        return self.connections(x.unsqueeze(-2).expand(*x.shape[:-1], self.m, -1)).sum(-2)


def _written(connection, m, h, depth, branch=sublayer):
    torch.manual_seed(0)
    return Stack(m, [connection(m, h, branch(h)) for _ in range(depth)]).eval()


FORMS = {
    form.__name__: partial(_written, form)
    for form in (EpsOutside, Clamped, Permutations, Original, Static)
}


def _trained(model):
    """Most of these start with weights at 0, which would hide a wrong formula."""
    for parameter in model.parameters():
        deviation = 1 / math.sqrt(max(parameter.shape)) if parameter.numel() > 64 else 0.3
        parameter.data += deviation * (torch.randn_like(parameter))
    return model.eval()


def _hyper_connections(module, m, h, depth, branch=sublayer, **options):
    torch.manual_seed(0)
    code = importlib.import_module(f"hyper_connections.{module}")
    connection = getattr(code, "mHC", None) or code.HyperConnections
    expand, reduce = code.get_expand_reduce_stream_functions(m)
    layers = [
        connection(m, dim=h, branch=branch(h), layer_index=i, **options) for i in range(depth)
    ]
    return _trained(nn.Sequential(expand, *layers, reduce))


def _multi_branch(m, h, depth, branch=sublayer):
    from hyper_connections import get_expand_reduce_stream_functions
    from hyper_connections.hyper_connections_with_multi_branch_inputs import HyperConnections

    torch.manual_seed(0)
    expand, reduce = get_expand_reduce_stream_functions(m)
    layers = [HyperConnections(m, dim=h, branch=branch(h), layer_index=i) for i in range(depth)]
    return _trained(nn.Sequential(expand, *layers, reduce))


def _x_transformers(m, h, depth):
    from x_transformers import Decoder

    torch.manual_seed(0)
    return _trained(Decoder(dim=h, depth=depth // 2, heads=2, num_residual_streams=m))


class _Megatron(nn.Module):
    """What megatron-core's transformer layer does with its HyperConnectionModule."""

    def __init__(self, m, h, depth, branch, bias):
        from megatron.core.transformer import TransformerConfig
        from megatron.core.transformer.hyper_connection import HyperConnectionModule

        super().__init__()
        config = TransformerConfig(
            num_layers=depth, hidden_size=h, num_attention_heads=1, mhc_num_residual_streams=m
        )
        self.m = m
        self.connections = nn.ModuleList(HyperConnectionModule(config, i) for i in range(depth))
        self.branches = nn.ModuleList(branch(h) for _ in range(depth))
        self.biases = nn.ParameterList(torch.randn(h) for _ in range(depth)) if bias else None

    # A build of torch for the CPU has no NVTX, with which megatron-core labels its steps.
    @mock.patch("torch.cuda.nvtx.range", nullcontext)
    def forward(self, x):
        streams = self.connections[0].input_expand(x, self.m)
        for index, connection in enumerate(self.connections):
            x, comb, post = connection(streams)
            output = self.branches[index](x), self.biases[index] if self.biases else None
            streams = connection.fused_h_res_h_post_bda(
                comb, streams, post, output, 0.0, False, False
            )
        return connection.output_contract(streams, self.m)


def _megatron(m, h, depth, branch=sublayer, bias=False):
    torch.manual_seed(0)
    return _trained(_Megatron(m, h, depth, branch, bias))


_CONSTRAINED = partial(_hyper_connections, "manifold_constrained_hyper_connections")
# The first word of each name is the module that must be installed.
PACKAGES = {
    "hyper_connections": partial(_hyper_connections, "hyper_connections"),
    "hyper_connections without tanh": partial(_hyper_connections, "hyper_connections", tanh=False),
    "hyper_connections mHC": _CONSTRAINED,
    "hyper_connections mHC in logs": partial(_CONSTRAINED, log_domain_sinkhorn=True),
    "hyper_connections mHC with proposals": partial(_CONSTRAINED, num_dynamic_alpha_proposals=2),
    "hyper_connections mHCv2": partial(_hyper_connections, "mHCv2"),
    "hyper_connections multi-branch": _multi_branch,
    "hyper_connections multi-input": partial(
        _hyper_connections, "hyper_connections_with_multi_input_streams"
    ),
    "x_transformers": _x_transformers,
    "megatron.core": _megatron,
    "megatron.core with a bias": partial(_megatron, bias=True),
}
