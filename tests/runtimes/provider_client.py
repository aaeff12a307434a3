"""Uses the product over the stand-in GPU, and prints what it saw. test_cuda_provider.py judges it.

python provider_client.py LIBRARY FOLDER
"""

import json
import logging.handlers
import os
import sys
from pathlib import Path

import numpy as np
import torch

import mhc_export
from examples.small_model import Gates, hc_head, hc_post, hc_pre
from mhc_export.benchmark.bench import bench
from mhc_export.errors import MhcError
from mhc_export.onnx import nodes, storage
from mhc_export.runtimes import Backend, open_runner, providers
from mhc_export.spec import DType, Size
from mhc_export.tensors import to_numpy, to_torch
from testkit import programs
from testkit.cuda_provider import rig
from testkit.problems import BOUNDARY, Problem, failures
from tests.tensorrt_models import written

SIZES = tuple(Size(4, 32, dtype) for dtype in DType)
GENERATED = programs.ops_of(programs.sample("each_stream", 4, 32))[:1]


class OnlyMhc(torch.nn.Module):
    """Its sublayer is the identity, so its file has no standard op."""

    def __init__(self):
        super().__init__()
        self.site, self.head = Gates(24, 3, 4 * 32), Gates(4, 1, 4 * 32)

    def forward(self, streams):
        post, comb, x = hc_pre(streams, self.site.fn, self.site.scale, self.site.base, rounds=3)
        streams = hc_post(x, streams, post, comb)
        return hc_head(streams, self.head.fn, self.head.scale, self.head.base)


def during(action):
    """The result of `action`, with what it asked of the device."""
    before, result = rig.counts(), action()
    return result, {name: count - before[name] for name, count in rig.counts().items()}


def refusal(action):
    try:
        action()
    except MhcError as error:
        return f"{type(error).__name__}: {error}"
    return None


def single_ops(library, folder):
    found = {}
    for index, (op, size) in enumerate([*((BOUNDARY, s) for s in SIZES), (*GENERATED, SIZES[0])]):
        path = folder / f"site{index}.onnx"
        storage.save(nodes.site_model(Problem(op).make(size, 1)[0]), path)
        runner = open_runner(path, Backend.CUDA, library)
        for tokens in (3, 0):
            spec, inputs = Problem(op).make(size, tokens)
            results = runner.run({slot.value: to_numpy(t) for slot, t in inputs.items()})
            outputs = {slot: to_torch(results[slot.value]) for slot in spec.op.outputs}
            found[f"{spec.op.name} {size} {tokens}"] = [*map(str, failures(spec, inputs, outputs))]
    return found


def verified(library, folder):
    torch.manual_seed(0)
    model, example = OnlyMhc().eval(), (torch.randn(3, 4, 32).bfloat16(),)
    torch.export.save(torch.export.export(model, example), folder / "only.pt2")
    path = mhc_export.export(folder / "only.pt2", None, folder / "only.onnx").path
    options = {"backends": ["cuda"], "library": library}
    report, counts = during(lambda: mhc_export.verify(folder / "only.pt2", path, **options))
    return {"passed": report.passed, "failure": report.failure} | counts


def benched(library, folder):
    options = {"m": [4], "h": [32], "dtype": ["bf16"], "tokens": [1, 2], "peers": ["portable"]}
    report, counts = during(lambda: bench(backend="cuda", library=library, seconds=0.01, **options))
    return {"timed": [sorted(cell.microseconds) for cell in report.cells]} | counts


def without_graph(library, folder):
    text = """(float[n] x, bool c) => (float[n] y) { y = If (c) <
        then_branch = a () => (float[n] p) { p = Neg (x) },
        else_branch = b () => (float[n] q) { q = Abs (x) }> }"""
    runner = open_runner(written(folder / "branch.onnx", text), Backend.CUDA)
    logging.getLogger("mhc_export").addHandler(seen := logging.handlers.BufferingHandler(9))
    repeat = runner.prepare({"x": np.ones(2, np.float32), "c": np.array(True)})
    return {"warnings": [record.getMessage() for record in seen.buffer]} | during(
        lambda: repeat(3)
    )[1]


def large_tensors(library, folder):
    softmax = """(float[n] x) => (float[n] y) <float[n, n] scores, float[n, n] weights> {
        axes = Constant <value_ints = [1]> ()
        column = Unsqueeze (x, axes)
        scores = Add (column, x)
        weights = Softmax (scores)
        y = MatMul (weights, x) }"""
    gather = (
        "(float[65536, 32768] table, int64[n] at) => (float[n, 32768] y) { y = Gather (table, at) }"
    )
    runner = open_runner(written(folder / "softmax.onnx", softmax), Backend.CUDA)
    return {
        "short": refusal(lambda: runner.run({"x": np.ones(8, np.float32)})),
        "long": refusal(lambda: runner.run({"x": np.ones(46341, np.float32)})),
        "table": refusal(lambda: open_runner(written(folder / "g.onnx", gather), Backend.CUDA)),
    }


def loading(library, folder):
    product = "(bfloat16[2, 2] x) => (bfloat16[2, 2] y) { y = MatMul (x, x) }"
    lacking = "(bfloat16[2] x) => (bool[2] y) { n = Neg (x) y = Greater (x, n) }"
    paths = written(folder / "product.onnx", product), written(folder / "lacking.onnx", lacking)
    out = folder / "repository"
    return {
        "loads": [[each.loads for each in providers.loadable(path)] for path in paths],
        "notes": mhc_export.package(paths[0], out, backend="cuda").notes,
        "refusal": refusal(lambda: mhc_export.package(paths[1], out, backend="cuda")),
    }


def old_driver(library, folder):
    os.environ["MHC_STAND_IN_DRIVER"] = "11080"
    return refusal(lambda: open_runner(folder / "product.onnx", Backend.CUDA))


if __name__ == "__main__":
    steps = (single_ops, verified, benched, without_graph, large_tensors, loading, old_driver)
    print(json.dumps({step.__name__: step(*map(Path, sys.argv[1:])) for step in steps}))
