"""The backend against eager PyTorch, over random gate formulas, masks, views and writes.

Each draw is called again after all its stored tensors have changed. MHC_TEST_EXAMPLES=200 makes
a long run, in which one draw in 25 also goes through Inductor and the kernels.
"""

import copy
import os
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from torch.utils.checkpoint import checkpoint

from mhc_export.compiling import reports
from testkit import spellings as sp
from testkit.pieces import Pieces
from tests.compiling.conftest import run_graphs_as_they_are

M, H = 3, 8
DRAWS = settings().max_examples if "MHC_TEST_EXAMPLES" in os.environ else 8

# Each changes a gate by the stored tensors `k`, which has zeros and both signs, and `flags`.
MASKS = {
    "none": lambda s, g: g,
    "compared": lambda s, g: g * (s.k > 0),
    "filled": lambda s, g: g.masked_fill(s.k == 0, 0),
    "chosen": lambda s, g: torch.where(s.flags, g, 0.5 * g),
    "clamped": lambda s, g: g * s.k.clamp(-0.5, 0.5),
    "rounded": lambda s, g: g + s.k.round(),
    "largest": lambda s, g: g * (s.k == s.k.max()),
    "indexed": lambda s, g: g[..., s.k.argsort(stable=True)],
    "as a bound": lambda s, g: torch.maximum(g, s.k.sign()),
    "as a base": lambda s, g: (s.k.abs() + 0.1) ** g.tanh(),
    "expanded": lambda s, g: g + s.k.expand(g.shape),
    "through .data": lambda s, g: g * s.k.data,
    "literal": lambda s, g: g * torch.tensor([1.0, 0.0, 2.0]),
    "static": lambda s, g: s.k.softmax(0),
}
BY_VALUE = {"indexed", "as a base"}  # near misses: their formula would depend on stored values
PROJECTIONS = {
    "as stored": lambda s, x: F.linear(x.flatten(-2), s.fn),
    "with a gain": lambda s, x: F.linear(x.flatten(-2) * (1 + s.gain), s.fn),
    "with a bias": lambda s, x: F.linear(x.flatten(-2) + s.gain, s.fn),
    "pruned": lambda s, x: F.linear(x.flatten(-2), s.fn * (s.fn.abs() > 0.2)),
    "in parts": lambda s, x: torch.cat([x.flatten(-2) @ w.T for w in s.fn.split(5)[::-1]], -1),
    "of each stream": lambda s, x: (x * s.gain[:H] @ s.fn[: M + 2, :H].T).flatten(-2),
}
VIEWS = {
    "itself": lambda t: t,
    "slice": lambda t: t[..., :1],
    "einsum": lambda t: torch.einsum("...i->i...", t),
    "reshape": lambda t: t.reshape(-1),
    "detach": lambda t: t.detach(),
    "data": lambda t: t.data,
    "split": lambda t: t.chunk(2, -1)[0],
    "dropout": lambda t: F.dropout(t, 0.5, False),
    "broadcast": lambda t: torch.broadcast_tensors(t, t)[0],
}
WRITTEN = ["streams", "second input", "gate", "matrix", "x", "result", "fn", "k"]
# How the streams are stored, and the way back.
LAYOUTS = {
    "last": (lambda r: r, lambda r: r),
    "second": (lambda r: r.transpose(1, 2), lambda r: r.transpose(1, 2)),
    "folded": (
        lambda r: r.transpose(1, 2).flatten(0, 1),
        lambda r: r.unflatten(0, (-1, M)).transpose(1, 2),
    ),
}


