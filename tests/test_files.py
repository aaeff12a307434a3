"""Outputs never replace inputs, and hidden files do not outlive their process."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mhc_export.checkpoint.mapped import mapped_empty
from mhc_export.diagnosis.report import Snapshot
from mhc_export.diagnosis.training_log import LogWriter
from mhc_export.errors import InputError, UnavailableError
from mhc_export.files import atomic_file, keeping_inputs, note_input, output_file, scratch_dir

WRITER = """
import pathlib, sys
from mhc_export.files import atomic_file
with atomic_file(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("weights")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def names():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("spelling", ["in.pt", "sub/../in.pt", "link", "hard", "~/in.pt"])
def test_an_input_is_refused_as_an_output_whichever_is_named_first(spelling):
    Path("in.pt").write_text("weights")
    Path("sub").mkdir()
    Path("link").symlink_to("in.pt")
    Path("hard").hardlink_to("in.pt")
    for first, second in [(note_input, output_file), (output_file, note_input)]:
        with keeping_inputs():
            first("in.pt" if first is note_input else spelling)
            with pytest.raises(InputError, match="is an input of this command"):
                second("in.pt" if second is note_input else spelling)


def test_a_write_that_was_not_announced_is_refused_too():
    Path("in.pt").write_text("weights")
    with keeping_inputs():
        note_input("in.pt")
        with keeping_inputs(), pytest.raises(InputError), atomic_file(Path("in.pt")) as draft:
            draft.write_text("lost")
    assert Path("in.pt").read_text() == "weights"
    with keeping_inputs():  # the next command starts afresh
        assert output_file("in.pt") == Path("in.pt")


@keeping_inputs()
def test_a_command_may_read_and_replace_what_it_made_itself():
    for text in ("first", "second"):
        with atomic_file(output_file("own")) as draft:
            draft.write_text(text)
        note_input("own")
    assert Path("own").read_text() == "second"


@keeping_inputs()
def test_a_models_folder_keeps_its_files_and_takes_new_ones():
    Path("model/more").mkdir(parents=True)
    for name in ("tokenizer.json", "more/weights.pth", "earlier.onnx"):
        Path("model", name).touch()
    for name in ("tokenizer.json", "more/weights.pth"):
        with pytest.raises(InputError, match="belongs to the model"):
            output_file(f"model/{name}", "model")
    for name in ("earlier.onnx", "new.bin"):
        assert output_file(f"model/{name}", "model") == Path("model", name)


def test_a_folder_as_the_output_gets_a_file_named_after_the_model():
    Path("net.v2.pt").touch()
    Path("Llama-3.2").mkdir()
    assert output_file("new/", "net.v2.pt", ".onnx") == Path("new/net.v2.onnx")
    assert output_file(Path("new"), "Llama-3.2/", ".onnx") == Path("new/Llama-3.2.onnx")
    assert output_file("~", "owner/gpt-1.5", ".onnx") == Path.cwd() / "gpt-1.5.onnx"
    assert output_file(".", object(), ".engine") == Path("model.engine")


@pytest.mark.parametrize(
    ("name", "message"),
    [("pipe", "not a regular file"), ("pipe/x", "cannot be written"), ("x" * 300, "too long")],
)
def test_what_cannot_be_written_is_refused_at_once(name, message):
    os.mkfifo("pipe")
    with pytest.raises(InputError, match=message):
        output_file(name)
    assert names() == ["pipe"]


def start_writer():
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    writer = subprocess.Popen([sys.executable, "-c", WRITER, "out"], **pipes)
    writer.stdout.readline()
    assert list(Path().glob(".*/out"))
    return writer


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_run_removes_its_draft(number):
    if signal.getsignal(number) is signal.SIG_IGN:
        pytest.skip("the signal is ignored, as under nohup")
    with start_writer() as writer:
        writer.send_signal(number)
        assert writer.wait(30) == -number
    assert names() == []


def test_the_next_run_removes_a_killed_runs_draft_and_not_a_live_one():
    Path(".mhc-export-notes").touch()
    with start_writer() as writer:
        before = names()
        output_file("other")
        assert names() == before
        writer.kill()
    output_file("other")
    assert names() == [".mhc-export-notes"]


def test_a_programs_own_signal_handler_stays():
    earlier = signal.signal(signal.SIGTERM, print)
    try:
        with scratch_dir(Path()):
            assert signal.getsignal(signal.SIGTERM) is print
    finally:
        signal.signal(signal.SIGTERM, earlier)


def test_a_full_disk_is_no_fault_of_the_input(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setenv("MHC_EXPORT_CACHE", str(tmp_path))
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(UnavailableError, match="No space left"):
        mapped_empty([1 << 20], torch.float32)
    writer = LogWriter(tmp_path / "streams.jsonl")
    monkeypatch.setattr(Path, "open", full)
    with pytest.raises(UnavailableError, match="No space left"):
        writer.append(Snapshot("step 0", 0, ()))
