import pytest
import torch
import transformers

from mhc_export.checkpoint.deferred import Deferred
from mhc_export.errors import InputError
from mhc_export.model_loader import load
from mhc_export.options import LoadOptions
from mhc_export.spec import DType
from testkit import tiny_hf
from tests.hf.folders import edit_config, edit_weights, saved

EXPERT = "model.layers.0.ffn.experts.1.w1.weight"


@pytest.fixture(scope="module")
def model():
    return tiny_hf.deepseek_v4()


@pytest.fixture
def folder(model, tmp_path):
    return saved(model, tmp_path / "model")


def assert_same_logits(loaded, model):
    inputs = tiny_hf.tokens(3, 21, padding="left")
    assert loaded.input_names == ("input_ids", "attention_mask")
    with torch.no_grad():
        expected = model(*inputs).logits
    torch.testing.assert_close(loaded.run(*inputs)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", tiny_hf.FAMILIES)
def test_a_sharded_folder_is_the_model_that_was_saved(family, tmp_path):
    model = tiny_hf.FAMILIES[family]()
    assert_same_logits(load(saved(model, tmp_path, max_shard_size="40KB")), model)


def test_weights_stay_in_their_file(folder):
    module = load(folder).module
    maps = [line.split() for line in open("/proc/self/maps") if str(folder) in line]  # noqa: PTH123, SIM115
    spans = [range(*(int(end, 16) for end in fields[0].split("-"))) for fields in maps]
    assert isinstance(module.model.layers[0].mlp.experts.gate_up_proj, Deferred)
    for name, weight in module.state_dict().items():
        for part in getattr(weight, "parts", [weight]):
            assert any(part.data_ptr() in span for span in spans), name


def test_a_state_dict_with_a_config_beside_it(model, tmp_path):
    model.config.save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=None)
    state = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"step": 3, "model": state}, tmp_path / "last.pt")
    assert_same_logits(load(tmp_path / "last.pt"), model)


@pytest.mark.parametrize("family", tiny_hf.FAMILIES)
def test_a_pickled_model(family, tmp_path):
    model = tiny_hf.FAMILIES[family]()
    torch.save(model, tmp_path / "model.pt")
    assert_same_logits(load(tmp_path / "model.pt"), model)


def test_a_model_with_no_head_gives_hidden_states(model, tmp_path):
    folder = saved(model.model, tmp_path)
    for architectures in (["DeepseekV4Model"], None):
        edit_config(folder, architectures=architectures)
        loaded = load(folder)
        assert list(loaded.forward(*loaded.example)) == ["last_hidden_state"]


def test_the_users_inputs_are_kept(model):
    input_ids, _ = tiny_hf.tokens(1, 6)
    loaded = load(model, input_ids.int())
    assert loaded.input_names == ("input_ids",)
    assert loaded.sample({"seq": 9})[0].dtype is torch.int32
    assert torch.equal(loaded.run(input_ids)[0], model(input_ids).logits)


@pytest.mark.parametrize("family", tiny_hf.FAMILIES)
@pytest.mark.parametrize("source", ["folder", "memory"])
def test_conversion_to_bf16_leaves_mhc_weights_exact(family, source, tmp_path):
    model = tiny_hf.FAMILIES[family]()
    given = saved(model, tmp_path) if source == "folder" else model
    loaded = load(given, options=LoadOptions(dtype=DType.BF16))
    before, after = model.state_dict(), loaded.module.state_dict()
    assert {tensor.dtype for tensor in model.parameters()} == {torch.float32}
    assert loaded.module.get_input_embeddings().weight.dtype is torch.bfloat16
    assert all(torch.equal(after[name], before[name]) for name in before if "hc" in name)
    assert loaded.run(*loaded.example)[0].isfinite().all()


def test_a_bf16_folder_keeps_its_dtype(tmp_path):
    loaded = load(saved(tiny_hf.deepseek_v4(dtype=torch.bfloat16), tmp_path))
    assert loaded.run(*loaded.example)[0].dtype is torch.bfloat16


def test_code_and_kernels_that_a_config_names_are_not_used(model, folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    remote = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(folder, auto_map=remote, attn_implementation="own/kernel")
    assert_same_logits(load(folder), model)
    edit_config(folder, model_type="own")
    with pytest.raises(InputError, match=r"no model_type 'own'.*never run"):
        load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.1.hc_ffn_fn": None}, "lacks model.layers.1.ffn_hc.fn"),
        ({"surplus": torch.ones(2)}, "unexpected surplus"),
        ({"model.layers.0.hc_attn_base": torch.ones(5)}, r"attn_hc.base as \[5\], not \[24\]"),
        ({EXPERT: None}, "a layer's experts"),
        ({EXPERT: None, EXPERT.replace("w1", "w3"): None}, r"gate_up_proj as \[3, 32, 32\]"),
        ({EXPERT: torch.ones(16, 32).to(torch.float8_e4m3fn)}, "quantised.*--only-mhc"),
    ],
)
def test_wrong_weights_are_named(folder, changes, message, capfd):
    edit_weights(folder, changes)
    capfd.readouterr()
    with pytest.raises(InputError, match=message) as error:
        load(folder)
    assert str(error.value).startswith(str(folder))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": None}, "config.json: has no model_type"),
        ({"hidden_size": "wide"}, "config.json: does not describe a valid model.*hidden_size"),
        ({"hidden_act": "unheard"}, "config.json: does not describe a valid model.*unheard"),
        ({"dtype": "int4x"}, "config.json: does not describe a valid model.*int4x"),
        ({"vocab_size": 1 << 32}, "numbers, but DeepseekV4ForCausalLM has"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised.*--only-mhc"),
    ],
)
def test_a_wrong_config_is_named(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(InputError, match=message):
        load(folder)


def test_a_missing_shard_is_named(model, tmp_path):
    shard = sorted(saved(model, tmp_path, max_shard_size="60KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(InputError, match=f"missing: {shard.name}"):
        load(tmp_path)


def test_a_model_that_takes_no_tokens_asks_for_inputs():
    config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    with pytest.raises(InputError, match=r"pixel_values.*--sample-inputs"):
        load(transformers.ViTModel(config))


@pytest.mark.parametrize(
    ("kind", "settings", "longest"),
    [
        ("gpt2", {}, 40),
        ("opt", {"ffn_dim": 8, "word_embed_proj_dim": 32}, 40),  # its table has two rows more
        ("gptj", {"rotary_dim": 4}, 40),  # its table is a buffer
        ("roberta", {"pad_token_id": 1}, 38),
        ("llama", {}, None),
    ],
)
def test_a_table_of_positions_limits_the_length(kind, settings, longest):
    model = tiny_hf.decoder(kind, 1, max_position_embeddings=40, **settings)
    assert load(model).ranges["seq"] == (1, longest)
