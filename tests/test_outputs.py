"""Through every command that writes: no output replaces an input, and folders and ~ work."""

import json
import shutil
from pathlib import Path

import platformdirs
import pytest
import torch
import transformers
from safetensors.torch import save_file

import mhc_export
from mhc_export import nn as mhc
from mhc_export.cli.app import run
from mhc_export.errors import InputError
from mhc_export.onnx import storage
from tests.diagnosis import built
from tests.onnx.running import IDS, small

NET = """
import json, pathlib
import layers

def build():
    json.loads((pathlib.Path(__file__).parent / "sizes.json").read_text())
    return layers.small()
"""
OWN = "weights/model.safetensors.index.json --model net.py:build --sample-inputs samples.pt"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Inputs of every kind. Some are named like outputs, as only their use may protect them."""
    folder = tmp_path_factory.mktemp("originals")
    (folder / "weights").mkdir()
    state = small().state_dict()
    save_file(state, folder / "weights/part.onnx")
    index = {"weight_map": dict.fromkeys(state, "part.onnx")}
    (folder / "weights/model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "net.py").write_text(NET)
    (folder / "layers.py").write_text("from tests.onnx.running import small")
    (folder / "sizes.json").write_text("{}")
    for name in ("samples.pt", "samples.html"):
        torch.save(IDS, folder / name)

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9, n_positions=9)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "hf")
    (folder / "hf/tokenizer.json").write_text("{}")
    for name in ("log.jsonl", "log.html"):
        mhc.Monitor(built.static(), built.tokens(), folder / name).record(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "INLINE_LIMIT", 0)
        mhc_export.export(small(), IDS, folder / "m.onnx")
    shutil.copyfile(folder / "m.onnx", folder / "m.png")
    (folder / "kernels").mkdir()
    shutil.copyfile(folder / "m.onnx", folder / "kernels/CMakeLists.txt")
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "work"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(platformdirs.user_cache_path()))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / "work/home"))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        *(f"{OWN} --out {name}" for name in ("net.py", "layers.py", "sizes.json", "samples.pt")),
        *(f"{OWN} --out weights/{name}" for name in ("part.onnx", "model.safetensors.index.json")),
        *(
            f"{model} --out hf/{name}"
            for model in ("hf", "hf/model.safetensors", "hf/config.json")
            for name in ("model.safetensors", "config.json", "tokenizer.json")
        ),
        "diagnose log.html --html log.html",
        "diagnose log.html log.jsonl --html log.html",
        f"diagnose {OWN.replace('samples.pt', 'samples.html')} --html samples.html",
        "engine m.onnx --portable --out m.onnx",
        "engine m.onnx --portable --out m.onnx.data",
        "bench m.png --plot m.png",
        "kernels -M 2 -H 8 --no-build --out kernels",
        "kernels m.onnx --no-build --out m.onnx",
        "package m.onnx --backend portable --out . --name m.onnx",
    ],
)
def test_no_command_replaces_an_input(command, capsys):
    before = contents()
    assert run(command.split()) == 2
    message = capsys.readouterr().err
    assert any(cause in message for cause in ("be lost", "be replaced", "not a folder", "exists"))
    assert contents() == before


def test_the_python_functions_refuse_too():
    before = contents()
    for call in (
        lambda: mhc_export.export("hf", None, "hf/config.json"),
        lambda: mhc_export.diagnose(["log.html", "log.jsonl"], html="log.html"),
        lambda: mhc_export.engine("m.onnx", "m.onnx.data", portable=True),
    ):
        with pytest.raises(InputError, match="would be lost"):
            call()
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("weights --model net.py:build --out=~/new/", "home/new/weights.onnx"),
        ("diagnose log.jsonl --html new/", "new/log.html"),
        ("kernels m.onnx --no-build --out=~/k", "home/k/CMakeLists.txt"),
        ("package m.onnx --backend portable --out=~/served", "home/served/m/config.pbtxt"),
    ],
)
def test_folders_and_the_home_folder(command, written):
    assert run(command.split()) == 0
    assert Path(written).is_file()
    assert not Path("~").exists() and not list(Path().rglob(".mhc-export-*"))
