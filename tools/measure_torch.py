"""Measures the figures in docs/pytorch.md.

Run `python -m tools.measure_torch calls`, or `training`, or `model`, or `package FORMS PART T...`.
FORMS is `all` or a list, as in `package HC,mHC alone 1 16`.
"""

import copy
import sys
from functools import partial

import torch

import mhc_export
from mhc_export import nn, ops, reference
from mhc_export.benchmark.timing import interleaved
from mhc_export.compiling import reports
from mhc_export.parity.cases import make_inputs
from mhc_export.spec import OPS, DType, Size, Slot, Spec
from testkit import forms, tiny_hf

BOUNDARY = OPS["MhcPostPreNorm"]
THREADS = 2
PACKAGES = {
    "HC": "hyper_connections",
    "mHC": "hyper_connections mHC",
    "mHCv2": "hyper_connections mHCv2",
    "x-transformers": "x_transformers",
}


def compare(label, functions, seconds=0.1):
    """Print each function's time, and that as a multiple of the first one's."""

    def repeat(function, count):
        for _ in range(count):
            function()

    timings = interleaved({name: partial(repeat, f) for name, f in functions.items()}, seconds)
    first = next(iter(timings.values())).median
    cells = (f"{name} {t.median:,.1f} µs ({t.median / first:.2f}×)" for name, t in timings.items())
    print(f"{label}: {'; '.join(cells)}", flush=True)


@torch.no_grad()
def calls():
    """Time a call of each torch op with no tokens, so that its kernel does nothing."""
    mhc_export.use_kernels()
    functions = {"aten.add": partial(torch.ops.aten.add.Tensor, torch.ones(1), torch.ones(1))}
    for name in ("MhcPost", "MhcHead", "MhcPre", BOUNDARY.name):
        spec = Spec(OPS[name], Size(2, 8, DType.FP32))
        functions[name] = partial(ops.overload(spec.op), *make_inputs(spec, (0,)).values())
    functions["with nine keywords"] = partial(functions[name], **spec.attributes)
    compare("No tokens", functions)


def training():
    """Time a forward and backward pass of PRE and POST: plain, by the ops, and by the modules."""
    mhc_export.use_kernels()
    connection = nn.HyperConnection(4, 1024)
    weights = {Slot.FN: connection.fn, Slot.SCALE: connection.scale, Slot.BASE: connection.base}

    def by_ops(run, residual):
        pre = run(connection.op, connection.recipe, weights | {Slot.RESIDUAL: residual})
        given = dict(zip((Slot.POST, Slot.COMB, Slot.X), pre.values(), strict=True))
        mixed = run(OPS["MhcPost"], connection.recipe, given | {Slot.RESIDUAL: residual})
        return mixed[Slot.RESIDUAL_OUT]

    def by_modules(residual):
        post, comb, x = connection(residual)
        return connection.mix(x, residual, post, comb)

    def step(forward, residual):
        torch.autograd.grad(forward(residual), [residual, *weights.values()], residual.detach())

    ways = {
        "plain": partial(by_ops, reference.run),
        "ops": partial(by_ops, ops.call),
        "modules": by_modules,
    }
    for tokens in (16, 256):
        residual = torch.randn(tokens, 4, 1024, requires_grad=True)
        compare(f"T = {tokens}", {n: partial(step, f, residual) for n, f in ways.items()}, 0.7)


def _compiled(module, x):
    """Return a call of `module` on `x` under each backend, ours first."""
    torch.compiler.reset()
    reports.clear()
    return {
        backend: partial(torch.compile(module, backend=backend, dynamic=False), x)
        for backend in ("mhc", "inductor")
    }


@torch.no_grad()
def model():
    """Time a whole DeepSeek V4 from transformers under each backend."""
    built = tiny_hf.deepseek_v4(depth=1, h=2048, layer_types=["sliding_attention"])
    for tokens in (1, 128):
        ids = tiny_hf.tokens(1, tokens)[0]
        compare(f"T = {tokens}", _compiled(built, ids) | {"eager": partial(built, ids)}, 0.3)


class _Skipped(torch.nn.Module):
    """Stands for a sublayer of x-transformers, so that only the mHC is left."""

    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, x, *_, **__):
        from x_transformers.attend import Intermediates

        return (x.neg(), Intermediates()) if self.attention else x.neg()


def _package(name, h, whole):
    """Build four sites. Their sublayers are MLPs and attention if `whole`, and else only norms."""
    if name == "x_transformers":
        built = forms.PACKAGES[name](4, h, 4)
        for kind, layer in zip(built.layer_types, built.layers, strict=True):
            layer[1] = layer[1] if whole else _Skipped(kind == "a")
        return built
    layers = (torch.nn.Linear(h, 4 * h), torch.nn.GELU(), torch.nn.Linear(4 * h, h))

    def branch(h):
        rest = copy.deepcopy(layers) if whole else [_Skipped(False)]
        return torch.nn.Sequential(torch.nn.RMSNorm(h), *rest)

    return forms.PACKAGES[name](4, h, 4, branch)


@torch.no_grad()
def package(names, part, *lengths):
    """Time forms of PACKAGES under each backend, in fp32. `part` is "alone" or "whole"."""
    for form in PACKAGES if names == "all" else names.split(","):
        built = _package(PACKAGES[form], 1024, whole={"alone": False, "whole": True}[part])
        for tokens in map(int, lengths):
            x = torch.randn(1, tokens, 1024)
            functions = _compiled(built, x)
            expected = built(x)
            for function in functions.values():
                torch.testing.assert_close(
                    function(), expected, rtol=0, atol=1e-3 * expected.abs().max()
                )
            count = sum(len(report.sites) for report in reports)
            label = f"{form}, {part}, T = {tokens}, {count} ops"
            compare(label, functions, 0.3 if part == "alone" else 0.8)


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    parts = {"calls": calls, "training": training, "model": model, "package": package}
    parts[sys.argv[1]](*sys.argv[2:])
