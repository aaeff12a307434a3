import copy

import pytest
import torch
from torch import nn

from mhc_export.capture.rewrite import capture
from mhc_export.checkpoint.weights import converted
from mhc_export.errors import InputError
from mhc_export.model_loader import load, trace
from mhc_export.options import LoadOptions
from mhc_export.parity.oracle import Oracle
from mhc_export.spec import DType
from testkit.pieces import Pieces
from tests.checkpoint.saved_models import Function, block, is_mapped


def careless(self, streams):
    """A head, then attention, written with no thought of dtypes."""
    flat = streams.flatten(-2)
    z = flat @ self.fn.T * torch.rsqrt(flat.square().mean(-1, keepdim=True) + 1e-6)
    x = ((torch.sigmoid(z * self.scale + self.base) + 1e-6).unsqueeze(-1) * streams).sum(-2)
    x = self.linear(x + torch.arange(x.shape[1])[:, None] * 0.01)
    later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
    scores = (x @ x.mT).masked_fill(later, torch.finfo(x.dtype).min)
    return torch.zeros(x.shape).add_(scores.softmax(-1) @ x)


def careless_model():
    torch.manual_seed(0)
    shapes = {"fn": (4, 24), "scale": (1,), "base": (4,)}
    parameters = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    return Function(careless, linear=nn.Linear(6, 6), **parameters)


def run_checking_dtypes(program, inputs):
    """Run the graph, and hold each node to the dtype that it declares."""

    class Checking(torch.fx.Interpreter):
        def run_node(self, node):
            result = super().run_node(node)
            if node.op == "call_function" and isinstance(result, torch.Tensor):
                assert result.dtype == node.meta["val"].dtype, node
            return result

    return Checking(program.module(check_guards=False)).run(*inputs)


@pytest.mark.parametrize(("build", "dtype"), [(block, DType.BF16), (careless_model, DType.FP16)])
def test_narrowing_keeps_mhc_parameters_exact_and_the_model_unchanged(build, dtype):
    model, narrow = build(), getattr(torch, dtype.long_name)
    before = copy.deepcopy(model.state_dict())
    traced = trace(model, torch.randn(2, 3, 4, 6), LoadOptions(dtype=dtype))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    state = traced.program.state_dict
    for name in ("fn", "scale", "base"):
        torch.testing.assert_close(state[name], before[name], rtol=0, atol=0)
    assert state["linear.weight"].dtype == narrow
    assert {site.spec.size.dtype for site in capture(traced.program).sites} == {dtype}

    inputs = traced.sample({"seq": 7})
    (expected,) = traced.run(*inputs)
    (result,) = run_checking_dtypes(traced.program, inputs)
    assert inputs[0].dtype == result.dtype == narrow
    step = torch.finfo(narrow).eps * expected.abs().max().item()
    torch.testing.assert_close(result, expected, rtol=0, atol=4 * step)


def test_a_converted_graph_is_not_searched_again(monkeypatch):
    traced = trace(block(), torch.randn(2, 3, 4, 6), LoadOptions(dtype=DType.BF16))
    monkeypatch.delattr("mhc_export.capture.rewrite.search")
    assert [site.spec.op.kind for site in capture(traced.program).sites] == ["Pre", "Post"]


def test_a_site_that_only_the_new_dtype_allows_is_captured():
    model = Pieces(4, 6, Pieces.site).double()
    traced = trace(model, torch.randn(2, 3, 4, 6).double(), LoadOptions(dtype=DType.BF16))
    assert [site.spec.op.kind for site in capture(traced.program).sites] == ["Pre", "Post"]


def test_the_stored_gate_of_a_head_stays_exact():
    model = Pieces(4, 6, lambda s, r: s.collapsed(s.shares, s.site(r)), shares=torch.randn(4))
    traced = trace(model, torch.randn(2, 3, 4, 6), LoadOptions(dtype=DType.BF16))
    (shares,) = (t for name, t in traced.program.state_dict.items() if "shares" in name)
    torch.testing.assert_close(shares.flatten(), model.shares, rtol=0, atol=0)


def test_widening_runs_the_models_own_code_in_fp32():
    model = block().bfloat16()
    loaded = load(model, options=LoadOptions(dtype=DType.FP32))
    expected = copy.deepcopy(model).float()(*loaded.example)
    torch.testing.assert_close(loaded.run(*loaded.example)[0], expected, rtol=0, atol=0)
    assert model.fn.dtype == torch.bfloat16


def test_widening_code_that_names_its_dtype():
    model = Function(lambda self, x: self.linear(x.bfloat16()), linear=nn.Linear(6, 6).bfloat16())
    traced = trace(model, options=LoadOptions(dtype=DType.FP32))
    assert traced.run(*traced.example)[0].dtype == torch.float32
    inputs = traced.sample({"seq": 3})
    (wide,) = Oracle(traced).expected(inputs)  # the bf16 code, computed in fp32
    torch.testing.assert_close(traced.program.module(check_guards=False).forward(*inputs)[0], wide)


def test_weights_too_large_for_fp16_are_named():
    model = nn.Linear(3, 3)
    nn.init.constant_(model.bias, 1e6)
    with pytest.raises(InputError, match="bias has values too large for fp16"):
        trace(model, options=LoadOptions(dtype=DType.FP16))


def test_large_converted_weights_are_backed_by_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MHC_EXPORT_CACHE", str(tmp_path))
    model = nn.Linear(512, 512)
    result = converted(model, torch.bfloat16, keep={"bias"})
    assert is_mapped(result.weight)
    assert result.weight.equal(model.weight.bfloat16())
    assert result.bias.dtype == torch.float32
    assert not list(tmp_path.iterdir())
