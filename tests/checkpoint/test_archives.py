"""Each payload only tries to make a marker file in the test's own folder."""

import collections
import io
import json
import os
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim

from mhc_export.errors import InputError
from mhc_export.model_loader import trace
from mhc_export.nn.modules import HyperConnection
from mhc_export.options import LoadOptions, Range
from tests.checkpoint.saved_models import assert_graph_matches, is_mapped

CODE = "__import__('os').mkdir('marker')"
GRAPH = "models/model.json"
WEIGHTS = "data/weights/model_weights_config.json"
Result = collections.namedtuple("Result", "hidden total")
torch.utils._pytree._register_namedtuple(Result, serialized_type_name="tests.Result")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.site, self.linear = HyperConnection(2, 4), nn.Linear(4, 4)
        self.shift = torch.randn(3, 4).T[:, 1]

    def forward(self, x, gain, *, extras):
        hidden = self.linear(self.site(x)[-1]) * gain + self.shift
        if x.shape[1] % 2 == 0 or max(x.shape[1], 4) > 30:
            hidden = hidden + extras["bias"]
        return Result(hidden, hidden.sum(-1)), None


@pytest.fixture(scope="module")
def exported():
    model, x, extras = Model(), torch.randn(3, 6, 2, 4), {"bias": torch.randn(4)}
    shapes = {"x": {0: Dim("b", max=64), 1: Dim.AUTO}, "gain": None, "extras": {"bias": None}}
    program = torch.export.export(model, (x, 2), {"extras": extras}, dynamic_shapes=shapes)
    data = io.BytesIO()
    torch.export.save(program, data)
    with zipfile.ZipFile(data) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    return model, program, data.getvalue(), records


@pytest.fixture
def write(exported, tmp_path, monkeypatch):
    """Saves the archive with some records changed."""
    monkeypatch.chdir(tmp_path)

    def write(changes):
        records = dict(exported[-1])
        for name, change in changes.items():
            if callable(change):
                change(content := json.loads(records[name]))
                change = json.dumps(content)
            records[name] = change
        with zipfile.ZipFile("model.pt2", "w") as archive:
            for name, content in records.items():
                archive.writestr(f"model/{name}", content)
        return tmp_path / "model.pt2"

    return write


@pytest.mark.parametrize("saved", [False, True])
def test_a_program_becomes_flat_and_keeps_its_shapes_and_guards(exported, tmp_path, saved):
    model, program, data, _ = exported
    (tmp_path / "model.bin").write_bytes(data)
    traced = trace(tmp_path / "model.bin" if saved else program)
    assert traced.input_names == ("x", "extras.bias")
    assert traced.output_names == ("output_0.hidden", "output_0.total")
    assert traced.axes == (("batch", "seq", 2, 4), (4,))
    assert traced.ranges["batch"] == Range(2, 64)
    assert any("Mod" in str(guard.expr) for guard in traced.shape_env.guards)
    assert all(map(is_mapped, traced.program.state_dict.values())) == saved
    x, bias = traced.sample({"batch": 1, "seq": 8})
    torch.testing.assert_close(traced.run(x, bias), tuple(model(x, 2, extras={"bias": bias})[0]))
    assert_graph_matches(traced, seq=4)


def test_a_program_from_a_gpu_and_without_sample_inputs(exported, write):
    on_gpu = {name: exported[-1][name].replace(b'"cpu"', b'"cuda"') for name in (GRAPH, WEIGHTS)}
    assert on_gpu[GRAPH] != exported[-1][GRAPH]
    traced = trace(write(on_gpu | {"data/sample_inputs/model.pt": b""}))
    assert traced.example_origin == "random"
    assert_graph_matches(traced)


def test_input_renames_a_programs_axes_but_cannot_change_them(exported):
    def with_spec(spec):
        return trace(exported[1], options=LoadOptions(input_specs=(spec,)))

    assert set(with_spec("x:float32[n,t,2,4]").ranges) == {"n", "t"}
    with pytest.raises(InputError, match="not fix them"):
        with_spec("x:float32[n,6,2,4]")
    with pytest.raises(InputError, match=r"takes --input 'x:float32\[batch,seq,2,4\]'"):
        with_spec("x:float32[n,t,8]")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def pickled(value):
    data = io.BytesIO()
    torch.save(value, data)
    return data.getvalue()


def graph(saved):
    return saved["graph_module"]["graph"]


def set_size(text):
    def change(saved):
        graph(saved)["tensor_values"]["x"]["sizes"][0]["as_expr"]["expr_str"] = text

    return {GRAPH: change}


def set_target(target):
    return {GRAPH: lambda saved: graph(saved)["nodes"][-1].update(target=target)}


def rename_weight(saved):
    spec = saved["graph_module"]["signature"]["input_specs"][0]["parameter"]
    spec["parameter_name"] = f'a" + str({CODE.replace(".mkdir", " .mkdir")}) + "'


def pickle_weight(config):
    next(iter(config["config"].values())).update(use_pickle=True, path_name="payload")


ATTACKS = {
    "sample inputs": {"data/sample_inputs/model.pt": pickled((Payload(),))},
    "weight": {WEIGHTS: pickle_weight, "data/weights/payload": pickled(Payload())},
    "older weights": {"data/weights/model.pt": pickled({"w": Payload()})},
    "library": {"data/aotinductor/model/model.so": b"\x7fELF"},
    "size": set_size(CODE),
    "size in a string": set_size(f'Max("{CODE}", Integer(1))'),
    "huge size": set_size("Pow(Integer(9), Pow(Integer(9), Integer(60)))"),
    "guard": {GRAPH: lambda saved: saved["guards_code"].append(CODE)},
    "python target": set_target("torch.os.mkdir"),
    "file target": set_target("torch.ops.aten.from_file.default"),
    "node name": {GRAPH: lambda saved: graph(saved)["nodes"][0].update(name=f"a = {CODE}; b")},
    "weight name": {GRAPH: rename_weight},
}


@pytest.mark.parametrize("name", ATTACKS)
def test_an_archive_that_asks_for_code_is_refused(write, tmp_path, name):
    with pytest.raises(InputError, match=r"model\.pt2: asks to run code"):
        trace(write(ATTACKS[name]))
    assert not (tmp_path / "marker").exists()


def test_the_call_structure_imports_nothing(write, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)

    def change(saved):
        call = saved["graph_module"]["module_call_graph"][0]["signature"]
        spec = json.loads(call["out_spec"])
        spec[1]["context"] = json.dumps({"__enum__": True, "fqn": "planted:A", "name": "B"})
        call["out_spec"] = json.dumps(spec)

    assert len(trace(write({GRAPH: change})).output_names) == 2
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"../../outside": b""}, "escapes the archive"),
        ({WEIGHTS: lambda c: c["config"]["linear.bias"].update(path_name="../x")}, "escapes"),
        ({GRAPH: b"{"}, "damaged"),
        ({"data/weights/weight_0": b"abcd"}, "damaged"),
        ({"data/sample_inputs/model.pt": pickled(pickled((Payload(),)))}, "damaged"),
    ],
)
def test_damaged_archives(write, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        trace(write(changes))
    assert not (tmp_path / "marker").exists()
