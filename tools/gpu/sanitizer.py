"""Runs `checks.exercise` under NVIDIA's compute-sanitizer."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import partial

from mhc_export.errors import UnavailableError
from mhc_export.spec import Spec
from mhc_export.toolchain.nvcc import find_nvcc
from mhc_export.tuning.workers import Task, TaskResult, Worker
from tools.gpu.checks import exercise
from tools.gpu.suite import Bench

TOOLS = ("memcheck", "racecheck")


def find(bench: Bench) -> str | None:
    """The program, if it is installed and there is a GPU for it to watch."""
    if bench.name != "cuda":
        return None
    folders = os.pathsep.join([str(find_nvcc().path.resolve().parent), *os.get_exec_path()])
    return shutil.which("compute-sanitizer", path=folders)


def watch(
    bench: Bench,
    program: str | None,
    tool: str,
    launches: Sequence[tuple[Spec, str]],
    run: Callable[[Worker, Task], TaskResult],
) -> TaskResult:
    """Passed only if the launches were right and the tool found nothing. `run` limits the time."""
    if not program:
        return TaskResult("skipped", "it needs a GPU and compute-sanitizer")
    # Without torch's pool, each tensor is an allocation whose ends the sanitizer knows.
    wrapper = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", program, "--tool", tool]
    wrapper += ["--error-exitcode", "9", "--kernel-name", "kns=3mhc4cuda"]
    # The launcher finds out what a GPU lacks by asking for it.
    wrapper += ["--report-api-errors", "no"]
    with tempfile.TemporaryFile() as output:
        worker = Worker(bench, wrapper, output)
        try:
            outcome = run(worker, partial(exercise, launches=launches))
        except UnavailableError as error:
            outcome = TaskResult("failed", str(error))
        status = worker.close()
        output.seek(0)
        said = output.read().decode(errors="replace")
    if "Device not supported" in said:
        return TaskResult("skipped", "compute-sanitizer does not support this device")
    if outcome.status == "skipped":
        return outcome
    summary = [line.strip("= ") for line in said.splitlines() if "SUMMARY" in line]
    verdict = "passed" if status == 0 and not outcome.failed else "failed"
    return TaskResult(verdict, "; ".join([*summary, outcome.detail]), {"output": said[:20_000]})
