"""Files that version 0.1.0 saved still open, and give the results that were saved with them."""

from pathlib import Path

import torch
from torch.testing import assert_close

from mhc_export import nn as mhc
from mhc_export.model_loader import load

STORED = Path(__file__).parent / "stored"


def saved():
    return torch.load(STORED / "modules.pt", weights_only=False)


def test_a_pickle_of_every_module_opens_in_torch_and_in_our_reader():
    content = saved()
    assert_close(content["model"](content["example_inputs"]), content["output"])
    loaded = load(STORED / "modules.pt")
    assert_close(loaded.run(*loaded.example)[0], content["output"])


def test_a_grown_folder_opens():
    model = mhc.load_grown(STORED / "grown")
    assert_close(model(torch.tensor([[1, 5, 8]])).logits, saved()["grown_logits"])
