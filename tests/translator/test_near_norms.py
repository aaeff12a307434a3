"""A default session, with its optimiser on, is right at every size of model."""

import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn

from mhc_export import MismatchError, export
from mhc_export.onnx import storage
from mhc_export.translator import near_norms
from tests.checkpoint.saved_models import Function
from tests.onnx.running import assert_close, first_output, session

X = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 + 1


def mean(x):
    return x.mean(-1, keepdim=True)


def norm(d, power=2, eps=1e-5):
    return d / (mean(d.pow(power)) + eps).sqrt()


NORMS = {
    "LayerNorm": lambda s, x: norm(x - mean(x)) * s.gain + s.bias,
    "RMSNorm": lambda s, x: s.gain * norm(x),
}
NEAR = {
    "fourth power": lambda s, x: norm(x - mean(x), 4) * s.gain + s.bias,
    "fourth power, not centred": lambda s, x: norm(x, 4) * s.gain,
    "mean first": lambda s, x: norm(mean(x) - x) * s.gain + s.bias,
    "another's mean": lambda s, x: norm(x - mean(x.tanh())) * s.gain + s.bias,
    "no keepdim": lambda s, x: x[0, :8] / (x[0, :8].pow(2).mean(-1) + 1e-5).sqrt() * s.gain,
    "upside down": lambda s, x: (mean(x.pow(2)) + 1e-5).sqrt() / x * s.gain,
    "another numerator": lambda s, x: x.tanh() / (mean(x.pow(2)) + 1e-5).sqrt() * s.gain,
    "computed eps": lambda s, x: norm(x - mean(x), eps=x[..., :1].abs()) * s.gain + s.bias,
    "one gain": lambda s, x: norm(x) * s.one,
}


def model(forward):
    made = Function(forward)
    made.gain, made.bias, made.one = (nn.Parameter(torch.randn(n)) for n in (8, 8, 1))
    return made


@pytest.mark.parametrize("name", NORMS | NEAR)
def test_only_a_norm_is_fused(name, tmp_path):
    made = model((NORMS | NEAR)[name])
    path = export(made, X, tmp_path / "model.onnx").path
    assert_close(first_output(session(path), X), made(X))
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    fused = any("LayerNorm" in node.op_type for node in ir.load(tmp_path / "fused.onnx").graph)
    assert fused == (name in NORMS)


@pytest.mark.parametrize("limit", [0, storage.INLINE_LIMIT])
def test_a_wrong_fusion_is_found_and_blamed_on_the_runtime(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(near_norms, "protect", lambda model: None)
    monkeypatch.setattr(storage, "INLINE_LIMIT", limit)
    with pytest.raises(MismatchError, match="ONNX Runtime's optimiser"):
        export(model(NEAR["fourth power"]), X, tmp_path / "model.onnx")
