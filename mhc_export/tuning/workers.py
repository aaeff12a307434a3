"""Runs tasks in processes of their own, so that no kernel can cost more than its own task.

A kernel that faults spoils its process, and one that hangs keeps it. After either, the process is
killed and the next task starts a new one.
"""

import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, Literal

import torch

from mhc_export.errors import UnavailableError
from mhc_export.tuning.target_gpu import Device

_START_SECONDS = 180.0
_END_SECONDS = 30.0


@dataclass(frozen=True)
class TaskResult:
    """How a task ended. A `lost` one failed, and took its process with it."""

    status: Literal["passed", "failed", "lost", "skipped"]
    detail: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    applies: bool = True  # false if it was skipped because no library would do that on this GPU

    @property
    def failed(self) -> bool:
        """Say whether something is wrong, as opposed to right or not tried."""
        return self.status in ("failed", "lost")


NOT_ON_THIS_GPU = TaskResult("skipped", "this GPU does not run it", applies=False)


class SkipError(Exception):
    """A task cannot run here. The message says why."""


# It is pickled, so it is a function of a module, or a `partial` of one.
Task = Callable[[Device], TaskResult]


class Worker:
    """Runs tasks in one process, started on demand. `wrapper` is a command to run it under."""

    def __init__(
        self, device: Device, wrapper: Sequence[str] = (), output: IO[bytes] | None = None
    ) -> None:
        self._device, self._wrapper, self._output = device, wrapper, output
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def run(self, task: Task, patience: float) -> TaskResult:
        """Run a task and return its outcome. It is lost if it takes over `patience` seconds.

        Raises UnavailableError if no process can use the device.
        """
        if not self._running:
            self._start()
        return self._ask(task, patience)

    def close(self) -> int | None:
        """Let the process end, and return its exit status if it does."""
        if not self._running:
            return None
        process, connection = self._running
        with suppress(OSError, subprocess.TimeoutExpired):
            connection.send(None)
            process.wait(_END_SECONDS)
        status = process.returncode
        self.kill()
        return status

    def kill(self) -> None:
        """End the process and its children at once."""
        if self._running:
            (process, connection), self._running = self._running, None
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            connection.close()
            # A driver may hold on to a process whose kernel hangs.
            with suppress(subprocess.TimeoutExpired):
                process.wait(_END_SECONDS)

    def _start(self) -> None:
        ours, theirs = Pipe()
        code = f"from {__name__} import serve; serve({theirs.fileno()})"
        with theirs:
            process = subprocess.Popen(
                [*self._wrapper, sys.executable, "-P", "-c", code],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=self._output or 2,  # standard output is the report's
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._running = process, ours
        if (outcome := self._ask(self._device, _START_SECONDS)).failed:
            raise UnavailableError(f"A process could not start on the GPU: {outcome.detail}")

    def _ask(self, message: object, patience: float) -> TaskResult:
        assert self._running
        connection = self._running[1]
        outcome = TaskResult("lost", f"it hung: no answer came in {patience:.3g} s")
        try:
            connection.send(message)
            if connection.poll(patience):
                outcome = connection.recv()
        except (EOFError, OSError):
            outcome = TaskResult("lost", "its process crashed")
        finally:  # also on Ctrl-C, which does not reach the process
            if outcome.status == "lost":
                self.kill()
        return outcome


def serve(descriptor: int) -> None:
    """Run a worker process: receive the device, and then run tasks until None comes."""
    connection = Connection(descriptor)
    device = connection.recv()
    task: Task | None = _warm_up
    while task:
        try:
            outcome = task(device)
            device.synchronize()
        except SkipError as error:
            outcome = TaskResult("skipped", str(error))
        except torch.OutOfMemoryError:
            outcome = TaskResult("skipped", "the GPU has too little free memory")
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            outcome = TaskResult("lost", summary, {"traceback": traceback.format_exc()})
        connection.send(outcome)
        task = connection.recv()


def _warm_up(device: Device) -> TaskResult:
    device.warm_up()
    return TaskResult("passed")
