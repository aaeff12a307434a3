"""tools/gpu-check, as far as it goes without a GPU."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from mhc_export.codegen.cuda_candidates import Single
from mhc_export.errors import InputError, UnavailableError
from mhc_export.spec import OPS, DType, Size, Slot, Spec
from mhc_export.toolchain.gpu import gpu_archs
from mhc_export.toolchain.nvcc import find_nvcc
from mhc_export.tuning.space import H100, shapes_for
from mhc_export.tuning.workers import SkipError, TaskResult
from testkit.cuda.emulator import build
from testkit.cuda.project import SCHEDULES
from testkit.problems import BOUNDARY
from tools.gpu import libraries, main, peer, report, run, sanitizer
from tools.gpu.suite import HEAD, Bench, EmulatedBench, Suite, full_suite, label, small_suite

ROOT = Path(__file__).parents[2]
# What the package needs and torch does not bring. The emulator's cache alone needs platformdirs.
_ABSENT = ("cmake", "ml_dtypes", "ninja", "onnx", "onnx_ir", "onnxruntime", "rich", "typer")
# The peer's interface, over our reference.
_PEER = """
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from mhc_export import reference
from mhc_export.spec import OPS, Recipe

def run(name, tensors, **recipe):
    op = OPS[name]
    return list(reference.run(op, Recipe(**recipe), dict(zip(op.inputs, tensors))).values())

def mhc_fused_post_pre(*given, norm_weight, norm_eps):
    names = "rms_eps", "pre_eps", "sinkhorn_eps", "post_mult", "sinkhorn_iters"
    tensors = *given[:7], norm_weight.float()
    outputs = run("MhcPostPreNorm", tensors, norm_eps=norm_eps, **dict(zip(names, given[7:])))
    return outputs

def fused_hc_head(x, fn, scale, base, norm_eps, hc_eps):
    return run("MhcHead", (x, fn, scale, base), rms_eps=norm_eps, pre_eps=hc_eps)[0]
