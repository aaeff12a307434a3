"""A small config that would take gigabytes is refused before it does."""

import json
import resource

import pytest
import torch
from safetensors.torch import save_file

from mhc_export.errors import InputError
from mhc_export.hf import config_limits
from mhc_export.model_loader import load
from testkit import tiny_hf
from tests.hf.folders import edit_config, saved

HUGE = 10**9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "bert", "num_labels": HUGE}, "num_labels is 1000000000, above the limit"),
        ({"model_type": "gpt2", "n_layer": HUGE}, "n_layer is"),
        ({"model_type": "swin", "depths": [2, HUGE]}, "depths is"),
        ({"model_type": "glm5_next", "text_config": {"index_topk": HUGE}}, "index_topk is"),
        ({"model_type": "gpt_neo", "attention_types": [[["global"], HUGE]]}, "attention_types is"),
        # No single count is too large here.
        ({"model_type": "switch_transformers", "num_experts": 60000}, "over 4,096 modules"),
        ({"model_type": "llama", "vocab_size": HUGE}, "numbers, but Llama"),
    ],
)
def test_counts(settings, message, tmp_path, monkeypatch):
    monkeypatch.setattr(config_limits, "_MODULES", 4096)
    monkeypatch.delattr(resource, "setrlimit")  # a limit would bind the caller's other threads
    (tmp_path / "config.json").write_text(json.dumps(settings))
    save_file({"weight": torch.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message) as error:
        load(tmp_path)
    assert str(error.value).startswith(str(tmp_path))


def test_a_table_that_no_checkpoint_holds(tmp_path):
    folder = saved(tiny_hf.decoder("gptj", rotary_dim=4), tmp_path)
    edit_config(folder, n_positions=HUGE)
    with pytest.raises(InputError, match=r"MiB of buffers, such as .*embed_positions"):
        load(folder)
