"""Each payload only tries to make a marker file in the test's own folder."""

import argparse
import collections
import functools
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from mhc_export.cli.app import run
from mhc_export.errors import InputError
from mhc_export.model_loader import load
from mhc_export.nn.modules import HyperConnection
from mhc_export.options import LoadOptions
from tests.checkpoint.saved_models import IDS, Script, is_mapped

HELPERS = """
from os import mkdir

def make_folder(path="marker", *_):
    mkdir(path)

class Maker:
    def __init__(self, path):
        mkdir(path)
"""


class Call:
    def __init__(self, function, *arguments, state=None):
        self.reduced = (function, arguments, state)

    def __reduce__(self):
        return self.reduced


def assert_loads(path, script, model, **options):
    loaded = load(path, options=LoadOptions(code=(script.path,), **options))
    torch.testing.assert_close(loaded.run(IDS)[0], model.eval()(IDS))
    return loaded


@pytest.mark.parametrize("name", ["__main__", "my_model", "train"])
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_training_model_saved_from_any_module(tmp_path, name, protocol):
    script = Script(tmp_path, name=name)
    model = script.module.Net().train()
    loaded = assert_loads(script.save(model, pickle_protocol=protocol), script, model)
    assert all(map(is_mapped, loaded.module.parameters()))


@pytest.mark.parametrize("protocol", [2, 4])
def test_what_models_commonly_hold(tmp_path, protocol):
    extra = """
    import dataclasses, enum, typing

    class Kind(enum.Enum):
        A = "a/b"

    class Pair(typing.NamedTuple):
        x: int

    @dataclasses.dataclass(frozen=True)
    class Config:
        kind: Kind

    class Full(Net):
        class Inner(nn.Module):
            pass

        def double(self, module, args, output):
            return output * 2
    """
    script = Script(tmp_path, extra)
    code = script.module
    model = code.Full()
    model.act = functools.partial(code.squash, gain=2.0, kind="tanh")
    model.linear.register_forward_hook(model.double)
    model.embed.weight.tag = "tied"
    model.others = nn.ModuleList([code.Full.Inner(), HyperConnection(2, 4), nn.LSTM(2, 2)])
    model.values = [code.Config(code.Kind.A), code.Pair(1), torch.bfloat16, nn.LayerNorm, slice(2)]
    model.values += [torch.sigmoid, torch.Tensor.relu, nn.functional.gelu, nn.functional.silu]
    model.values += [argparse.Namespace(lr=1), np.float32(2), np.arange(3), torch.device("cuda")]
    loaded = assert_loads(script.save(model, pickle_protocol=protocol), script, model)
    assert loaded.module.values[0].kind.value == "a/b"
    assert loaded.module.values[-2].tolist() == [0, 1, 2]
    assert loaded.module.values[-1].type == "cpu"


@pytest.mark.parametrize("trusted", [False, True])
def test_saved_wrappers_are_removed(tmp_path, trusted):
    script = Script(tmp_path)
    model = script.module.Net()
    names = set(model.state_dict())
    linear, model.linear = model.linear, torch.compile(model.linear, backend="eager")
    path = script.save(torch.compile(nn.DataParallel(model), backend="eager"))
    model.linear = linear
    assert set(assert_loads(path, script, model, trust_pickle=trusted).module.state_dict()) == names


def test_a_model_saved_from_a_gpu(tmp_path, monkeypatch):
    script = Script(tmp_path)
    model = script.module.Net()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    path = script.save(model)
    assert b"cuda:1" in path.read_bytes()
    assert_loads(path, script, model)


def test_the_format_before_zip_files(tmp_path, caplog):
    script = Script(tmp_path)
    model = script.module.Net()
    assert_loads(script.save(model, _use_new_zipfile_serialization=False), script, model)
    assert "read into memory" in caplog.text


@pytest.mark.parametrize("package", [False, True])
def test_classes_from_sibling_files(tmp_path, package):
    script = Script(tmp_path, name="layers", file="layers.py")
    model = script.module.Net()
    if package:
        (tmp_path / "__init__.py").touch()
    path = script.save(model)
    script.path = tmp_path / "code.py"
    script.path.write_text("from . import layers" if package else "import layers")
    assert_loads(path, script, model)
    assert not list(tmp_path.glob("__pycache__"))


def test_a_script_cannot_save_over_the_model(tmp_path, caplog):
    script = Script(tmp_path)
    model = script.module.Net()
    path = script.save(model)
    with script.path.open("a") as file:
        file.write(f"torch.save(Net(), {str(path)!r})")
    assert_loads(path, script, model)
    assert "calls torch.save when imported" in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no such file"),
        ("class Net(:", "SyntaxError"),
        ("import not_installed_anywhere", r"ModuleNotFoundError[^$]*user\.py:1"),
        ("raise SystemExit(0)", "exits when imported"),
        ("x = 1", "'__main__.Net', which the --code files do not define"),
    ],
)
def test_bad_code_files(tmp_path, source, message):
    script = Script(tmp_path)
    if source:
        (tmp_path / "user.py").write_text(source)
    with pytest.raises(InputError, match=message):
        load(script.save(script.module.Net()), options=LoadOptions(code=(tmp_path / "user.py",)))


