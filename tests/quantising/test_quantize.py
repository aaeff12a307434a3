"""`quantize`: its rounding, and its files against models that hold the same rounded weights."""

import copy

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
import torch
from onnxruntime.capi._pybind_state import quantize_matmul_4bits

from mhc_export import InputError, LoadOptions, OnnxDecoder, export, quantize
from mhc_export.cli.app import run
from mhc_export.onnx import storage
from mhc_export.quantising.rounding import BLOCK, FP4, INT4, rounded
from testkit import tiny_hf

CACHED = LoadOptions(kv_cache=True)
MEANINGS = {
    INT4: np.arange(16.0) - 8,
    FP4: np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float),
}


def restored(codes, scales, grid, columns):
    numbers = MEANINGS[grid][np.stack([codes % 16, codes // 16], -1)].reshape(*scales.shape, BLOCK)
    return (numbers * scales[..., None]).reshape(len(codes), -1)[:, :columns]


@pytest.mark.parametrize("grid", [INT4, FP4], ids=["int4", "fp4"])
@pytest.mark.parametrize("seed", range(5))
def test_rounding_is_close_at_any_size_and_says_how_close(grid, seed):
    random = np.random.default_rng(seed)
    rows, columns = random.integers(2, 300, 2)
    matrix = random.standard_normal((rows, columns)) * 10.0 ** random.integers(-12, 12, (rows, 1))
    matrix[0] = 0
    codes, scales, error, _ = rounded(matrix.astype(np.float32), grid)
    errors = np.square(restored(codes, scales, grid, columns) - matrix).sum(1)
    assert (errors <= 0.15**2 * np.square(matrix).sum(1)).all()
    assert error == pytest.approx(errors.sum(), rel=1e-3)


def test_it_rounds_as_the_runtimes_own_quantiser_does():
    matrix = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    codes, scales = np.zeros((64, 8, 16), np.uint8), np.zeros((64, 8), np.float32)
    zeros = np.zeros((64, 4), np.uint8)
    quantize_matmul_4bits(codes, matrix.T.copy(), scales, zeros, BLOCK, 64, 256, True)
    ours = rounded(matrix, INT4)
    assert np.array_equal(ours.codes, codes) and np.array_equal(ours.scales, scales)


MODELS = {
    "tied": lambda: tiny_hf.decoder(depth=1, h=64, intermediate_size=40, tie_word_embeddings=True),
    "experts in bf16": lambda: tiny_hf.decoder(
        "mixtral",
        depth=1,
        h=64,
        intermediate_size=32,
        num_local_experts=32,
        dtype=torch.bfloat16,
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def files(request, tmp_path_factory):
    model, folder = MODELS[request.param](), tmp_path_factory.mktemp("quantize")
    model.generation_config.eos_token_id = 96
    source = export(model, None, f"{folder}/whole/", CACHED, check=False, target="cpu").path
    return model, source, quantize(source.parent, f"{folder}/small/")


@torch.no_grad()
def test_the_file_is_the_model_with_rounded_weights(files):
    """The router keeps its weights. The runtime also rounds what it multiplies, to 8 bits."""
    model, _, report = files
    like = copy.deepcopy(model).float()
    for name, weight in like.named_parameters():
        if weight.ndim > 1 and not name.endswith(".gate.weight"):
            grid, matrix = FP4 if weight.ndim == 3 else INT4, weight.flatten(0, -2).numpy()
            matrix[:] = restored(*rounded(matrix, grid)[:2], grid, matrix.shape[1])
    ids, _ = tiny_hf.tokens(2, 20)
    got, expected = OnnxDecoder(report.path)(ids).logits, like(ids).logits
    errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.quantile(0.9) < 0.025 < 0.1 < (got - model(ids).logits).norm() / expected.norm()


def test_each_matrix_is_stored_once_in_five_bits_a_number(files):
    model, _, report = files
    assert report.bytes_after < 0.8 * sum(weight.numel() for weight in model.parameters())
    names = {file.name for file in report.path.parent.iterdir()}
    assert {"config.json", "genai_config.json"} < names
    assert ("model.onnx.so" in names) == (model.config.model_type == "mixtral")


def test_a_token_out_of_range_is_still_refused(files):
    with pytest.raises(InputError, match="out of data bounds"):
        OnnxDecoder(files[2].path)(torch.tensor([[tiny_hf.VOCABULARY]]))


def test_bad_requests_write_nothing(files, tmp_path, capsys):
    _, source, report = files
    broken = storage.load(source)
    weight = max(broken.graph.initializers.values(), key=lambda v: v.const_value.size)
    weight.const_value = ir.tensor(np.full_like(weight.const_value.numpy(), np.inf))
    storage.save(broken, tmp_path / "broken.onnx")
    for given, out, message in (
        (source, source.parent, "is an input of this command"),
        (report.path, tmp_path / "out.onnx", "has no plain matrix"),
        (tmp_path / "broken.onnx", tmp_path / "out.onnx", "is not finite"),
    ):
        assert run(["quantize", str(given), "--out", str(out)]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out.onnx").exists()