"""


@pytest.fixture
def bench(tmp_path):
    emulated = EmulatedBench(small_suite(), tmp_path)
    emulated.path_of(build.SMALL[0].namespace).symlink_to(build.library(build.SMALL))
    return emulated


def test_the_whole_command_needs_little_more_than_torch(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({_ABSENT}))"
    )
    (tmp_path / "mhc.py").write_text(_PEER)
    (tmp_path / "tilelang.py").touch()
    (tmp_path / "deep_gemm.py").write_text("def set_pdl(on): pass")
    result = subprocess.run(
        [ROOT / "tools/gpu-check", "--emulate", "--workers", "1", "--compile", "--sglang", "."],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "no GPU ran" in result.stdout
    found = json.loads((tmp_path / "gpu-check.json").read_text())
    assert found["finished"] and not found["on_gpu"]
    statuses = {name: outcome["status"] for name, outcome in found["checks"].items()}
    (spec,) = small_suite().swept
    for check in ("accuracy", f"large offsets {label(spec)},"):
        assert {statuses[f"{check} {schedule}"] for schedule in SCHEDULES} == {"passed"}
    assert statuses["racecheck standard"] == "skipped"
    (row,) = found["timings"]
    candidates = {shape.name for shape in EmulatedBench.shapes(None, spec)}
    others = {"auto", "copy", "sglang", "torch.compile", "1 round"}
    assert set(row["back_to_back"]) == {*SCHEDULES[1:], *candidates, *others}
    assert set(row["behind_gemm"]) >= {"auto", "sglang", row["winner"], *candidates}
    assert {target["met"] for target in found["targets"]} == {None}


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        (HEAD, "", None),
        (BOUNDARY, "", "cannot be run.*tilelang"),
        (BOUNDARY, "outputs[2] = outputs[2].mT", "its comb_out is off"),
        (BOUNDARY, "outputs[1] = outputs[1] / 2", "its post_out is off"),
        (BOUNDARY, "from sglang.srt.utils import new_name", "cannot be run.*new_name"),
    ],
)
def test_every_output_of_the_peer_is_checked(bench, monkeypatch, op, change, message):
    monkeypatch.setitem(sys.modules, "tilelang", None if "tilelang" in str(message) else object())
    monkeypatch.setitem(sys.modules, "deep_gemm", SimpleNamespace(set_pdl=lambda on: None))
    for name in ("mhc.py", "mhc_head.py"):
        (bench.folder / name).write_text(
            _PEER.replace("return outputs", f"{change}\n    return outputs")
        )
    arguments = bench, bench.folder, Spec(OPS[op], *build.SMALL), 5
    try:
        if message:
            with pytest.raises(SkipError, match=message):
                peer.check(*arguments)
        else:
            assert peer.check(*arguments).status == "passed"
    finally:
        for name in [name for name in sys.modules if name.startswith("sglang")]:
            del sys.modules[name]


def test_a_run_out_of_time_exits_3(tmp_path, monkeypatch, capsys):
    out = tmp_path / "report.json"
    monkeypatch.setattr(sys, "argv", ["", "--emulate", "--seconds", "1e-9", "--out", str(out)])
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert main.main() == 3
    assert "'accuracy auto': time ran out" in capsys.readouterr().err
    assert "accuracy scalar" in json.loads(out.read_text())["unreached"]


@pytest.mark.parametrize("tensorrt", [True, False])
def test_the_defaults_come_first_and_a_peer_cannot_fail_the_run(bench, monkeypatch, tensorrt):
    """A stand-in for the workers answers at once, as a GPU with no TensorRT headers would."""
    asked = []

    def answer(worker, task, patience):
        function = getattr(task, "func", task)
        asked.append(getattr(task, "keywords", {}).get("schedule", function.__name__))
        if function is peer.check:
            return TaskResult("lost", "its process crashed")
        if function.__name__ == "tensorrt_plugins":
            return TaskResult("skipped", "no headers")
        return TaskResult("passed", data={"microseconds": 1.0})

    monkeypatch.setattr(run.Worker, "run", answer)
    monkeypatch.setattr(sanitizer, "find", lambda bench: None)
    shapes = {spec: bench.shapes(spec) for spec in bench.suite.swept}
    monkeypatch.setattr(bench, "name", "cuda")
    options = run.Options(
        bench.folder / "out.json", time.monotonic() + 600, 1, None, False, tensorrt
    )
    (done := run.Run(bench, shapes, options)).execute()
    candidates = {shape.name for own in shapes.values() for shape in own}
    first = next(index for index, name in enumerate(asked) if name in candidates)
    assert {"torch_ops", "auto", *SCHEDULES} <= set(asked[:first])
    assert ("tensorrt_plugins" in asked[:first]) == tensorrt
    assert done.unreached() == ({"tensorrt plugins": "no headers"} if tensorrt else {})
    assert "check" in asked and not any(found.failed for found in done.all_outcomes().values())


def test_prepared_libraries_load_and_leave_out_what_spills(tmp_path):
    try:
        find_nvcc()
    except UnavailableError as error:
        pytest.skip(str(error))
    spec = Spec(OPS[BOUNDARY], Size(4, 960, DType.BF16))
    suite = Suite((), (), (spec,), (), 0)
    fits, spills = Single(blocks=4), Single(blocks=2, held=24)
    contents = suite.libraries({spec: [fits, spills]})
    bench = Bench(suite, tmp_path)
    rejected = libraries.build(bench, contents, H100, 1)
    assert list(rejected) == [libraries.key_of(spec, spills)]
    libraries.record(tmp_path, contents, H100, rejected)
    assert libraries.recorded(tmp_path, contents, H100) == rejected
    with pytest.raises(InputError, match="Prepare it again"):
        libraries.recorded(tmp_path, suite.libraries({spec: [fits]}), H100)
    assert bench.native(spec).workspace_bytes(spec, 1) > 0
    if not gpu_archs():
        for schedule in (-1, len(SCHEDULES)):
            with pytest.raises(InputError, match=r"driver|no CUDA-capable device"):
                bench.native(spec).launch(spec, "cuda", 1, dict.fromkeys(Slot, 16), schedule)


def test_each_op_of_the_full_suite_has_a_library_and_a_label_of_its_own():
    suite = full_suite()
    contents = suite.libraries({spec: shapes_for(spec, H100) for spec in suite.swept})
    for spec in (*suite.swept, *(Spec(OPS[HEAD], size) for size in suite.sizes)):
        own = contents[suite.library_of(spec)]
        assert spec.size in own.sizes and (spec.op in own.generated) == bool(spec.op.program)
    assert len(set(map(label, suite.swept))) == len(suite.swept)


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ('shift 8; "$@" && echo "=== ERROR SUMMARY: 0 errors"', "passed"),
        ('shift 8; "$@"; exit 9', "failed"),
        ("true", "failed"),  # the kernels never ran
        ("echo Device not supported; exit 1", "skipped"),
    ],
)
def test_a_sanitizers_answer(bench, script, status):
    program = bench.folder / "compute-sanitizer"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    launches = [(small_suite().swept[0], "split")]
    outcome = sanitizer.watch(
        bench, str(program), "memcheck", launches, lambda worker, task: worker.run(task, 120)
    )
    assert outcome.status == status


def test_targets_are_judged_by_their_worst_row_and_never_met_by_untimed_ones():
    rows = [
        report.Row(
            "a", 1, True, "ring", {"ring": 4, "auto": 8, "sglang": 10}, {"ring": 5, "sglang": 9}
        ),
        report.Row("a", 2048, True, "auto", {"auto": 50, "copy": 45}),
        report.Row("b", 2048, False, "auto", {"auto": 50, "copy": 5}),
    ]
    judged = [(target["worst"], target["met"]) for target in report.targets(rows)]
    assert judged == [
        (None, None),
        (0.9, True),
        (2.5, None),
        (2.5, True),
        (1.8, None),
        (1.8, False),
    ]
