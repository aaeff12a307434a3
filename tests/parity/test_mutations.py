"""In each dtype mode, a right file passes and every spoiled one is caught."""

from functools import cache

import onnx_ir as ir
import pytest
import torch
from torch import nn
from torch.nn import functional

from examples.small_model import plain_model
from mhc_export import export
from mhc_export.capture.rewrite import capture
from mhc_export.commands import verify as verifying
from mhc_export.model_loader import trace
from mhc_export.onnx import storage
from mhc_export.options import LoadOptions
from mhc_export.parity import beside
from mhc_export.parity.comparison import Pair
from mhc_export.parity.oracle import FP32_TOLERANCE
from mhc_export.parity.running import OpenFile
from mhc_export.parity.whole import check_whole
from mhc_export.sizes.contract import read_contract
from mhc_export.translator.convert import convert
from tests.parity import spoiling as spoil

WIDTH, WORDS, POSITIONS, WINDOW, EXPERTS, RARE = 32, 50, 2048, 300, 5, 4
IDS = torch.randint(WORDS, (2, 12), generator=torch.Generator().manual_seed(0))


class Sublayer(nn.Module):
    """Learned positions, a window, and a router that sends few tokens to its last expert."""

    def __init__(self):
        super().__init__()
        self.positions, self.spare = nn.Embedding(POSITIONS, WIDTH), nn.Embedding(9, WIDTH)
        self.dense, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH))
        self.router.bias.data[RARE] = -2

    def forward(self, x):
        places = torch.arange(x.shape[1])
        x = x + self.positions(places) + self.spare(places % 7)
        x = torch.where((places < WINDOW)[:, None], x, x / 2)
        shares, chosen = self.router(x).softmax(-1).topk(2)
        routed = (self.experts[chosen] * shares[..., None]).sum(-2)
        return functional.leaky_relu(self.dense(x), 0.25) * routed


def build():
    model = plain_model(h=WIDTH, depth=1, rounds=2, vocabulary=WORDS)
    model.blocks[0].linear = Sublayer()
    return model.eval()


