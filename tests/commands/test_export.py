"""`mhc-export MODEL --out model.onnx`, and what the file holds."""

import inspect
import json

import onnx
import pytest
import torch
from torch import nn

from examples import small_model
from mhc_export import export
from mhc_export.cli.app import run
from mhc_export.errors import InputError
from mhc_export.options import LoadOptions
from tests.checkpoint.saved_models import Function
from tests.onnx.running import IDS, WIDTH, assert_close, first_output, session, small


@pytest.mark.parametrize("form", ["pickle", "program", "state dict"])
def test_each_form_of_model_runs_in_stock_onnx_runtime(form, tmp_path, capsys):
    folder, model = tmp_path / "my modèle", small()
    folder.mkdir()
    source, out, options = folder / "model.pt", folder / "new folder" / "模型.onnx", []
    if form == "pickle":
        torch.save(model, source)
        options = ["--code", small_model.__file__]
    elif form == "program":
        axes = [dict.fromkeys(range(2), torch.export.Dim.DYNAMIC)]
        torch.export.save(torch.export.export(model, (IDS,), dynamic_shapes=axes), source)
    else:
        torch.save(model.state_dict(), source)
        (folder / "net.py").write_text("from tests.onnx.running import small as build")
        options = ["--model", f"{folder / 'net.py'}:build"]

    assert run([str(source), "--out", str(out), "--json", *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ranges"] == {"batch": [1, None], "seq": [1, None]}
    assert {each["outcome"] for each in report["whole"]["runs"]} == {"passed"}
    assert list(out.parent.iterdir()) == [out]
    for ids in (IDS[:1, :1], IDS.repeat(2, 20)):
        assert_close(first_output(session(out), ids), model(ids))


def test_the_file_keeps_names_and_tells_nothing_of_the_source(tmp_path):
    model, path = small(), tmp_path / "model.onnx"
    export(model, IDS, path)
    onnx.checker.check_model(path, full_check=True)
    file = onnx.load(path)
    matrices = {"out.weight", "blocks.0.linear.weight"}  # these are stored transposed
    names = {f"{name}.T" if name in matrices else name for name in model.state_dict()}
    assert {tensor.name for tensor in file.graph.initializer} >= names
    assert [value.name for value in file.graph.input] == ["input_ids"]
    assert [d.dim_param for d in file.graph.output[0].type.tensor_type.shape.dim[:2]] == [
        "batch",
        "seq",
    ]
    ours = [node.op_type for node in file.graph.node if node.domain == "mhc"]
    assert ours == [function.name for function in file.functions]
    assert ours == ["MhcPreEqualNorm", "MhcPostEqual", "MhcHeadNorm"]
    assert not {"Sigmoid", "Softmax"} & {node.op_type for node in file.graph.node}
    assert b".py" not in path.read_bytes()


def test_a_program_without_mhc_says_so(tmp_path, capsys):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.GELU()), torch.randn(5, 4)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    assert run([str(tmp_path / "model.pt2"), "--out", str(tmp_path / "model.onnx")]) == 0
    assert "No mHC was found" in capsys.readouterr().out
    assert_close(first_output(session(tmp_path / "model.onnx"), x), model(x))


def test_several_inputs_and_outputs_keep_their_names_and_order(tmp_path):
    class Model(nn.Module):
        def forward(self, x, extras, *, gain):
            return {"sum": x + extras["y"], "parts": (x * gain, x), "label": "text"}

    x, y, gain = torch.randn(3, 2, 7, 5)
    export(Model(), {"gain": gain, "x": x, "extras": {"y": y}}, tmp_path / "model.onnx")
    opened = session(tmp_path / "model.onnx")
    assert [entry.name for entry in opened.get_inputs()] == ["x", "extras.y", "gain"]
    assert [entry.name for entry in opened.get_outputs()] == ["sum", "parts.0", "parts.1"]
    assert_close(first_output(opened, x, y, gain), x + y)


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_16_bit_models(name, dtype, converted, tmp_path):
    model = small(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Softplus()))
    options = LoadOptions(dtype=name if converted else None)
    report = export(model if converted else model.to(dtype), IDS, tmp_path / "m.onnx", options)
    assert report.whole.widened and not report.whole.skipped
    assert len(report.site_checks) == len(report.sites) > 0
    assert {site.spec.size.dtype for site in report.sites} == {name}
    stored = {t.name: t.data_type for t in onnx.load(report.path).graph.initializer}
    assert stored["embed.weight"] == getattr(onnx.TensorProto, str(dtype)[6:].upper())
    if converted:
        assert stored["blocks.0.fn"] == onnx.TensorProto.FLOAT
    loads = {each.provider: each.loads for each in report.providers}["CPU"]
    assert loads is (name == "fp16")
    if name == "fp16":
        got = first_output(session(report.path), IDS)
        torch.testing.assert_close(got.float(), model(IDS).float(), atol=0.02, rtol=0)


def test_inline_writes_standard_ops_only(tmp_path):
    model = small()
    report = export(model, IDS, tmp_path / "model.onnx", inline=True)
    file = onnx.load(report.path)
    assert not file.functions and {node.domain for node in file.graph.node} == {""}
    assert report.whole.passed and len(report.site_checks) == 3
    assert_close(first_output(session(report.path), IDS), model(IDS))


def test_strict_refuses_a_near_miss(tmp_path, capsys):
    source = tmp_path / "odd.py"
    text = inspect.getsource(small_model)
    source.write_text(text.replace("torch.sigmoid(", "torch.floor("))
    torch.save(small_model.plain_model().state_dict(), tmp_path / "model.pt")
    arguments = ["--model", f"{source}:plain_model", "--out", str(tmp_path / "model.onnx")]
    assert run([str(tmp_path / "model.pt"), "--strict", *arguments]) == 2
    assert "odd.py:" in capsys.readouterr().err
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize(("name", "value"), [("blocks.0.base", torch.nan), ("head.fn", torch.inf)])
def test_weights_that_are_not_finite_are_named(name, value, tmp_path):
    model = small()
    model.get_parameter(name).data[3] = value
    with pytest.raises(InputError, match=f"mHC weight {name} holds NaN or infinite"):
        export(model, IDS, tmp_path / "model.onnx")


def test_an_op_that_onnx_lacks_is_named(tmp_path):
    model = Function(lambda self, x: x.cummax(1).values)
    with pytest.raises(InputError, match=r"aten\.cummax.*no translation"):
        export(model, torch.randn(2, 5), tmp_path / "model.onnx")
