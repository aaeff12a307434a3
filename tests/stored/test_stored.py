"""Stored files keep their meaning. Each .npz holds a file's inputs, and PyTorch's own results.

- mhc_v1: the named ops.
- generated_v1: gate programs of format 1.
- diagonal_v2: gate programs of format 2, and a contract of sizes with relations.
- target_cpu_v1: `--target cpu`, with the ops of `mhc.linear`, a cache, and the file's records.
- cache_v1: `--kv-cache` of `small_llama`, from before the contract of sizes.
- experts_*_v1: the three forms of experts, which tests/tensorrt/test_rewrite.py reads.
"""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers

import mhc_export
from mhc_export.onnx import batch_record, linear_ops, nodes, provenance, storage
from mhc_export.onnx.axes import InputAxes
from mhc_export.options import Range, Target
from mhc_export.runtimes import Backend, open_runner
from mhc_export.spec import DType


def stored(name):
    return Path(__file__).with_name(f"{name}.onnx")


@pytest.mark.parametrize("backend", [Backend.PORTABLE, Backend.CPU])
@pytest.mark.parametrize("name", ["mhc_v1", "generated_v1", "diagonal_v2", "target_cpu_v1"])
def test_a_file_gives_pytorchs_results(name, backend):
    arrays = dict(np.load(stored(name).with_suffix(".npz")))
    feeds = {given: arrays.pop(given) for given in InputAxes(storage.load(stored(name))).shapes}
    outputs = open_runner(stored(name), backend).run(feeds)
    assert outputs.keys() == arrays.keys()
    for output, expected in arrays.items():
        np.testing.assert_allclose(outputs[output], expected, rtol=0, atol=1e-5)


def small_llama():
    config = transformers.LlamaConfig(
        vocab_size=20,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model, draw = transformers.LlamaForCausalLM(config).eval(), np.random.RandomState(0)
    for _, weight in sorted(model.named_parameters()):
        weight.data = torch.tensor(draw.normal(0, 0.3, weight.shape), dtype=torch.float32)
    return model


def test_an_earlier_cache_still_verifies():
    report = mhc_export.verify(small_llama(), stored("cache_v1"))
    assert report.passed and any("earlier release" in note for note in report.notes)


def test_a_program_of_format_2_is_read_as_diagonal():
    first = next(nodes.mhc_nodes(storage.load(stored("diagonal_v2"))))
    assert nodes.spec_of(first).op.program.diagonal


def test_a_contract_and_its_guards_allow_the_same_sizes():
    """The model takes an even length of up to 64."""
    contract = InputAxes(storage.load(stored("diagonal_v2"))).contract
    assert contract.ranges == {"batch": Range(1), "seq": Range(2, 64)}
    session = onnxruntime.InferenceSession(
        stored("diagonal_v2"), providers=["CPUExecutionProvider"]
    )
    for seq in range(1, 68):
        valid, feeds = seq % 2 == 0 and seq <= 64, {"x": np.ones((1, seq, 8), np.float32)}
        assert contract.allows({"batch": 1, "seq": seq}) == valid
        if valid:
            session.run(None, feeds)
        else:
            with pytest.raises(Exception, match="this file needs"):
                session.run(None, feeds)


def test_the_records_of_a_file_for_the_cpu_are_read():
    model = storage.load(stored("target_cpu_v1"))
    ops = {node.op_type for node in linear_ops.linear_nodes(model)}
    assert ops == {"MxFp8Linear", "MxFp4Experts"}
    assert provenance.target_of(model) is Target.CPU
    assert provenance.read(model) == {"dtype": DType.FP32, "kv_cache": True}
    assert batch_record.is_proven(model)
    assert InputAxes(model).contract.refusal({"seq": 3, "total": 2}) == "total >= seq"
