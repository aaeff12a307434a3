"""`verify` passes a good file, and fails a faulty one at the right site."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.inliner import inline_local_functions
from onnxruntime.quantization import QuantType, quantize_dynamic

import mhc_export
from examples import small_model
from mhc_export.cli.app import run

IDS = torch.randint(50, (2, 7), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The model as a program, which loads without another trace, and its export."""
    folder, model = tmp_path_factory.mktemp("verify"), small_model.plain_model(rounds=3)
    axes = dict.fromkeys(range(2), torch.export.Dim.DYNAMIC)
    torch.export.save(torch.export.export(model, (IDS,), dynamic_shapes=[axes]), folder / "m.pt2")
    mhc_export.export(folder / "m.pt2", None, folder / "m.onnx")
    return folder / "m.pt2", folder / "m.onnx"


@pytest.fixture
def verify(saved, tmp_path, capsys):
    def verify(edit, *arguments):
        model = onnx.load(saved[1])
        edit(model)
        onnx.save(model, tmp_path / "edited.onnx")
        status = run(["verify", str(saved[0]), str(tmp_path / "edited.onnx"), *arguments])
        return status, capsys.readouterr()

    return verify


def _site(model):
    return next(node for node in model.graph.node if node.name == "mhc_1")


def _attribute(name, value):
    def edit(model):
        old = next(attribute for attribute in _site(model).attribute if attribute.name == name)
        old.CopyFrom(helper.make_attribute(name, value))

    return edit


def _weight(name, change):
    def edit(model):
        old = next(tensor for tensor in model.graph.initializer if tensor.name == name)
        old.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(old)), name))

    return edit


_round_fn = _weight("blocks.1.fn", lambda w: w.astype(np.float16).astype(np.float32))


def _transposed_on_the_way(model):
    site = _site(model)
    turn = helper.make_node("Transpose", [site.input[3]], ["turned"], perm=[0, 1, 3, 2])
    site.input[3] = "turned"
    model.graph.node.insert(list(model.graph.node).index(site), turn)


def _wrong_body(model):
    body = next(function for function in model.functions if function.name == _site(model).op_type)
    next(node for node in body.node if node.op_type == "Sigmoid").op_type = "Tanh"


def test_a_good_file_passes_side_by_side(verify):
    status, printed = verify(lambda model: None)
    assert status == 0
    assert printed.out.count(" ok ") == 9  # three sites in PyTorch and on two backends
    assert printed.out.endswith("Passed.\n")


@pytest.mark.parametrize("backend", ["portable", "cpu"])
@pytest.mark.parametrize(
    "edit",
    [_attribute("transpose_comb", 1), _attribute("rms_eps", 1e-5), _attribute("sinkhorn_iters", 2)],
    ids=["transposed C", "eps", "rounds"],
)
def test_a_wrong_recipe_fails_by_its_numbers(verify, edit, backend):
    status, printed = verify(edit, "--backend", backend, "--json")
    report = json.loads(printed.out)
    assert (status, report["first_failing_site"]) == (1, "mhc_1")
    assert [site["share"] > 1 for site in report["backends"][0]["sites"]] == [False, True, False]
    assert "mhc_1" in printed.err and "blocks.1" in printed.err


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (_attribute("sinkhorn_eps", 1e-7), "sinkhorn_eps is 1e-07"),
        (_round_fn, "fn is not the model's: it was rounded to 16 bits"),
        (_wrong_body, "is off by"),
        (_transposed_on_the_way, "The first op that differs is mhc_1"),
        (_weight("blocks.0.linear.bias", lambda w: w + 0.1), "torch.tanh(self.linear("),
    ],
)
def test_other_faults_are_placed(verify, edit, cause):
    status, printed = verify(edit, "--backend", "portable", "--json")
    assert (status, json.loads(printed.out)["first_failing_site"]) == (1, "mhc_1")
    assert cause in printed.err


def test_a_rounded_fn_passes_only_at_a_tolerance_that_was_asked_for(verify):
    status, printed = verify(_round_fn, "--backend", "portable", "--tolerance", "0.01")
    assert status == 0 and printed.out.endswith("Passed at a tolerance of 0.01.\n")
    assert "Rounded, within the tolerance: blocks.1.fn" in printed.out
    assert verify(_round_fn, "--backend", "portable", "--tolerance", "1e-6")[0] == 1
    assert verify(_round_fn, "--tolerance", "nan")[0] == 2


def test_a_quantised_file_is_judged_by_its_logits(verify, saved, tmp_path):
    # Unsigned, as in docs/recipes.md: sums of signed weights overflow on CPUs without VNNI.
    settings = {"op_types_to_quantize": ["MatMul", "Gather"], "weight_type": QuantType.QUInt8}
    quantize_dynamic(saved[1], tmp_path / "int8.onnx", **settings)

    def quantised(model):
        model.CopyFrom(onnx.load(tmp_path / "int8.onnx"))

    assert verify(quantised, "--backend", "portable")[0] == 1
    status, printed = verify(quantised, "--backend", "portable", "--tolerance", "0.5", "--json")
    report = json.loads(printed.out)
    agreement = report["backends"][0]["whole"]["agreement"]
    assert status == 0 and "embed.weight" in report["weights"]["absent"]
    assert 1e-7 < agreement["kl"] < 1e-2 and 0.9 < agreement["top1"] <= 1


def test_inlined_nodes_are_named_and_kernels_are_refused(verify):
    def inlined(model):
        model.CopyFrom(inline_local_functions(model))

    status, printed = verify(inlined)
    assert status == 0 and "3 of 3 mHC nodes were inlined" in printed.out
    status, printed = verify(inlined, "--backend", "cpu")
    assert status == 2 and "inlined, so no kernel would run" in printed.err


def test_a_file_without_its_functions_is_checked_on_the_kernels(verify):
    def dropped(model):
        del model.functions[:]

    status, printed = verify(dropped)
    assert status == 0 and "functions were dropped" in printed.out
    assert printed.out.count(" ok ") == 6 and "Not checked: ONNX Runtime, portable" in printed.out
    assert verify(dropped, "--backend", "portable")[0] == 2


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine may have a GPU")
@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_a_backend_that_cannot_run_gives_status_3(verify, backend):
    assert verify(lambda model: None, "--backend", backend)[0] == 3


def test_with_no_compiler_the_kernels_are_shown_as_skipped(verify, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, printed = verify(lambda model: None)
    assert status == 0 and "skipped: No working C++ compiler" in printed.out


def test_a_library_for_another_size_is_refused(verify, tmp_path):
    mhc_export.kernels(m=2, h=24, out=tmp_path / "other")
    status, printed = verify(lambda model: None, "--library", str(tmp_path / "other"))
    assert status == 2 and "edited.onnx" in printed.err and "mhc_m2_h24_fp32" in printed.err
