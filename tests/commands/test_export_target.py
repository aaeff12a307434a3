"""`export --target`: one command gives a file and its library, for one runtime."""

import shutil

import pytest

import mhc_export
from mhc_export import InputError
from mhc_export.commands import export_target
from mhc_export.onnx import storage
from testkit import tiny_hf
from tests.onnx.running import IDS, assert_close, first_output, session, small

MODEL = small()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return mhc_export.export(MODEL, IDS, tmp_path_factory.mktemp("cpu") / "m.onnx", target="cpu")


def test_the_pair_is_written_checked_and_runs_in_a_plain_session(report):
    assert sorted(path.name for path in report.path.parent.iterdir()) == ["m.onnx", "m.onnx.so"]
    assert report.whole.passed and report.checked_on == "cpu"
    assert_close(first_output(session(report.path, report.library), IDS), MODEL(IDS))


def test_verify_checks_the_library_beside_the_file(report, tmp_path):
    checked = mhc_export.verify(MODEL, report.path, IDS)
    assert checked.passed and [each.backend for each in checked.backends] == ["cpu"]
    alone = shutil.copy(report.path, tmp_path)
    with pytest.raises(InputError, match=r"m\.onnx\.so: is missing"):
        mhc_export.verify(MODEL, alone, IDS)


def test_every_command_refuses_a_file_for_another_target(report, tmp_path):
    for command in (
        lambda: mhc_export.verify(MODEL, report.path, IDS, backends=["cuda"]),
        lambda: mhc_export.bench(report.path, backend="cuda"),
        lambda: mhc_export.kernels(report.path, target="tensorrt", out=tmp_path),
        lambda: mhc_export.package(report.path, tmp_path, backend="cuda"),
        lambda: mhc_export.engine(report.path, tmp_path / "m.engine"),
    ):
        with pytest.raises(InputError, match="was exported with --target cpu"):
            command()


def test_a_file_for_tensorrt_has_its_experts_rewritten_and_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(export_target.gpu, "gpu_archs", lambda: ())
    model = tiny_hf.decoder("mixtral", depth=1)
    made = mhc_export.export(model, None, tmp_path / "m.onnx", target="tensorrt", archs=["sm_90"])
    assert made.whole.passed and made.independent_rows
    assert any(".stack" in name for name in storage.load(made.path).graph.initializers)


def test_without_the_gpu_the_report_says_what_was_not_run(report, tmp_path, monkeypatch):
    monkeypatch.setattr(export_target.gpu, "gpu_archs", lambda: ())
    monkeypatch.setattr(export_target.build, "library", lambda plan: report.library)  # no nvcc
    with pytest.raises(InputError, match="--arch sm_90"):
        mhc_export.export(MODEL, IDS, tmp_path / "m.onnx", target="cuda")
    made = mhc_export.export(MODEL, IDS, tmp_path / "m.onnx", target="cuda", archs=["sm_90"])
    assert made.checked_on == "portable"
    assert "compared only the standard form of the mHC nodes" in "\n".join(made.lines())
