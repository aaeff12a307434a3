"""The portable function bodies beside torch.onnx.export of the same maths, in stock ONNX Runtime.

    python -m tools.measure_portable

It times a chain of six boundaries and a head in fp32. Times are the processor's, on one thread,
and each is the least of several turns in which the two files alternate.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import typer

from mhc_export.benchmark import CHAIN, Peer
from mhc_export.benchmark.contenders import Contenders
from mhc_export.benchmark.workload import Workload
from mhc_export.runtimes import Backend, open_runner
from mhc_export.spec import DType, Size

TURNS = 7
SIZES = ((2, 1280), (4, 100), (4, 4096), (8, 1023))


def compare(label: str, stock: Callable[[], object], ours: Callable[[], object]) -> None:
    """Print the least time of each, and their ratio."""

    def seconds(call: Callable[[], object]) -> float:
        start = time.process_time()
        call()
        return time.process_time() - start

    turns = [(seconds(stock), seconds(ours)) for _ in range(TURNS)]
    theirs, own = map(min, zip(*turns, strict=True))
    print(f"{label:36} {1e3 * theirs:9.2f} {1e3 * own:9.2f} {theirs / own:6.2f}", flush=True)


def main(tokens: list[int] = (1, 16, 256, 2048)) -> None:
    """Print a line for each size and number of tokens."""
    print(f"{'':36} {'stock ms':>9} {'ours ms':>9} {'ratio':>6}")
    for m, h in SIZES:
        workload = Workload(CHAIN, Size(m, h, DType.FP32))
        with tempfile.TemporaryDirectory() as scratch:
            contenders = Contenders(workload, Backend.CPU, 1, Path(scratch))
            peers = [contenders.peer(peer) for peer in (Peer.STOCK, Peer.PORTABLE)]
            paths = [Path(scratch, name) for name in ("stock.onnx", "ours.onnx")]
            openers = (partial(open_runner, path, Backend.PORTABLE, threads=1) for path in paths)
            compare(f"M={m} H={h} session", *openers)
            for count in tokens:
                runs, inputs = max(64 // count, 1), workload.inputs(count)
                repeats = (partial(prepare(inputs), runs) for prepare in peers)
                compare(f"M={m} H={h} T={count}, {runs} runs", *repeats)


if __name__ == "__main__":
    typer.run(main)
