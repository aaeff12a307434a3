"""Runs tasks in worker processes. A kernel that faults spoils its process, and one that hangs
keeps it, so after either the remaining tasks go to a new worker."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tools.gpu.rows import Row

# The name of a function that `worker` knows, and its arguments.
Task = tuple[str | int, ...]
# A worker's line after each task that left it fit for the next.
DONE = "done"


def worker_command(device: str, folder: Path, tasks: Sequence[Task]) -> list[str]:
    return [sys.executable, "-P", "-m", "tools.gpu.worker", device, str(folder), json.dumps(tasks)]


def run(
    device: str, folder: Path, tasks: Sequence[Task], deadline: float, patience: float = 90
) -> Iterator[Row]:
    """The tasks' rows. One fails if it is silent for `patience` seconds, and none outlasts
    `deadline`, which is by `time.monotonic`."""
    pending = deque(tasks)
    while pending and time.monotonic() < deadline:
        reported = False
        for line in _lines(worker_command(device, folder, list(pending)), deadline, patience):
            if line == DONE:
                pending.popleft()
                reported = False
            else:
                row = replace(Row(**json.loads(line)), name=_name(pending[0]))
                reported = row.status == "failed"
                yield row
        if pending and time.monotonic() < deadline:
            name = _name(pending.popleft())
            if not reported:
                yield Row(name, "failed", f"it crashed, or was silent for {patience:g} s")
    for task in pending:
        yield Row(_name(task), "skipped", "time ran out before it ended")


def _name(task: Task) -> str:
    return " ".join(map(str, task)).replace("_", " ")


def _lines(command: list[str], deadline: float, patience: float) -> Iterator[str]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as worker:
        assert worker.stdout

        def stop() -> None:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)

        try:
            while True:
                timer = threading.Timer(min(patience, deadline - time.monotonic()), stop)
                timer.start()
                try:
                    line = worker.stdout.readline()
                finally:
                    timer.cancel()
                if not line.endswith("\n"):
                    return
                yield line.strip()
        finally:
            stop()
