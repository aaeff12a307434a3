"""tools/gpu-check, as far as it goes without a GPU."""

import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from mhc_export.errors import InputError, UnavailableError
from mhc_export.spec import DType, Size, Slot
from mhc_export.toolchain.gpu import gpu_archs
from mhc_export.toolchain.nvcc import find_nvcc
from testkit.cuda.project import SCHEDULES
from testkit.problems import BOUNDARY, Problem
from tools.gpu import checks, report, sanitizer, tasks
from tools.gpu.devices import Emulated, Gpu
from tools.gpu.rows import SkipError

ROOT = Path(__file__).parents[2]
# What the package needs and torch does not bring. The emulator's cache alone needs platformdirs.
_ABSENT = ("cmake", "ml_dtypes", "ninja", "onnx", "onnx_ir", "onnxruntime", "rich", "typer")


@pytest.fixture
def device(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    emulated = Emulated(tmp_path)
    emulated.build()
    return emulated


def test_the_whole_command_needs_little_more_than_torch(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({_ABSENT}))"
    )
    result = subprocess.run(
        [ROOT / "tools/gpu-check", "--emulate", "--workers", "1"],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "no GPU ran" in result.stdout
    found = json.loads((tmp_path / "gpu-check.json").read_text())
    assert found["finished"] and not found["on_gpu"]
    statuses = {row["name"]: row["status"] for row in found["checks"]}
    for check in ("accuracy", "graph replay", "large offsets"):
        assert {statuses[f"{check} {schedule}"] for schedule in SCHEDULES} == {"passed"}
    assert statuses["sanitizer racecheck"] == "skipped"
    timed = {row["contender"] for row in found["timings"] if row["op"] == BOUNDARY}
    assert timed == {"auto", *SCHEDULES, "copy", "eager", "torch.compile"}
    assert {target["met"] for target in found["targets"]} == {None}


def test_the_library_for_a_gpu_builds_and_loads(tmp_path):
    class Hopper(Gpu):
        arch, sizes = 90, (Size(5, 77, DType.BF16),)

    try:
        find_nvcc()
    except UnavailableError as error:
        pytest.skip(str(error))
    gpu = Hopper(tmp_path)
    gpu.build()
    spec, _ = Problem().make(gpu.sizes[0], 1)
    assert gpu.native.workspace_bytes(spec, 1) > 0
    if not gpu_archs():
        with pytest.raises(InputError, match=r"driver|no CUDA-capable device"):
            gpu.native.launch(spec, "cuda", 1, dict.fromkeys(Slot, 16))


def _last_token_is_off(outputs):
    next(iter(outputs.values()))[-1:] += 1


def _writes_past_the_end(outputs):
    tensor = next(iter(outputs.values()))
    tensor.as_strided((1,), (1,), tensor.storage_offset() + tensor.numel()).zero_()


def _is_not_repeatable(outputs):
    if Slot.POST_OUT in outputs:
        outputs[Slot.POST_OUT] += 1e-5 * torch.rand_like(outputs[Slot.POST_OUT])


@pytest.mark.parametrize(
    ("check", "fault", "message"),
    [
        (checks.accuracy, _last_token_is_off, "residual_out"),
        (checks.accuracy, _writes_past_the_end, "outside its buffers"),
        (checks.accuracy, _is_not_repeatable, "two launches differ"),
        (checks.graph_replay, _is_not_repeatable, "the replay differs"),
        (checks.large_offsets, _last_token_is_off, "later tokens differ"),
    ],
)
def test_each_check_can_fail(device, check, fault, message):
    def launch(*arguments):
        outputs = Emulated.launch(device, *arguments)
        fault(outputs)
        return outputs

    device.launch = launch
    (row,) = check(device, "split")
    assert row.status == "failed" and message in row.detail


def test_it_goes_on_after_an_error_a_crash_and_a_hang(monkeypatch, tmp_path):
    worker = """if True:
        import json, sys, time
        for (name,) in json.loads(sys.argv[1]):
            if name == "hangs": time.sleep(60)
            if name == "crashes": sys.exit(1)
            status = "failed" if name == "raises" else "passed"
            print(json.dumps({"name": "", "status": status}), flush=True)
            if name == "raises": sys.exit(1)
            print("done", flush=True)
    """
    monkeypatch.setattr(
        tasks,
        "worker_command",
        lambda _, __, todo: [sys.executable, "-Sc", worker, json.dumps(todo)],
    )
    todo = [("raises",), ("first",), ("crashes",), ("hangs",), ("last",)]
    rows = list(tasks.run("cpu", tmp_path, todo, math.inf, patience=3))
    assert [(row.name,) for row in rows] == todo
    assert [row.name for row in rows if row.status == "passed"] == ["first", "last"]
    late = list(tasks.run("cpu", tmp_path, todo, time.monotonic()))
    assert [row.status for row in late] == ["skipped"] * len(todo)


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ('shift 8; "$@" && echo "=== ERROR SUMMARY: 0 errors"', "passed"),
        ('echo \'{"status": "passed", "detail": ""}\'; exit 9', "failed"),
        ("true", "failed"),  # the kernels never ran
        ("echo Device not supported; exit 1", None),
    ],
)
def test_a_sanitizers_answer(device, script, status):
    program = device.folder / "compute-sanitizer"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    if status:
        assert sanitizer.watch(device, str(program), "memcheck").status == status
    else:
        with pytest.raises(SkipError):
            sanitizer.watch(device, str(program), "memcheck")


def test_targets_are_judged_by_their_worst_cell():
    cells = {
        (BOUNDARY, 4096, 1): {"auto": 4, "decode": 4, "copy": 1, "torch.compile": 40},
        (BOUNDARY, 4096, 2048): {"auto": 50, "split": 40, "copy": 45, "torch.compile": 75},
    }
    judged = [(target["worst"], target["met"]) for target in report.targets(cells)]
    assert judged == [(0.9, True), (1.5, False), (None, None), (0.8, False)]
