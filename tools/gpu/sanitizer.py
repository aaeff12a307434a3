"""Runs `checks.exercise` under NVIDIA's compute-sanitizer."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator

from mhc_export.toolchain.nvcc import find_nvcc
from tools.gpu.devices import Gpu
from tools.gpu.rows import Row, SkipError
from tools.gpu.tasks import worker_command


def sanitizer(device: Gpu, tool: str) -> Iterator[Row]:
    if device.name != "cuda":
        raise SkipError("it needs a GPU")
    folders = os.pathsep.join([str(find_nvcc().path.resolve().parent), *os.get_exec_path()])
    if not (program := shutil.which("compute-sanitizer", path=folders)):
        raise SkipError("compute-sanitizer was not found")
    yield watch(device, program, tool)


def watch(device: Gpu, program: str, tool: str) -> Row:
    options = ["--tool", tool, "--error-exitcode", "9", "--kernel-name", "kns=3mhc4cuda"]
    # The launcher finds out what a GPU lacks by asking for it.
    options += ["--report-api-errors", "no"]
    result = subprocess.run(
        [program, *options, *worker_command(device.name, device.folder, [("exercise",)])],
        # Without torch's pool, each tensor is an allocation whose ends the sanitizer knows.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    said = result.stdout + result.stderr
    if "Device not supported" in said:
        raise SkipError("compute-sanitizer does not support this device")
    rows = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    passed = result.returncode == 0 and [row["status"] for row in rows] == ["passed"]
    summary = [line.strip("= ") for line in said.splitlines() if "SUMMARY" in line]
    detail = "; ".join([*summary, *(row["detail"] for row in rows)])
    return Row("", "passed" if passed else "failed", detail, {"output": said[:20_000]})
