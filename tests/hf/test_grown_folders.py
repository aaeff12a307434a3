"""A grown transformers model is saved, opened again, and never opened as something else."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from examples.grow_pretrained import grow_and_tune
from mhc_export import InputError, LoadOptions
from mhc_export import nn as mhc
from mhc_export.diagnosis import verdict
from mhc_export.diagnosis.live import live_signals
from mhc_export.diagnosis.report import Snapshot
from mhc_export.model_loader import load

IDS = torch.tensor([[5, 1, 7, 30, 2, 9]])
SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"num_key_value_heads": 1, "intermediate_size": 24, "head_dim": 8}
FAMILIES = {
    "gpt2": ("transformer.h", SIZES),
    "llama": ("model.layers", DECODER | {"tie_word_embeddings": True}),
    "gemma2": ("model.layers", DECODER),
    "mixtral": ("model.layers", DECODER | {"num_local_experts": 3}),  # saved under other names
    "bloom": ("transformer.h", SIZES),  # its blocks return tuples
}


PIXELS = torch.linspace(-1, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8)
SMALL = SIZES | {"intermediate_size": 24}
IMAGES = SMALL | {"image_size": 8, "patch_size": 4}
SPEECH = {
    **{
        f"{side}_{key}": 2
        for side in ("encoder", "decoder")
        for key in ("layers", "attention_heads", "ffn_dim")
    },
    **{f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")},
    **{"vocab_size": 40, "d_model": 16, "num_mel_bins": 5, "max_source_positions": 6},
}
# Each with its class, its sizes, its lists of blocks, and a call. Most are saved under older names.
OTHERS = {
    "bert": ("BertForMaskedLM", SMALL, ["bert.encoder.layer"], {"input_ids": IDS}),
    "vit": ("ViTForImageClassification", IMAGES, ["vit.layers"], {"pixel_values": PIXELS}),
    "bare vit": ("ViTModel", IMAGES, ["layers"], {"pixel_values": PIXELS}),
    "dinov2": ("Dinov2Model", IMAGES, ["encoder.layer"], {"pixel_values": PIXELS}),
    "whisper": (
        "WhisperForConditionalGeneration",
        SPEECH,
        ["model.encoder.layers", "model.decoder.layers"],
        {"input_features": PIXELS.flatten()[:60].view(1, 5, 12), "decoder_input_ids": IDS},
    ),
}


def grown(family="llama", dtype=torch.float32):
    torch.manual_seed(0)
    stack, sizes = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **sizes)
    return trained(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), [stack])


def grown_other(family):
    torch.manual_seed(0)
    name, sizes, stacks, _ = OTHERS[family]
    architecture = getattr(transformers, name)
    return trained(architecture(architecture.config_class(**sizes)), stacks)


def trained(model, stacks):
    for stack in stacks:
        mhc.grow_mhc(model.get_submodule(stack), 3, 16, spread=0.5)
    for name, weight in model.named_parameters():
        if ".connection." in name or ".head." in name:
            weight.data += 0.3 * torch.randn_like(weight)  # as training would
    return model.eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_it_opens_through_load_grown_and_not_through_from_pretrained(family, tmp_path):
    model = grown(family)
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    again = mhc.load_grown(tmp_path)
    assert type(again) is type(model) and again.generation_config.max_new_tokens == 3
    assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert_close(again(IDS).logits, model(IDS).logits)
    assert all(weight.requires_grad for weight in again.parameters())
    for opener in (transformers.AutoModelForCausalLM, transformers.AutoModel, type(model)):
        with pytest.raises(RuntimeError, match="mismatched_sizes"):
            opener.from_pretrained(tmp_path)
    assert transformers.AutoConfig.from_pretrained(tmp_path).model_type == family


@pytest.mark.parametrize("family", OTHERS)
def test_encoders_vision_and_speech_models_open_again(family, tmp_path):
    model, given = grown_other(family), OTHERS[family][-1]
    for folder in (tmp_path / "first", tmp_path / "second"):  # a model that was opened saves too
        model.save_pretrained(folder)
        again = mhc.load_grown(folder)
        assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert_close(load(folder, given).run(*given.values())[0], model(**given)[0])
        with pytest.raises(RuntimeError, match="mismatched_sizes"):
            type(model).from_pretrained(folder)
        model = again


@pytest.mark.parametrize("example", [None, {"pixel_values": PIXELS}])
def test_input_describes_a_model_that_takes_no_tokens(example):
    options = LoadOptions(input_specs=("pixel_values:float32[images,3,8,8]",))
    assert load(grown_other("vit"), example, options).axes == (("images", 3, 8, 8),)


def test_a_speech_model_gets_tokens_for_its_decoder():
    options = LoadOptions(input_specs=("input_features:float32[batch,5,12]",))
    loaded = load(grown_other("whisper"), None, options)
    assert loaded.axes == (("batch", 5, 12), ("batch", "decoder_seq"))
    assert loaded.run(*loaded.sample({"batch": 1, "decoder_seq": 1}))[0].shape == (1, 1, 40)


def test_the_refusal_names_the_way(tmp_path, caplog, monkeypatch):
    grown().save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.utils.logging.get_logger("transformers"), "propagate", True)
    with pytest.raises(RuntimeError):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert "mhc_export.nn.load_grown" in caplog.text


def test_a_16_bit_model_keeps_its_mhc_in_fp32(tmp_path):
    model = grown(dtype=torch.bfloat16)
    model.save_pretrained(tmp_path)
    again = mhc.load_grown(tmp_path)
    assert again.dtype is torch.bfloat16
    assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_state_dicts_load_with_and_without_the_empty_entries(tmp_path):
    model = grown()
    bare = {name: tensor for name, tensor in model.state_dict().items() if tensor.numel()}
    assert len(bare) == len(model.state_dict()) - 2
    (tmp_path / "net.py").write_text("from tests.hf.test_grown_folders import grown")
    for state in (model.state_dict(), bare):
        copy.deepcopy(model).load_state_dict(state)
        torch.save(state, tmp_path / "weights.pt")
        options = LoadOptions(factory=f"{tmp_path / 'net.py'}:grown")
        loaded = load(tmp_path / "weights.pt", {"input_ids": IDS}, options)
        assert_close(loaded.run(IDS)[0], model(IDS).logits)


@pytest.mark.parametrize(
    ("dropped", "message"),
    [
        ("1.connection.base", r"misshapen are model\.layers\.1\.connection\.base"),
        ("1.block.mlp.up_proj", r"unexpected are model\.layers\.1\.mlp\.up_proj"),
        (".connection.", "was not grown"),
    ],
)
def test_a_missing_weight_is_named(dropped, message, tmp_path):
    grown().save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if dropped not in k}, file)
    with pytest.raises(InputError, match=message):
        mhc.load_grown(tmp_path)


@pytest.mark.parametrize("plain", [False, True])
def test_the_recipe_parts_the_streams_and_is_advised_where_it_was_left_out(plain):
    torch.manual_seed(0)
    sizes = DECODER | {"num_hidden_layers": 4, "initializer_range": 0.2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    grow_and_tune(model, torch.randint(40, (8, 6)), 20, plain)
    last = live_signals(model, IDS)[-1]
    assert last.cosine > 0.99 if plain else last.cosine < 0.7
    advice = " ".join(verdict.advice(Snapshot("", None, (last,)), "user", (), ()))
    assert ("spread=0.9" in advice) == plain
