"""Checks the CUDA kernels against fp64 on this machine's GPU, and times them beside their peers.

Exit status: 0 nothing failed, 1 a check failed, 3 there is no GPU or nvcc.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import asdict
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch

from mhc_export.errors import MhcError
from mhc_export.files import atomic_file
from testkit.cuda.project import SCHEDULES
from tools.gpu import report, tasks
from tools.gpu.devices import AUTO, Emulated, Gpu
from tools.gpu.peers import PEERS
from tools.gpu.rows import Row
from tools.gpu.tasks import Task

_FORMAT = 1
_SHARED_PART = 0.55  # of the time; the rest is kept for timing
_ALL = (AUTO, *SCHEDULES)


def shared_tasks(device: Gpu) -> list[Task]:
    """Those that may run beside each other."""
    sizes = range(len(device.timed_sizes))
    return [
        *[("accuracy", schedule) for schedule in _ALL],
        *[("sanitizer", tool) for tool in ("memcheck", "racecheck")],
        *[("graph_replay", schedule) for schedule in _ALL],
        ("torch_ops",),
        ("tensorrt_plugins",),
        *[("precompile", size, tokens) for tokens in device.compiled_tokens for size in sizes],
    ]


def lone_tasks() -> list[Task]:
    """Those that need the whole GPU, the most telling first."""
    return [
        *[("large_offsets", schedule) for schedule in _ALL],
        ("time_copy",),
        *[("time_schedule", schedule) for schedule in _ALL],
        ("time_compiled",),
        ("time_eager",),
        *[("time_peer", name) for name in PEERS],
    ]


class _Run:
    def __init__(self, device: Gpu, out: Path) -> None:
        self.device, self.out = device, out
        self.machine = device.describe() | {"torch": str(torch.__version__)}
        self.rows: list[Row] = []
        self._lock = threading.Lock()

    def work(self, share: list[Task], deadline: float) -> None:
        for row in tasks.run(self.device.name, self.device.folder, share, deadline, patience=150):
            with self._lock:
                self.rows.append(row)
                if row.status != "timed":
                    print(f"{row.status}: {row.name}", file=sys.stderr)
                    self.save()

    def save(self, finished: bool = False) -> None:
        content = {
            "format": _FORMAT,
            "finished": finished,
            "on_gpu": self.device.name == "cuda",
            "machine": self.machine,
            "checks": [asdict(row) for row in self.rows if row.status != "timed"],
            "timings": [row.data for row in self.rows if row.status == "timed"],
            "targets": self.targets(),
        }
        with atomic_file(self.out) as path:
            path.write_text(json.dumps(content, indent=1))

    def targets(self) -> list[dict[str, object]]:
        return report.targets(report.cells_of(self.rows) if self.device.name == "cuda" else {})


def check(device: Gpu, out: Path, seconds: float, workers: int) -> int:
    start = time.monotonic()
    run = _Run(device, out)
    try:
        device.build()
    except subprocess.CalledProcessError as error:
        run.rows.append(Row("build", "failed", str(error)))
    else:
        shared = shared_tasks(device)
        with ThreadPool(workers) as pool:
            deadline = start + _SHARED_PART * seconds
            pool.starmap(run.work, [(shared[i::workers], deadline) for i in range(workers)])
        run.work(lone_tasks(), start + seconds)
    run.save(finished=True)
    print(", ".join(run.machine.values()), report.text(run.rows, run.targets()), sep="\n\n")
    return int(any(row.status == "failed" for row in run.rows))


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="the JSON report")
    parser.add_argument("--emulate", action="store_true", help="run small cases with no GPU")
    parser.add_argument("--seconds", type=float, default=460, help="when to stop (%(default)s)")
    parser.add_argument(
        "--workers",
        type=int,
        default=min(8, max(1, len(os.sched_getaffinity(0)) // 2)),
        help="processes that share the GPU while nothing is timed; each needs up to 4 GB of it",
    )
    given = parser.parse_args()
    if given.workers < 1 or not given.seconds > 0:
        parser.error("--workers and --seconds must be above 0")
    os.environ.setdefault("OMP_NUM_THREADS", "2")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
            device = (Emulated if given.emulate else Gpu)(Path(folder))
            return check(device, given.out, given.seconds, given.workers)
    except MhcError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main())
