"""The CPU's products with stored matrices, and its attention: each kernel, and whole models."""

import os
from unittest.mock import patch

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mhc_export import InputError, export
from mhc_export.checkpoint.deferred import Deferred, row_of
from mhc_export.checkpoint.packed import NumberFormat, Packed
from mhc_export.codegen import build
from mhc_export.codegen.libraries import plan_in
from mhc_export.codegen.plan import Plan
from mhc_export.onnx import linear_ops, storage
from mhc_export.onnx.builder import Builder
from mhc_export.onnx.linear_ops import Storage
from mhc_export.options import LoadOptions, Target
from mhc_export.spec import DType, Size
from mhc_export.targets import cpu_bodies, cpu_form
from testkit import tiny_hf
from testkit.matrices import (
    assert_attention,
    assert_product,
    attention_inputs,
    model_of,
    stack_of,
    weight,
)
from tests.hf.test_packed import dequantised, in_mxfp8, released
from tests.onnx.running import assert_close, first_output, session

FLOAT = ir.DataType.FLOAT
WAYS = [None, "baseline", "avx2", "avx512"]  # the portable body, then the widest kernels allowed
# Whole units and chunks, and sizes that cut them. Some blocks leave a smaller one at an edge.
DEPTHS = st.sampled_from([2, 30, 32, 96, 514, 1184])
BLOCKS = st.tuples(st.sampled_from([1, 4, 128]), st.sampled_from([2, 24, 32, 128]))
ROWS = st.one_of(st.integers(1, 9), st.sampled_from([97, 110]))
SIZES = st.tuples(st.integers(0, 1000), ROWS, st.integers(1, 37), DEPTHS, BLOCKS)


@pytest.fixture(scope="module")
def library():
    """It is also the library of the whole model below."""
    return build.library(Plan(Target.CPU, (Size(4, 64, DType.FP32),), linear=True))


def results(model, library, ways=WAYS, **feeds):
    for way in ways:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 2
        if way:
            options.register_custom_ops_library(str(library))
        with patch.dict(os.environ, MHC_CPU_ISA=way or ""):
            source = ir.to_proto(model).SerializeToString()
            opened = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        yield torch.from_numpy(opened.run(None, {n: t.numpy() for n, t in feeds.items()})[0])


def fitted(b, expected):
    b.nodes[-1].outputs[0].dtype = FLOAT
    cpu_form.fit(model := model_of(b.nodes))
    cpu_bodies.add_bodies(model)
    assert [node.op_type for node in linear_ops.linear_nodes(model)] == [expected]
    return model


def experts(stack, expected, by_output=1):
    b, owners = Builder("n"), ir.val("owners", ir.DataType.INT64)
    inputs = [ir.val("x", FLOAT), weight(stack), None, owners]
    b.node("ExpertLinear", inputs, 1, "mhc_hf", transpose=by_output)
    return fitted(b, expected)


