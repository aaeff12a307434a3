"""`kernels`: its project folder, its cache and its refusals."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mhc_export.cli.app import run
from mhc_export.codegen.parts.onnxruntime import include_dir

SIZE = ["-M", "2", "-H", "24"]
PROGRAM = [sys.executable, "-c", "from mhc_export.cli.app import main; main()", "kernels", *SIZE]


def test_builds_survive_a_kill_and_each_other(tmp_path):
    cache = tmp_path / "cache, with späce"
    environment = os.environ | {
        "MHC_EXPORT_CACHE": str(cache),
        "ONNXRUNTIME_INCLUDE_DIR": str(include_dir()),
    }

    def start(name):
        command = [*PROGRAM, "--out", tmp_path / name]
        return subprocess.Popen(
            command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
        )

    killed = start("killed")
    while not any(cache.glob("kernels/*/scratch-*/build/build.ninja")):
        assert killed.poll() is None
        time.sleep(0.01)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()

    builders = [start(f"out{n}") for n in range(4)]
    messages = [builder.communicate()[1] for builder in builders]
    assert [builder.returncode for builder in builders] == [0] * 4, messages
    assert sum("Building" in message for message in messages) == 1
    assert len({(tmp_path / f"out{n}/libmhc_ort.so").read_bytes() for n in range(4)}) == 1
    assert not any(cache.glob("kernels/*/scratch-*"))


def test_the_project_builds_alone_and_generating_it_needs_no_torch(tmp_path):
    code = "import sys, mhc_export as m; m.kernels(m=2, h=24, out='é x', build=False)\n"
    code += "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    project = tmp_path / "é x"
    assert not (project / "libmhc_ort.so").exists()
    cmake = [sys.executable, "-m", "cmake"]
    for arguments in (["-S", ".", "-B", "build"], ["--build", "build"]):
        subprocess.run([*cmake, *arguments], cwd=project, check=True, capture_output=True)
    assert (project / "build/libmhc_ort.so").is_file()


def test_a_file_of_the_users_is_never_replaced(tmp_path, capsys):
    command = ["kernels", "--no-build", "--json", "--out", str(tmp_path)]
    assert run([*command, *SIZE]) == 0
    assert json.loads(capsys.readouterr().out)["sizes"] == [{"m": 2, "h": 24, "dtype": "fp32"}]
    assert run([*command, "-M", "3", "-H", "8"]) == 0
    (tmp_path / "CMakeLists.txt").write_text("mine")
    assert run([*command, *SIZE]) == 2
    assert "CMakeLists.txt: would be replaced" in capsys.readouterr().err
    assert (tmp_path / "CMakeLists.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-M", "17", "-H", "8"], "1 to 16 streams"),
        (["-M", "2", "-H", "0"], "supported widths"),
        (["-M", "2"], "-M and -H"),
        (["missing.onnx"], "missing.onnx"),
        ([*SIZE, "--arch", "sm_90"], "--arch is for GPUs"),
    ],
)
def test_bad_requests(tmp_path, capsys, arguments, message):
    assert run(["kernels", *arguments, "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_missing_compiler_gives_status_3(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert run(["kernels", *SIZE, "--out", str(tmp_path)]) == 3
    assert "no-such-compiler" in capsys.readouterr().err


def test_a_full_disk_leaves_the_earlier_folder_whole(tmp_path, monkeypatch, capsys):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def write_bytes(path, content, write=Path.write_bytes):
        if content.startswith(b"\x7fELF"):  # the library, which comes last
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    assert run(["kernels", "-M", "3", "-H", "8", "--no-build", "--out", str(tmp_path)]) == 0
    before = contents()
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert run(["kernels", *SIZE, "--out", str(tmp_path)]) == 3
    assert "No space left" in capsys.readouterr().err and contents() == before
