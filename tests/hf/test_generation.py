"""`--kv-cache`: files with our kernels, against transformers' own generation."""

from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from onnxruntime.capi import onnxruntime_pybind11_state as failures

from examples import generate
from mhc_export import OnnxDecoder, export, kernels
from mhc_export.errors import InputError
from mhc_export.model_loader import load
from mhc_export.options import LoadOptions
from testkit import raw_generation, tiny_hf
from tests.hf.folders import saved

STEPS = 3 * tiny_hf.WINDOW
CACHED = LoadOptions(kv_cache=True)
MODELS = {
    **{name: partial(build, hc_sinkhorn_iters=3) for name, build in tiny_hf.FAMILIES.items()},
    # Shared key heads, and a window that generation passes.
    "mistral": partial(tiny_hf.decoder, "mistral", sliding_window=tiny_hf.WINDOW),
    "gpt2": partial(tiny_hf.decoder, "gpt2", n_positions=70),
}


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    """Return the model, and the paths of its file and of its library, if it has mHC."""
    folder, model = tmp_path_factory.mktemp(request.param), MODELS[request.param]()
    options = replace(CACHED, last_logits=request.param in ("deepseek_v4", "gpt2"))
    report = export(saved(model, folder / "model"), None, folder / "model.onnx", options)
    assert report.independent_rows, report.mixing
    library = str(kernels(report.path, out=folder / "kernels").library) if report.sites else None
    return model, str(report.path), library


opened, session_of = lru_cache(1)(OnnxDecoder), lru_cache(1)(raw_generation.open_session)


def greedy(model, input_ids, mask):
    result = model.generate(input_ids, attention_mask=mask, max_new_tokens=STEPS, do_sample=False)
    return result[:, -STEPS:].numpy()


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 3), (2, 8), (3, 12), (1, 19), (3, 37)])
def test_greedy_generation(exported, batch, length):
    model, *paths = exported
    input_ids, mask = tiny_hf.tokens(batch, length, seed=length, padding="left")
    got = greedy(opened(*paths), input_ids, mask)
    np.testing.assert_array_equal(got, greedy(model, input_ids, mask))


def test_a_later_turn_of_a_batch_reuses_the_cache(exported):
    model, *paths = exported
    settings = {"max_new_tokens": 6, "do_sample": False}
    first, mask = tiny_hf.tokens(2, 9, padding="left")
    turn = opened(*paths).generate(
        first, attention_mask=mask, return_dict_in_generate=True, **settings
    )
    second, padded = tiny_hf.tokens(2, 7, seed=1, padding="left")
    ids = torch.cat((turn.sequences, second), 1)
    mask = torch.cat((mask, torch.ones(2, 6, dtype=torch.int64), padded), 1)
    got = opened(*paths).generate(ids, attention_mask=mask, cache=turn.cache, **settings)
    assert turn.cache.get_seq_length() == got.shape[1] - 1
    for row, real, new in zip(ids, mask, got[:, -6:], strict=True):
        assert model.generate(row[real > 0][None], **settings)[0, -6:].tolist() == new.tolist()


@pytest.mark.parametrize(
    "settings", [{"do_sample": True, "top_p": 0.9}, {"num_beams": 3}, {"use_cache": False}], ids=str
)
def test_other_ways_to_generate_give_transformers_tokens(exported, settings):
    model, *paths = exported
    input_ids, mask = tiny_hf.tokens(2, 6, padding="left")
    results = []
    for each in (model, opened(*paths)):
        torch.manual_seed(0)
        results.append(each.generate(input_ids, attention_mask=mask, max_new_tokens=4, **settings))
    assert results[0].tolist() == results[1].tolist()


@pytest.mark.parametrize("seed", range(3))
def test_padding_anywhere_leaves_each_row_as_it_is_alone(exported, seed):
    model, *paths = exported
    session, turns = session_of(*paths), (5, 1, 12, 1, 1, 9, 3)
    input_ids, _ = tiny_hf.tokens(3, sum(turns), seed=seed)
    mask = (torch.rand(input_ids.shape, generator=torch.Generator().manual_seed(seed)) < 0.7).long()
    mask[0, 5:17], mask[:, -1] = 0, 1  # a hole that is longer than the window
    with torch.no_grad():
        alone = [
            model(ids[real > 0][None]).logits[0] for ids, real in zip(input_ids, mask, strict=True)
        ]
    cache, end = raw_generation.empty_cache(session, 3), 0
    for ids in input_ids.split(turns, 1):
        end += ids.shape[1]
        feeds = {"input_ids": ids.numpy(), "attention_mask": mask[:, :end].numpy()}
        logits, *present = session.run(None, feeds | cache)
        cache = dict(zip(cache, present, strict=True))
        places = torch.arange(end - logits.shape[1], end)
        for got, real, expected in zip(torch.from_numpy(logits), mask, alone, strict=True):
            kept = real[places] > 0
            wanted = expected[real.cumsum(0)[places[kept]] - 1]
            torch.testing.assert_close(got[kept], wanted, atol=2e-4, rtol=0)


def test_a_cache_that_does_not_fit_the_mask_is_refused(exported):
    session = session_of(*exported[1:])
    feeds = {"input_ids": np.zeros((1, 1), np.int64), "attention_mask": np.ones((1, 9), np.int64)}
    with pytest.raises((failures.Fail, failures.RuntimeException), match="Reshape"):
        session.run(None, feeds | raw_generation.empty_cache(session, 1))


def test_the_example_prints_text(exported, tmp_path, monkeypatch, capsys):
    model, *paths = exported
    tiny_hf.save_tokenizer(tmp_path)
    arguments = [
        paths[0],
        paths[1] or "none",
        str(tmp_path),
        "w5 w7",
        "--max-new-tokens",
        str(STEPS),
    ]
    monkeypatch.setattr("sys.argv", ["generate.py", *arguments])
    generate.main()
    (new,) = greedy(model, torch.tensor([[5, 7]]), torch.ones(1, 2, dtype=torch.int64))
    assert capsys.readouterr().out.split() == [f"w{token}" for token in (5, 7, *new)]


def test_inputs_have_the_usual_names_and_logits_the_asked_length(exported):
    model, *paths = exported
    session = session_of(*paths)
    input_ids, mask = tiny_hf.tokens(2, 5)
    feeds = {"input_ids": input_ids.numpy(), "attention_mask": mask.numpy()}
    (logits,) = session.run(["logits"], feeds | raw_generation.empty_cache(session, 2))
    kept = 1 if model.config.model_type in ("deepseek_v4", "gpt2") else 5
    expected = model(input_ids, attention_mask=mask).logits[:, -kept:]
    torch.testing.assert_close(torch.from_numpy(logits), expected, atol=2e-4, rtol=0)
    assert "past_key_values.1.key" in [entry.name for entry in session.get_inputs()]


def test_a_file_with_no_cache_is_explained():
    with pytest.raises(InputError, match=r"mhc_v1\.onnx.*--kv-cache"):
        OnnxDecoder(Path(__file__).parents[1] / "stored" / "mhc_v1.onnx")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (tiny_hf.qwen4, "qwen4_text has indexed_attention layers"),
        (lambda: tiny_hf.deepseek_v4(sliding_window=10**9), "above the limit"),
        (
            lambda: transformers.T5ForConditionalGeneration(
                transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, num_layers=1)
            ),
            "has an encoder too",
        ),
    ],
)
def test_other_caches_are_refused(build, message):
    with pytest.raises(InputError, match=message):
        load(build(), options=CACHED)
