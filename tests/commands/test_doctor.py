import json
import os
from pathlib import Path

import pytest

import mhc_export
from mhc_export.cli.app import run
from mhc_export.toolchain import gpu, ort_headers, tensorrt_headers
from mhc_export.toolchain.nvcc import Nvcc


def state():
    report = mhc_export.doctor()
    return {p.name: p for p in report.parts}, {t.command: t for t in report.tasks}


def test_the_command_reports_every_part_and_exits_0(capsys):
    assert run(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    parts = {part["name"]: part for part in report["parts"]}
    assert "CPUExecutionProvider" in parts["ONNX Runtime"]["detail"]
    assert parts["GPU"]["found"] == any(arch >= 80 for arch in gpu.gpu_archs())
    for task in report["tasks"]:
        assert task["works"] == (not task["missing"])
        assert not any(parts[name]["found"] for name in task["missing"])
    assert run(["doctor"]) == 0
    text = capsys.readouterr().out
    assert all(name in text for name in parts)


@pytest.mark.parametrize(
    "variable, part, task",
    [
        ("CXX", "C++ compiler", "kernels --target cpu"),
        ("CUDACXX", "nvcc", "kernels --target cuda --arch ARCH"),
        ("ONNXRUNTIME_INCLUDE_DIR", "ONNX Runtime's headers", "kernels --target cpu"),
        ("TENSORRT_INCLUDE_DIR", "TensorRT's headers", "engine"),
        ("MHC_EXPORT_CACHE", "cache", "verify, bench --backend cpu"),
    ],
)
def test_a_missing_part_names_its_fix_and_what_it_stops(variable, part, task, monkeypatch):
    monkeypatch.setenv(variable, f"{os.devnull}/missing")
    parts, tasks = state()
    assert not parts[part].found and variable in parts[part].detail
    assert part in tasks[task].missing
    assert tasks["export, inspect, diagnose"].works


def test_an_old_gpu_does_not_count(monkeypatch):
    monkeypatch.setattr(gpu, "gpu_archs", lambda: (75,))
    parts, tasks = state()
    assert "Only sm_75" in parts["GPU"].detail and "GPU" in tasks["engine"].missing


def test_headers_that_would_be_downloaded_are_not(monkeypatch):
    monkeypatch.setattr(tensorrt_headers, "find", lambda: None)
    monkeypatch.setattr(
        tensorrt_headers, "installed_version", lambda: tensorrt_headers.Version(11, 2)
    )
    monkeypatch.setattr(tensorrt_headers, "_download", lambda version: pytest.fail("downloaded"))
    monkeypatch.delenv("MHC_TENSORRT_HEADERS_URL", raising=False)
    part = state()[0]["TensorRT's headers"]
    assert not part.found and part.on_demand and "11.2" in part.detail


def test_headers_are_ok_only_once_they_are_here(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("MHC_EXPORT_CACHE", str(tmp_path))
    monkeypatch.delenv("ONNXRUNTIME_INCLUDE_DIR", raising=False)
    parts, tasks = state()
    assert not parts["ONNX Runtime's headers"].found and not tasks["kernels --target cpu"].works
    assert run(["doctor"]) == 0
    assert "must download ONNX Runtime's headers" in capsys.readouterr().out
    ort_headers._downloaded().mkdir(parents=True)
    assert state()[1]["kernels --target cpu"].works


@pytest.mark.parametrize("driver, suits", [((12, 8), False), ((13, 0), True), ((14, 1), True)])
def test_the_driver_must_run_what_nvcc_builds(driver, suits, monkeypatch):
    monkeypatch.setattr(gpu, "driver_version", lambda: driver)
    nvcc = Nvcc(Path("nvcc"), (13, 2, 0), (90,))
    monkeypatch.setattr("mhc_export.commands.doctor.find_nvcc", lambda: nvcc)
    parts, tasks = state()
    assert parts["driver"].found == suits == ("driver" not in tasks["engine"].missing)
    assert suits or "supports CUDA 12.8 at most" in parts["driver"].detail
