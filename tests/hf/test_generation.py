"""`--kv-cache`: examples/generate.py with our kernels, against transformers' own generation."""

from itertools import islice

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from onnxruntime.capi import onnxruntime_pybind11_state as failures

from examples import generate
from mhc_export import export, kernels
from mhc_export.errors import InputError
from mhc_export.loading import load
from mhc_export.options import LoadOptions
from testkit import tiny_hf
from tests.hf.folders import saved

STEPS = 3 * tiny_hf.WINDOW
CACHED = LoadOptions(kv_cache=True)


@pytest.fixture(scope="module", params=["deepseek_v4", "hy_v4"])
def exported(request, tmp_path_factory):
    """The model, and the paths of its file and its library."""
    folder = tmp_path_factory.mktemp(request.param)
    model = tiny_hf.FAMILIES[request.param](hc_sinkhorn_iters=3)
    path = export(saved(model, folder / "model"), None, folder / "model.onnx", CACHED).path
    return model, str(path), str(kernels(path, out=folder / "kernels").library)


def greedy(model, input_ids, mask):
    result = model.generate(input_ids, attention_mask=mask, max_new_tokens=STEPS, do_sample=False)
    return result[:, -STEPS:].numpy()


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 3), (2, 8), (3, 12), (1, 19), (3, 37)])
def test_greedy_generation(exported, batch, length):
    model, *paths = exported
    input_ids, mask = tiny_hf.tokens(batch, length, seed=length, padding="left")
    steps = generate.generate(generate.open_session(*paths), input_ids.numpy(), mask.numpy())
    got = np.stack(list(islice(steps, STEPS)), axis=1)
    np.testing.assert_array_equal(got, greedy(model, input_ids, mask))


def test_a_cache_that_does_not_fit_the_mask_is_refused(exported):
    session = generate.open_session(*exported[1:])
    feeds = {"input_ids": np.zeros((1, 1), np.int64), "attention_mask": np.ones((1, 9), np.int64)}
    with pytest.raises((failures.Fail, failures.RuntimeException), match="Reshape"):
        session.run(None, feeds | generate.empty_cache(session, 1))


def test_the_example_prints_text(exported, tmp_path, monkeypatch, capsys):
    model, *paths = exported
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(tiny_hf.VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    arguments = [*paths, str(tmp_path), "w5 w7", "--max-new-tokens", str(STEPS)]
    monkeypatch.setattr("sys.argv", ["generate.py", *arguments])
    generate.main()
    (new,) = greedy(model, torch.tensor([[5, 7]]), torch.ones(1, 2, dtype=torch.int64))
    assert capsys.readouterr().out.split() == [f"w{token}" for token in (5, 7, *new)]


def test_other_models_are_told_to_export_without_it():
    with pytest.raises(InputError, match=r"--kv-cache takes .* not glm5_next"):
        load(tiny_hf.glm5_next(), options=CACHED)