def drawn(rng):
    def one(options):
        return rng.choice(list(options))

    return {
        "norm": one(sp.OTHER_NORMS),
        "projection": one(PROJECTIONS),
        "steps": [one(sp.STEPS) for _ in range(3)],
        "masks": [one(MASKS) if rng.random() < 0.6 else "none" for _ in range(2)],
        "matrix": one([*sp.OTHER_MATRICES, "deepseek", None]),
        "collapse": one(sp.COLLAPSES),
        "mix": one(sp.MIXES),
        "layout": one(LAYOUTS),
        "written": one(WRITTEN) if rng.random() < 0.5 else None,
        "view": one(VIEWS),
        "moment": rng.randrange(3),
        "checkpoint": rng.random() < 0.15,
        "dynamic": rng.random() < 0.15,
        "inference mode": rng.random() < 0.2,
    }


def site(d):
    store, load = LAYOUTS[d["layout"]]
    norm, project, view = sp.OTHER_NORMS[d["norm"]], PROJECTIONS[d["projection"]], VIEWS[d["view"]]

    def step(s, stored, second):
        known = {"streams": stored, "second input": second, "fn": s.fn, "k": s.k}

        def write(moment, **more):
            known.update(more)
            target = known.get(d["written"])
            if moment >= d["moment"] and target is not None and "done" not in known:
                known["done"] = view(target).mul_(-0.75)

        z = (project(s, norm(load(stored), 1e-2)) + s.base).split([M, M, M * M], -1)
        p, q, c = [sp.STEPS[name](part) for name, part in zip(d["steps"], z, strict=True)]
        p, q = [MASKS[name](s, g.sigmoid()) for name, g in zip(d["masks"], (p, q), strict=True)]
        c = c.unflatten(-1, (M, M)) * 1
        if d["matrix"]:
            make = (sp.SINKHORNS | sp.OTHER_MATRICES)[d["matrix"]]
            c = make(c, sp.DIVISIONS["divide"], (-1, -2), 1, 1e-3)
        write(0, gate=q, matrix=c)
        x = sp.COLLAPSES[d["collapse"]](p, load(stored))
        write(1, x=x)
        y = checkpoint(s.written, q, x, use_reentrant=False) if d["checkpoint"] else s.written(q, x)
        mixed = store(sp.MIXES[d["mix"]](c, load(stored))) if d["matrix"] else stored
        result = mixed + store(y)
        write(2, result=result)
        return result, x

    return step


def outcome(run, model, layout, seed):
    """The outputs, and all that the model may have written to."""
    streams = torch.randn(2, 5, M, H, generator=torch.Generator().manual_seed(seed))
    stored = LAYOUTS[layout][0](streams).contiguous()
    return *run(stored, stored[..., 1:]), stored, model.fn, model.k


@pytest.mark.parametrize("seed", sorted({*range(DRAWS), 70}))  # 70 splits a dynamic batch axis
def test_the_backend_equals_eager_pytorch(seed, monkeypatch):
    d = drawn(random.Random(seed))
    if seed % 25 != 24:
        run_graphs_as_they_are(monkeypatch)
    buffers = {"k": torch.ones(M), "flags": torch.ones(M) > 0, "gain": torch.zeros(M * H)}
    model = Pieces(M, H, site(d), **buffers)
    eager = copy.deepcopy(model)
    compiled = torch.compile(model, backend="mhc", dynamic=d["dynamic"])
    for turn in range(2):
        with torch.inference_mode() if d["inference mode"] else nullcontext():
            expected = outcome(eager, eager, d["layout"], turn)
            got = outcome(compiled, model, d["layout"], turn)
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, msg=lambda m: f"{d}\n{m}")
        for name, tensor in eager.state_dict().items():
            new = {"k": torch.tensor([-0.6, 0.0, 1.4]), "flags": torch.arange(M) > 0}.get(name)
            tensor.copy_(tensor + 0.3 * torch.randn(tensor.shape) if new is None else new)
            model.state_dict()[name].copy_(tensor)

    (report,) = reports
    assert "failed" not in report.skipped, d
    whole = {site.spec.op.kind for site in report.sites} == {"Pre", "Post"}
    if not (whole or d["written"]):  # a write may leave something that is no site
        assert BY_VALUE.intersection(d["masks"]) and report.near_misses, (d, report)