def test_a_file_beside_the_model_is_never_imported(tmp_path, monkeypatch):
    script = Script(tmp_path, name="my_model")
    path = script.save(script.module.Net())
    script.path.write_text("import os; os.mkdir('marker')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"Add --code FILE\.py"):
        load(path)
    assert not (tmp_path / "marker").exists()


def holding(code, **attributes):
    model = code.Net()
    vars(model).update(attributes)
    return model


def hooked(code, hook):
    model = code.Net()
    model.register_forward_pre_hook(hook)
    return model


def nested_pickle():
    return Call(torch.storage._load_from_bytes, pickle.dumps(Call(os.mkdir, "marker")))


PAYLOADS = {
    "call": lambda code: Call(os.mkdir, "marker"),
    "eval": lambda code: {"model": code.Net(), "x": Call(eval, "open('marker', 'w')")},
    "user function": lambda code: Call(code.make_folder, "marker"),
    "user class": lambda code: Call(code.Maker, "marker"),
    "nested pickle": lambda code: nested_pickle(),
    "torch.save": lambda code: Call(torch.save, 1, "marker"),
    "from_file": lambda code: holding(
        code, act=functools.partial(torch.from_file, "marker", True, 1)
    ),
    "hook": lambda code: hooked(code, functools.partial(code.make_folder, "./marker")),
    "forward": lambda code: holding(code, forward=functools.partial(os.mkdir, "marker")),
    "method": lambda code: holding(code, modules=code.make_folder),
    "deepcopy": lambda code: holding(code, __deepcopy__=code.make_folder),
    "globals": lambda code: Call(getattr, code.squash, "__globals__"),
    "bound method": lambda code: holding(code, act=Call(getattr, code.Net(), "apply")),
    "missing key": lambda code: collections.defaultdict(code.make_folder),
    "rebuild": lambda code: Call(
        torch._tensor._rebuild_from_type_v2, code.make_folder, torch.Tensor, ("marker",), {}
    ),
    "alter a class": lambda code: Call(getattr, code.Net, "forward", state={"x": 1}),
    "object array": lambda code: np.array([None]),
    "graph module": lambda code: torch.fx.symbolic_trace(nn.ReLU()),
}


@pytest.mark.parametrize("name", PAYLOADS)
def test_a_file_that_asks_for_code_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    script = Script(tmp_path, HELPERS)
    path = script.save(PAYLOADS[name](script.module))
    with pytest.raises(InputError, match=r"model\.pt: asks to run code.*--trust-pickle"):
        load(path, options=LoadOptions(code=(script.path,)))
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "program",
    [
        b"c__main__\nmkdir\n(Vmarker\ntR.",
        b"\x80\x04ctorch.nn.modules.module\ntorch.os.mkdir\n(Vmarker\ntR.",
        b"ctorch.nn.functional\nimportlib\n.",
        b"(Vmarker\ni__main__\nMaker\n.",
        b"(c__main__\nMaker\nVmarker\no.",
        b"ctorch.nn.modules.linear\nLinear\n(N}Vforward\nc__main__\nmake_folder\nstb.",
    ],
)
def test_names_reached_by_a_detour_are_refused(tmp_path, monkeypatch, program):
    monkeypatch.chdir(tmp_path)
    script = Script(tmp_path, HELPERS)
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", program)
        archive.writestr("model/version", "3")
    with pytest.raises(InputError, match=r"asks to run code|do not define"):
        load(tmp_path / "model.pt", options=LoadOptions(code=(script.path,)))
    assert not (tmp_path / "marker").exists()


def test_the_command_exits_2_and_runs_the_code_only_when_trusted(tmp_path, capsys):
    marker, path = tmp_path / "marker", tmp_path / "model.pt"
    torch.save({"model": nn.Linear(3, 3), "x": Call(os.mkdir, str(marker))}, path)
    assert run([str(path), "--out", str(tmp_path / "model.onnx")]) == 2
    assert "posix.mkdir" in capsys.readouterr().err
    assert not marker.exists()
    load(path, options=LoadOptions(trust_pickle=True))
    assert marker.exists()


def test_transformers_models_load_without_fetching_kernels(tmp_path):
    from testkit.tiny_hf import glm5_next, tokens

    model = glm5_next(hc_sinkhorn_iters=1)
    expected = model(*tokens(1, 3)).logits
    model.config._attn_implementation_internal = "someone/kernel"
    torch.save(model, tmp_path / "model.pt")
    loaded = load(tmp_path / "model.pt")
    assert loaded.module.config._attn_implementation == "eager"
    torch.testing.assert_close(loaded.run(*tokens(1, 3))[0], expected)

    for payload in (Call(type(model), model.config), model.config.to_json_file):
        torch.save(payload, tmp_path / "payload.pt")
        with pytest.raises(InputError, match="asks to run code"):
            load(tmp_path / "payload.pt")
