"""External data, and that an earlier output survives every failure."""

import resource
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import onnx
import pytest
import torch
from torch import nn

from mhc_export import export
from mhc_export.cli.app import run
from mhc_export.errors import InputError, UnavailableError
from mhc_export.onnx import storage
from mhc_export.translator import convert, translate
from tests.onnx.running import assert_close, first_output, session

X = torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(storage, "INLINE_LIMIT", 0)


def linear(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(64, 300)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def earlier(tmp_path):
    """An exported file with its data, and the command that would replace them."""
    torch.save(linear(1), tmp_path / "model.pt")
    out = export(linear(), X, tmp_path / "out" / "model.onnx").path
    return out, [str(tmp_path / "model.pt"), "--out", str(out)]


def test_external_data_travels_with_the_file(earlier, tmp_path):
    out, command = earlier
    assert sorted(contents(out.parent)) == ["model.onnx", "model.onnx.data"]
    assert run(command) == 0
    assert len(contents(out.parent)) == 2
    moved = out.parent.rename(tmp_path / "élsewhere")
    assert_close(first_output(session(moved / out.name), X), linear(1)(X))


@contextmanager
def no_space(monkeypatch):
    """Writes past 8 KiB fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    write = storage._write

    def limited(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
        try:
            write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(storage, "_write", limited)
    yield 3, "model.onnx: cannot be written"


@contextmanager
def interrupted(monkeypatch):
    monkeypatch.setattr(translate.Weight, "tofile", lambda *_: signal.raise_signal(signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield 130, "Interrupted"
    signal.signal(signal.SIGINT, handler)


@contextmanager
def wrong_numbers(monkeypatch):
    def mistranslated(*arguments):
        model = translate.translate(*arguments)
        next(node for node in model.graph if node.op_type == "Add").op_type = "Sub"
        return model

    monkeypatch.setattr(convert, "translate", mistranslated)
    yield 1, "model.onnx: was not written, as it differs from PyTorch"


@pytest.mark.parametrize("failure", [no_space, interrupted, wrong_numbers])
def test_a_failure_leaves_the_earlier_output_whole(earlier, failure, monkeypatch, capsys):
    out, command = earlier
    before = contents(out.parent)
    with failure(monkeypatch) as (status, message):
        assert run(command) == status
    printed = capsys.readouterr()
    assert message in printed.err and "Traceback" not in printed.err and not printed.out
    assert contents(out.parent) == before


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("model.pt/x.onnx", "cannot be written"),
        ("model.pt", "is an input of this command"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused_before_loading(tmp_path, out, message):
    (tmp_path / "model.pt").write_bytes(b"never read")
    with pytest.raises(InputError, match=message):
        export(tmp_path / "model.pt", None, tmp_path / out)
    assert contents(tmp_path) == {"model.pt": b"never read"}


def test_data_that_is_cut_short_or_outside_the_folder_is_refused(earlier, tmp_path):
    out, _ = earlier
    data = out.with_suffix(".onnx.data")
    (tmp_path / "outside").write_bytes(data.read_bytes())
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(InputError, match="missing or cut short"):
        storage.load(out)

    model = onnx.load(out, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            entry.value = "../outside" if entry.key == "location" else entry.value
    out.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        storage.load(out)
    export(linear(), X, out)
    assert (tmp_path / "outside").exists()


def test_a_large_file_that_cannot_fit_is_not_begun(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_WORTH_TELLING", 0)
    monkeypatch.setattr(storage.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UnavailableError, match=r"model\.onnx: needs .* GB of disk"):
        export(linear(), X, tmp_path / "model.onnx")
    assert not contents(tmp_path)
