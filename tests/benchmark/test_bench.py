"""What `bench` runs and reports. No test looks at how long anything takes."""

import json

import pytest
import torch

from mhc_export.benchmark.workload import Workload
from mhc_export.cli.app import run
from mhc_export.onnx import storage
from mhc_export.runtimes import Backend, open_runner
from mhc_export.spec import DType, Size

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


def test_ops_beside_their_peers(tmp_path, capsys):
    peers = ["stock", "portable", "eager", "torch-ops", "copy", "fma"]
    chosen = [f"--peer={peer}" for peer in peers]
    plot = tmp_path / "plot.png"
    assert run([*OPS, "--op", "MhcHead", "-T1", "-T3", *chosen, "--json", f"--plot={plot}"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [list(cell["speedups"]) for cell in report["cells"]] == [peers, peers]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_whole_file(chain, capsys):
    assert run(["bench", str(chain[1]), "-T2", *QUICK]) == 0
    assert "chain.onnx: portable takes" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments", [["-T0"], ["--op", "x"], ["--plot", "a.txt"], ["-T", str(10**12)], ["--axis=a=1"]]
)
def test_bad_requests(arguments):
    assert run([*OPS, *arguments]) == 2
