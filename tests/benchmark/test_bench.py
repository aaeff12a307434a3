"""What `bench` runs and reports. No test looks at how long anything takes."""

import json
import os

import pytest
import torch

from mhc_export import InputError, bench
from mhc_export.benchmark import Through, vllm_peer
from mhc_export.benchmark.bench_report import BenchReport, Cell
from mhc_export.benchmark.contenders import _bind_torch_op
from mhc_export.benchmark.timing import Timing
from mhc_export.benchmark.workload import Workload
from mhc_export.cli.app import run
from mhc_export.codegen.build import library
from mhc_export.codegen.libraries import plan_for
from mhc_export.onnx import storage
from mhc_export.options import Target
from mhc_export.runtimes import Backend, open_runner
from mhc_export.spec import DType, Size
from mhc_export.torch_internals.dispatch import tree_leaves
from testkit import programs

SIZE = Size(2, 24, DType.FP32)
QUICK = ["--seconds", "0.001", "--threads", "1"]
OPS = ["bench", "-M", "2", "-H", "24", *QUICK]


@pytest.fixture
def chain(tmp_path):
    workload = Workload("chain", SIZE)
    storage.save(workload.onnx(), tmp_path / "chain.onnx")
    return workload, tmp_path / "chain.onnx"


def test_ours_and_the_peers_compute_the_same(chain):
    workload, path = chain
    inputs = workload.inputs(3)
    (ours,) = open_runner(path, Backend.CPU).run({n: t.numpy() for n, t in inputs.items()}).values()
    torch.testing.assert_close(torch.tensor(ours), workload(*inputs.values())[0], rtol=0, atol=1e-3)


def test_the_floor_of_a_boundary():
    workload = Workload("boundary", Size(4, 4096, DType.BF16))
    gates = 2 * 4 * (4 + 16)
    assert workload.bytes_moved(2) - workload.bytes_moved(1) == 10 * 4096 * 2 + gates


def test_the_limit_is_the_slower_of_a_copy_and_the_multiply_adds():
    def cell(*times):
        names = ("ours", "copy", "fma")
        return Cell(
            "boundary", "", 1, {n: Timing(t, t, t) for n, t in zip(names, times, strict=True)}
        )

    report = BenchReport(
        Backend.CPU, Through.RUNTIME, "", 1, {}, (cell(8, 2, 1), cell(8, 1, 4)), {}
    )
    limit = report.summaries[-1]
    assert (limit.peer, limit.least, limit.most) == ("limit", 0.25, 0.5)


def test_ops_beside_their_peers(tmp_path, capsys):
    peers = ["stock", "portable", "eager", "torch-ops", "copy", "fma"]
    chosen = [f"--peer={peer}" for peer in peers]
    plot = tmp_path / "plot.png"
    assert run([*OPS, "--op", "MhcHead", "-T1", "-T3", *chosen, "--json", f"--plot={plot}"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [list(cell["speedups"]) for cell in report["cells"]] == [peers, peers]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_chain_of_torch_ops_computes_the_same(chain):
    workload, _ = chain
    inputs = workload.inputs(3).values()
    assert torch.equal(workload.chained(_bind_torch_op)(*inputs), workload(*inputs)[0])


def test_a_peer_that_is_missing_is_reported(monkeypatch):
    monkeypatch.setenv("MHC_VLLM_LIBRARY", "missing.so")
    report = bench(m=2, h=24, tokens=1, peers=["vllm"], through="torch-ops", seconds=0.001)
    assert list(report.cells[0].microseconds) == ["ours"] and "vllm" in report.skipped


@pytest.mark.skipif("MHC_VLLM_LIBRARY" not in os.environ, reason="MHC_VLLM_LIBRARY is not set")
@pytest.mark.parametrize("name", ["boundary", "MhcPre", "MhcPost", "MhcPostHeadNorm"])
def test_vllm_computes_the_same(name):
    workload = Workload(name, Size(4, 64, DType.BF16))
    inputs = workload.inputs(3)
    outputs = workload.chained(vllm_peer.bind)(*vllm_peer.adapt(inputs).values())
    for got, expected in zip(tree_leaves(outputs), workload(*inputs.values()), strict=True):
        torch.testing.assert_close(got.view_as(expected), expected, rtol=0.02, atol=0.02)


def test_a_file_with_a_generated_op_needs_its_own_library(tmp_path, chain):
    op = programs.ops_of(programs.sample("each_stream", SIZE.m, SIZE.h))[0]
    storage.save(Workload(op, SIZE).onnx(), path := tmp_path / "generated.onnx")
    assert bench(path, tokens=2, seconds=0.001).cells[0].speedups.keys() == {"portable"}
    with pytest.raises(InputError, match=f"has no kernel for {op.name}"):
        bench(path, library=library(plan_for(chain[1], Target.CPU)))


def test_the_plot_does_not_replace_the_model(chain):
    model = chain[1].rename(chain[1].with_suffix(".png"))
    before = model.read_bytes()
    assert run(["bench", str(model), "-T2", *QUICK, f"--plot={model}"]) == 2
    assert model.read_bytes() == before


def test_a_whole_file(chain, capsys):
    assert run(["bench", str(chain[1]), "-T2", *QUICK]) == 0
    assert "chain.onnx: portable takes" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments", [["-T0"], ["--op", "x"], ["--plot", "a.txt"], ["-T", str(10**12)], ["--axis=a=1"]]
)
def test_bad_requests(arguments):
    assert run([*OPS, *arguments]) == 2