# The model's own dtype, and that of `--dtype`.
MODES = {
    "fp32": (torch.float32, None),
    "bf16": (torch.bfloat16, None),
    "fp16": (torch.float16, None),
    "fp32 as bf16": (torch.float32, "bf16"),
    "bf16 as fp16": (torch.bfloat16, "fp16"),
    "bf16 as fp32": (torch.bfloat16, "fp32"),
}
# Each with the source text of the first op that differs, if one op does.
MUTANTS = {
    "a weight": (spoil.weight("blocks.0.linear.dense.weight"), "self.dense(x)"),
    "an attribute": (spoil.attribute("LeakyRelu", "alpha", 0.26), "leaky_relu"),
    "an op": (spoil.op("Tanh", "Softsign"), "torch.tanh"),
    "a function body": (spoil.body("MhcHead", "Sigmoid", "HardSigmoid"), ""),
    "late rows of a table": (
        spoil.weight("blocks.0.linear.positions.weight", slice(2000, None)),
        "self.positions(places)",
    ),
    "a window that is one longer": (spoil.integer(WINDOW, WINDOW + 1), "places < WINDOW"),
    "a rare expert": (spoil.weight("blocks.0.linear.experts", RARE, 1.1), "self.experts[chosen]"),
    "another route": (spoil.attribute("TopK", "largest", 0), "topk(2)"),
    "NaN": (spoil.through("Tanh", ("Sqrt", {})), ""),
    "a guard that refuses the upper limit": (spoil.integer(POSITIONS, POSITIONS - 1), None),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """For a mode: the file, the model's trace and capture, and a new translation of it."""

    @cache
    def exported(mode):
        dtype, converted = MODES[mode]
        model, options = build().to(dtype), LoadOptions(dtype=converted)
        report = export(model, IDS, tmp_path_factory.mktemp("right") / "model.onnx", options)
        assert report.whole.passed and report.whole.longest["seq"] == POSITIONS
        assert {run.outputs[0].tolerance for run in report.whole.runs} == {FP32_TOLERANCE}
        assert len(report.site_checks) == len(report.sites) > 0
        traced = trace(model, IDS, options)
        captured = capture(traced.program)
        return report.path, traced, captured, convert(traced, captured)

    return exported


@pytest.fixture
def verify(exported, monkeypatch, tmp_path):
    """`verify` of an edited file, without tracing the model once more."""

    def verify(mode, edit, backend="portable"):
        path, traced, captured, converted = exported(mode)
        for name, result in (
            ("trace", traced),
            ("capture", captured),
            ("fitted", (converted, None)),
        ):
            monkeypatch.setattr(verifying, name, lambda *_, result=result: result)
        return verifying.verify(None, spoil.spoiled(path, edit, tmp_path), backends=[backend])

    return verify


@pytest.mark.parametrize("mutant", MUTANTS)
@pytest.mark.parametrize("mode", MODES)
def test_the_check_of_an_export_catches_and_places(mode, mutant, exported, tmp_path):
    (path, traced, captured, _), (edit, line) = exported(mode), MUTANTS[mutant]
    valid = read_contract(storage.load(path).metadata_props)
    whole = check_whole(Pair(traced, spoil.spoiled(path, edit, tmp_path)), captured, valid)
    assert not whole.passed and not whole.skipped
    if line is None:
        assert f"seq={POSITIONS}: failed" in whole.lines()[1]
    else:
        assert line in whole.culprit.source and ".py:" in whole.culprit.source


@pytest.mark.parametrize("mode", MODES)
def test_verify_finds_a_row_that_no_input_reaches(mode, verify):
    report = verify(mode, spoil.weight("blocks.0.linear.spare.weight", 8))
    assert report.backends[0].whole.passed
    assert not report.passed and "linear.spare.weight" in report.failure


def test_verify_finds_that_row_under_another_name(verify):
    def renamed(factor):
        def edit(model):
            spoil.weight("blocks.0.linear.spare.weight", 8, factor)(model)
            model.graph.initializers["blocks.0.linear.spare.weight"].name = "onnx::Gather_1"

        return edit

    assert verify("fp32", renamed(1)).passed
    assert "linear.spare.weight" in verify("fp32", renamed(1.02)).failure


@pytest.mark.parametrize("mode", ["fp32", "bf16"])
def test_the_sites_show_a_fault_that_the_outputs_hide(mode, verify):
    report = verify(mode, spoil.attribute("MhcPre", "sinkhorn_eps", 1e-7))
    assert report.backends[0].whole.passed
    assert report.first_failing_site == "mhc_0" and "sinkhorn_eps is 1e-07" in report.failure


def test_rounding_that_the_model_lacks_is_a_difference(verify):
    casts = [("Cast", {"to": dtype}) for dtype in (ir.DataType.FLOAT16, ir.DataType.FLOAT)]
    assert not verify("fp32", spoil.through("Tanh", *casts)).passed


@pytest.mark.parametrize("mode", ["bf16", "fp32 as bf16"])
def test_16_bit_kernels_leave_the_rest_as_closely_checked_as_in_fp32(mode, verify):
    right = verify(mode, lambda model: None, "cpu").backends[0].whole
    assert right.passed and right.longest["seq"] == POSITIONS
    assert {check.tolerance for run in right.runs for check in run.outputs} == {FP32_TOLERANCE}
    for mutant in ("a weight", "an op", "another route", "a window that is one longer"):
        edit, line = MUTANTS[mutant]
        whole = verify(mode, edit, "cpu").backends[0].whole
        assert not whole.passed and line in whole.culprit.source, mutant


def test_a_16_bit_kernel_that_is_wrong_in_one_late_token_fails(exported, verify, monkeypatch):
    def run(self, feeds, stock=OpenFile.run):
        arrays = stock(self, feeds)
        if (hidden := arrays["beside_0_layer_input"]).shape[1] == POSITIONS:
            hidden[-1, -1] *= hidden.dtype.type(1.03)
        return arrays

    exported("bf16")  # before its own check could meet the patch
    monkeypatch.setattr(OpenFile, "run", run)
    whole = verify("bf16", lambda model: None, "cpu").backends[0].whole
    assert not whole.passed and whole.culprit.node == "mhc_0"
    assert f"seq={POSITIONS}: failed, mhc_0 is off in layer_input" in whole.lines()[1]


def test_a_long_input_shows_its_kernels_in_turn_and_all_are_judged(exported, verify, monkeypatch):
    def run(self, feeds, stock=OpenFile.run):
        arrays = stock(self, feeds)
        if feeds["input_ids"].shape[1] == POSITIONS:
            shown.append([i for i in range(3) if arrays[f"beside_{i}_shown"]])
            held = {
                name.split("_")[1]
                for name, a in arrays.items()
                if a.ndim > 2 and a.size and name.startswith("beside")
            }
            assert held == set(map(str, shown[-1]))
            last = [array for name, array in arrays.items() if name.startswith("beside_2")][-1]
            last[-1:, -1] *= last.dtype.type(1.03)
        return arrays

    shown = []
    exported("bf16")
    monkeypatch.setattr(OpenFile, "run", run)
    monkeypatch.setattr(beside, "_SHOWN_BYTES", 1 << 17)
    whole = verify("bf16", lambda model: None, "cpu").backends[0].whole
    assert shown[:3] == [[0], [1], [2]]
    assert f"seq={POSITIONS}: failed, mhc_2 is off" in whole.lines()[1]
