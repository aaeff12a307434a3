"""`kernels --tune`, from the command line to the schedule that a call gets, over the emulator."""

import json
import re
from dataclasses import replace

import pytest
import torch

from mhc_export.benchmark.workload import Workload
from mhc_export.cli.app import run
from mhc_export.codegen.cuda_candidates import AUTO, Rule, Tuning
from mhc_export.codegen.libraries import specs_in
from mhc_export.errors import InputError
from mhc_export.onnx import storage
from mhc_export.spec import OPS, Slot, Spec
from mhc_export.tuning import tuner
from testkit.cuda.emulator import build
from testkit.cuda.emulator.client import Device, emulator_for
from testkit.problems import BOUNDARY, Problem, failures
from tests.tuning.scripted import CRASHES, EARLY, GRID, PLAIN, WRONG, Scripted

(SMALL,) = build.SMALL
SPEC = Spec(OPS[BOUNDARY], SMALL)
RULES = (Rule(SPEC, 2, EARLY), Rule(SPEC, 2, PLAIN), Rule(SPEC, 8, AUTO), Rule(SPEC, None, GRID))


def test_the_fastest_sound_schedule_is_built_in_and_remembered(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tuner, "Device", Scripted)
    place = tuner.entry_path  # only the measurements move, so the builds stay shared
    monkeypatch.setattr(
        tuner, "entry_path", lambda *key: tmp_path.joinpath(*place(*key).parts[-3:])
    )
    storage.save(Workload(BOUNDARY, SMALL).onnx(), tmp_path / "model.onnx")
    command = ["kernels", str(tmp_path / "model.onnx"), "--target", "cuda", "--tune", "--no-build"]
    command += ["--out", str(tmp_path / "out")]
    assert run([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)["tuning"]
    assert [
        (c["most_tokens"], c["schedule"], round(c["speedup"], 2)) for c in report["choices"]
    ] == [
        (2, EARLY.name, 2.5),
        (2, PLAIN.name, 1.67),
        (8, AUTO, 1.0),  # a gain of 1% is noise
        (None, GRID.name, 2.0),
    ]
    wrong, crashed = report["failures"]
    assert WRONG.name in wrong and "layer_input" in wrong
    assert CRASHES.name in crashed and "crashed" in crashed
    source = (tmp_path / "out/generated/cuda_candidates.cu").read_text()
    assert re.findall(r'Get\("(.*)"\)', source) == [EARLY.name, PLAIN.name, GRID.name]
    # An adapter's callers, and so TensorRT's tactics, do not see them.
    assert "kCandidates, 3, false," in (tmp_path / "out/generated/cuda_kernels.cu").read_text()

    monkeypatch.setattr(tuner, "Worker", None)
    specs = specs_in(tmp_path / "model.onnx")
    rules = tuple(replace(rule, spec=specs[0]) for rule in RULES)
    assert tuner.tune(specs)[0] == Tuning((), rules, 90, 32)
    assert run(command) == 0
    assert re.search(rf"any +{GRID.name} +2.00×", capsys.readouterr().out)

    (stored,) = tmp_path.glob("tuning/*/measurements.json")
    stored.write_text("{}")
    with pytest.raises(InputError, match="Delete it to tune again"):
        tuner.tune(specs)


@pytest.mark.parametrize(
    ("op", "tokens", "arguments", "grid"),
    [
        (BOUNDARY, 2, {}, [2, 2]),  # not early: the C interface does not promise constant weights
        (BOUNDARY, 3, {}, [32, 16]),
        (BOUNDARY, 9, {}, [4, 1]),
        ("MhcPostPreExpNorm", 2, {}, [32, 16]),  # this op was not checked
        (BOUNDARY, 2, {"device": Device(processors=33)}, [32, 16]),  # nor was this GPU
        (BOUNDARY, 2, {"device": Device(architecture=100)}, [32, 16]),
        (BOUNDARY, 3, {"misaligned": [Slot.X]}, [3, 1]),
    ],
)
def test_a_call_follows_the_rules_only_where_they_were_measured(op, tokens, arguments, grid):
    emulator = emulator_for(SMALL, tuning=Tuning((), RULES, 90, 32))
    spec, inputs = Problem(op).make(SMALL, tokens)
    assert not failures(spec, inputs, emulator.run(spec, inputs, **arguments))
    assert emulator.grid == grid


@pytest.mark.parametrize(
    ("arguments", "device", "status", "message"),
    [
        ([], Scripted, 2, "--tune is for GPUs"),
        (["--target", "cuda", "--arch", "sm_80"], Scripted, 2, "Add --arch sm_90"),
        (["--target", "cuda", "--arch", "sm_90"], tuner.Device, 3, "sees no GPU"),
    ],
)
def test_refusals(tmp_path, monkeypatch, capsys, arguments, device, status, message):
    monkeypatch.setattr(tuner, "Device", device)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    out = tmp_path / "out"
    assert (
        run(["kernels", "-M", "4", "-H", "64", "--tune", "--out", str(out), *arguments]) == status
    )
    assert message in capsys.readouterr().err
    assert not out.exists()