@pytest.mark.parametrize("kind", Storage)
@settings(max_examples=settings().max_examples // 5 + 1)
@given(SIZES, st.integers(1, 5))
def test_experts_in_each_storage(library, kind, sizes, count):
    seed, rows, outputs, depth, block = sizes
    torch.manual_seed(seed)
    stack, numbers = stack_of(kind, count, outputs, depth, block, halves=2)
    turned = not kind.is_packed and seed % 2
    model = experts(stack.mT.contiguous() if turned else stack, f"{kind}Experts", int(not turned))
    x, owners = torch.randn(rows, depth), torch.randint(count, (rows,))
    for result in results(model, library, x=x, owners=owners):
        assert_product(result, x, numbers[owners])


@given(st.sampled_from(list(Storage)[1:]), SIZES, st.sampled_from(["MatMul", "Gemm", "groups"]))
def test_each_form_of_linear_layer(library, kind, sizes, form):
    seed, rows, outputs, depth, block = sizes
    torch.manual_seed(seed)
    groups = 3 if form == "groups" else 1
    outputs *= block[0] if groups > 1 and block[0] < 128 else 1
    block = (1, block[1]) if groups > 1 and block[0] == 128 else block
    stack, numbers = stack_of(kind, 1, groups * outputs, depth, block)
    b, matrix = Builder("n"), weight(row_of(stack, 0))
    x = torch.randn((rows, depth) if form == "Gemm" else (groups, rows, depth))
    given = ir.val("x", FLOAT, list(x.shape))
    if form == "groups":
        bands = b.Reshape(matrix, b.ints(groups, outputs, depth))
        bands.shape = ir.Shape([groups, outputs, depth])
        b.MatMul(given, b.Transpose(bands, perm=[0, 2, 1]))
    elif form == "Gemm":
        b.Gemm(given, matrix, transB=1)
    else:
        b.MatMul(given, b.Transpose(matrix, perm=[1, 0]))
    model = fitted(b, f"{kind}{'Experts' if groups > 1 else 'Linear'}")
    matrices = numbers.view(groups, outputs, depth).repeat_interleave(rows, 0)
    for result in results(model, library, x=x):
        assert result.shape == (*x.shape[:-1], outputs)
        assert_product(result.view(-1, outputs), x.view(-1, depth), matrices)


def every_fp8(nan):
    codes = torch.arange(256, dtype=torch.uint8)
    codes = torch.where(codes % 128 == 127, nan, codes).to(torch.uint8).view(8, 32)
    matrix = Packed(NumberFormat.E4M3, codes, torch.ones(1, 1), (8, 32))
    return experts(Deferred([matrix] * 32, (32, 8, 32), torch.float32, True), "Fp8Experts"), codes


def test_every_fp8_code_is_exact_and_nan_is_refused(library):
    model, codes = every_fp8(nan=0)
    expected = torch.from_numpy(codes.numpy().view(ml_dtypes.float8_e4m3fn).astype(np.float32)).T
    rows = torch.arange(32)
    for owners in (rows, rows // 4, rows * 0):  # each count of rows to a matrix has its own routine
        for result in results(model, library, x=torch.eye(32), owners=owners):
            assert torch.equal(result, expected)
    with pytest.raises(InputError, match="w holds NaN"):
        every_fp8(nan=255)


@pytest.mark.parametrize(
    ("depth", "owners", "message"),
    [
        (32, [32], "does not have"),
        (32, [-1], "does not have"),
        (31, [0], "last axis"),
        (32, [0, 0], "one owner"),
    ],
)
def test_wrong_inputs_are_refused(library, depth, owners, message):
    feeds = {"x": torch.ones(1, depth), "owners": torch.tensor(owners)}
    with pytest.raises(Exception, match=message):
        next(results(every_fp8(nan=0)[0], library, ["avx2"], **feeds))


def test_a_tied_embedding_that_was_widened_is_stored_once_in_16_bits(library):
    table, b = torch.randn(300, 256).bfloat16().float(), Builder("n")
    shared, ids = weight(table), torch.tensor([3, 299])
    rows = b.Gather(shared, ir.val("ids", ir.DataType.INT64))
    rows.dtype = FLOAT
    b.Gemm(rows, shared, transB=1)
    model = fitted(b, "Bf16Linear")
    assert storage.weight_bytes(model) == table.nbytes // 2
    assert plan_in(model, Target.CPU).linear  # it needs a library, though it has no mHC
    for result in results(model, library, ids=ids):
        assert_product(result, table[ids], table.expand(2, -1, -1))


def test_a_packed_model_keeps_its_bytes_and_computes_what_transformers_does(library, tmp_path):
    folder, options = released(tmp_path / "model"), LoadOptions(dtype="fp32")
    report = export(folder, None, tmp_path / "m.onnx", options, check=False, target="cpu")
    ops = {node.op_type for node in storage.load(report.path).graph}
    assert {"MxFp8Linear", "MxFp8Experts", "MxFp4Experts"} <= ops and "Scan" not in ops
    assert "SharedKeyAttention" in ops and "Softmax" not in ops
    model, inputs = dequantised(folder, torch.float32), tiny_hf.tokens(2, 23, padding="left")
    for kernels in (report.library, None):
        assert_close(first_output(session(report.path, kernels), *inputs), model(*inputs).logits)


def test_a_decoder_with_a_cache_passes_its_check_with_fused_attention(library, tmp_path):
    folder = released(tmp_path / "model", layer_types=["compressed_sparse_attention"])
    report = export(folder, None, tmp_path / "m.onnx", LoadOptions(kv_cache=True), target="cpu")
    assert report.whole.passed and (report.fused.attention, report.fused.unfused) == (1, None)


def test_mxfp8_keeps_its_bytes_too(library, tmp_path):
    model = in_mxfp8(tmp_path / "model", {"quant_method": "mxfp8"}, h=64)
    report = export(tmp_path / "model", None, tmp_path / "m.onnx", check=False, target="cpu")
    ops = {node.op_type for node in storage.load(report.path).graph}
    assert {"MxFp8Linear", "MxFp8Experts"} <= ops and "Scan" not in ops
    inputs = tiny_hf.tokens(2, 11)
    assert_close(first_output(session(report.path, report.library), *inputs), model(*inputs).logits)


def attention():
    b, names = Builder("n"), ("queries", "keys", "mask", "bias")
    inputs = [ir.val(name, FLOAT) for name in names]
    b.node("SharedKeyAttention", inputs, 1, linear_ops.LINEAR_DOMAIN)[0].dtype = FLOAT
    cpu_bodies.add_bodies(model := model_of(b.nodes))
    return model


def assert_attends(library, feeds):
    for result in results(attention(), library, **feeds):
        assert_attention(result, **feeds)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1, 16), (2, 5, 7, 131, 80), (1, 70, 1, 300, 64), (3, 67, 4, 18, 16)]
)
@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo().min, -20.0])
def test_attention_with_shared_keys(library, sizes, hidden):
    torch.manual_seed(0)
    assert_attends(library, attention_inputs(*sizes, hidden))


def test_attention_skips_only_keys_that_get_no_weight(library):
    torch.manual_seed(0)
    feeds = attention_inputs(1, 3, 5, 140, 16, hidden=torch.finfo().min)
    mask = feeds["mask"][0, 0]
    feeds["bias"][1, 0, -1] = -torch.inf  # the last token now has only hidden keys for this head
    mask[0], mask[1, :130], mask[2, 7] = -torch.inf, -torch.inf, torch.nan
    assert_attends(library, feeds)


def test_attention_takes_no_tokens_and_refuses_wrong_shapes(library):
    feeds = attention_inputs(2, 3, 0, 4, 16)
    assert next(results(attention(), library, ["avx2"], **feeds)).shape == (2, 0, 3, 16)
    feeds = attention_inputs(2, 3, 5, 4, 16)
    wrong = [feeds | {name: tensor[:1]} for name, tensor in feeds.items()]
    for each in (*wrong, attention_inputs(2, 3, 5, 4, 8)):
        with pytest.raises(Exception, match="do not fit together"):
            next(results(attention(), library, ["avx2"], **each))
