"""The maths of mHC, in PyTorch. Everything else is checked against this.

The stage functions compute in the dtype that they are given. `run` composes them into an op:
fp32 arithmetic (fp64 for fp64 streams), rounded to the streams' dtype between stages.
"""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc_export.gates.evaluate import evaluate
from mhc_export.gates.program import Program
from mhc_export.spec import Gate, Op, Recipe, Sinkhorn, Slot


class Gates(NamedTuple):
    """What a PRE computes for each token. A head has only `pre`."""

    pre: Tensor  # [..., M, 1]
    post: Tensor | None  # [..., M, 1]
    comb: Tensor | None  # [..., M, M]


def rms_norm(x: Tensor, eps: float) -> Tensor:
    """An RMSNorm over the last axis, with no weight."""
    return x * inverse_rms(x, eps)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """1 / sqrt(mean(x²) + eps) over the last axis, which stays with size 1."""
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def sinkhorn(logits: Tensor, form: Sinkhorn, recipe: Recipe) -> Tensor:
    """C from its logits, both [..., M, M]."""
    first, second = (-1, -2) if form.rows_first else (-2, -1)
    axes = [second if step % 2 else first for step in range(form.steps(recipe.sinkhorn_iters))]
    if form.start == "log":
        for axis in axes:
            logits = logits.log_softmax(axis)
        comb = logits.exp()
    else:
        comb = logits.exp() if form.start == "exp" else logits.softmax(-1) + recipe.softmax_eps
        comb = normalised(comb, axes, recipe.sinkhorn_eps)
    return comb.mT.contiguous() if recipe.transpose_comb else comb


def normalised(comb: Any, axes: Iterable[int], eps: float) -> Any:
    """Sinkhorn's steps: a tensor or a numpy array, divided by its sums along each axis in turn."""
    for axis in axes:
        comb = comb / (comb.sum(axis, keepdims=True) + eps)
    return comb


def sums(program: Program, residual: Tensor, fn: Tensor) -> tuple[Tensor, Tensor]:
    """What a program reads of streams [..., M, H]: their products with `fn`, and their squares."""
    groups = residual.flatten(-2).unflatten(-1, (program.groups, -1))
    if program.centred:
        groups = groups - groups.mean(-1, keepdim=True)
    return torch.nn.functional.linear(groups.flatten(-2), fn), groups.square().sum(-1)


def gates(op: Op, recipe: Recipe, residual: Tensor, parameters: Mapping[Slot, Tensor]) -> Gates:
    """The gates that `op` computes from streams [..., M, H], with its `fn`, `scale` and `base`."""
    fn, base = parameters[Slot.FN], parameters[Slot.BASE]
    if op.program:
        return Gates(*evaluate(op.program, *sums(op.program, residual, fn), base))
    m = residual.shape[-2]
    flat = residual.flatten(-2)
    z = torch.nn.functional.linear(flat, fn) * inverse_rms(flat, recipe.rms_eps)
    rows = list(op.group_rows(m))
    logits = [
        part * parameters[Slot.SCALE][group] + bias
        for group, (part, bias) in enumerate(zip(z.split(rows, -1), base.split(rows), strict=True))
    ]
    post = comb = None
    if op.has_pre:
        post = (logits[1].sigmoid() * recipe.post_mult + recipe.post_eps).unsqueeze(-1)
    if op.sinkhorn:
        comb = sinkhorn(logits[2].unflatten(-1, (m, m)), op.sinkhorn, recipe)
    return Gates((logits[0].sigmoid() + recipe.pre_eps).unsqueeze(-1), post, comb)


def collapse(residual: Tensor, pre: Tensor | None) -> Tensor:
    """Σ_i pre[i] · R[i]; the mean of the streams if there is no gate."""
    return residual.mean(-2) if pre is None else (pre * residual).sum(-2)


def mix(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    """POST: R'[j] = post[j] · x + Σ_i C[i, j] · R[i]; C is the identity if there is none."""
    return post * x.unsqueeze(-2) + (residual if comb is None else comb.mT @ residual)


def stream_count(op: Op, inputs: Mapping[Slot, Tensor]) -> int:
    """M, read off the op's inputs."""
    if not op.equal:
        return inputs[Slot.RESIDUAL].shape[-2]
    if op.has_post:
        return inputs[Slot.POST].shape[-2]
    return inputs[Slot.FN].shape[-1] // inputs[Slot.RESIDUAL].shape[-1]


def input_streams(op: Op, inputs: Mapping[Slot, Tensor]) -> Tensor:
    """The op's input streams as [..., M, H], also where it is given one of M equal streams."""
    residual = inputs[Slot.RESIDUAL]
    if not op.equal:
        return residual
    return residual.unsqueeze(-2).expand(*residual.shape[:-1], stream_count(op, inputs), -1)


def run(op: Op, recipe: Recipe, inputs: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
    """The op's outputs, in its declared order."""
    # Autocast would run the products in 16 bits.
    device = inputs[Slot.RESIDUAL].device.type
    narrows = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if narrows else nullcontext():
        return _run(op, recipe, inputs)


def _run(op: Op, recipe: Recipe, inputs: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
    stored = inputs[Slot.RESIDUAL].dtype
    wide = torch.promote_types(stored, torch.float32)
    given = {slot: tensor.to(wide) for slot, tensor in inputs.items()}
    results: dict[Slot, Tensor | None] = {}

    streams = input_streams(op, given)
    if op.has_post:
        mixed = mix(given[Slot.X], streams, given[Slot.POST], given.get(Slot.COMB)).to(stored)
        results[Slot.RESIDUAL_OUT], streams = mixed, mixed.to(wide)
    weights = given.get(Slot.PRE)
    if op.groups:
        own = gates(op, recipe, streams, given)
        results |= {Slot.PRE_OUT: own.pre, Slot.POST_OUT: own.post, Slot.COMB_OUT: own.comb}
        if op.gate is Gate.OWN:
            weights = own.pre
    if op.has_pre or op.has_head:
        hidden = collapse(streams, weights).to(stored)
        if op.norm:
            normed = rms_norm(hidden.to(wide), recipe.norm_eps)
            hidden = (normed * given[Slot.NORM_WEIGHT]).to(stored)
        results[op.outputs[-1]] = hidden
    return {slot: tensor for slot in op.outputs if (tensor := results[slot]) is not None}
