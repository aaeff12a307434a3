import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from mhc_export.checkpoint.state_dicts import read_state_dict
from mhc_export.errors import InputError
from mhc_export.model_loader import load
from mhc_export.options import LoadOptions
from tests.checkpoint.saved_models import IDS, Script, is_mapped

INDEX = "model.safetensors.index.json"


@pytest.fixture
def script(tmp_path):
    (tmp_path / "mein Modell ü").mkdir()
    return Script(tmp_path / "mein Modell ü")


@pytest.fixture
def model(script):
    return script.module.Net().eval()


def built(path, script, name="build"):
    return load(path, options=LoadOptions(factory=f"{script.path}:{name}"))


def assert_builds(path, script, model, name="build"):
    loaded = built(path, script, name)
    torch.testing.assert_close(loaded.run(IDS)[0], model(IDS))
    return loaded.module


def shards(folder, model, prefix=""):
    """One shard for each weight. safetensors holds only one of two tied weights."""
    places = {}
    for index, (name, weight) in enumerate(model.named_parameters()):
        places[prefix + name] = f"model-{index + 1:05}-of-00003.safetensors"
        save_file({prefix + name: weight.detach()}, folder / places[prefix + name])
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder / INDEX


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


def training_checkpoint(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    model(IDS).sum().backward()
    optimizer.step()
    return {
        "epoch": 3,
        "model_state_dict": prefixed(model.state_dict(), "_orig_mod.module."),
        "ema": {name: tensor * 2 for name, tensor in model.state_dict().items()},
        "optimizer": optimizer.state_dict(),
        "rng": np.random.get_state(),
        "version": torch.__version__,
    }


FORMS = {
    "bare": lambda model: model.state_dict(),
    "parallel": lambda model: nn.DataParallel(model).state_dict(),
    "trainer": lambda model: {"state_dict": prefixed(model.state_dict(), "net.model.")},
    "training": training_checkpoint,
    "whole": lambda model: model,
}


@pytest.mark.parametrize("form", FORMS)
def test_state_dicts_are_mapped_and_keep_their_ties(script, model, form):
    module = assert_builds(script.save(FORMS[form](model)), script, model)
    assert module.head.weight is module.embed.weight
    assert all(map(is_mapped, module.parameters()))


@pytest.mark.parametrize("given", [".", INDEX, "model-00002-of-00003.safetensors"])
def test_shards_by_folder_index_or_any_shard(script, model, given):
    folder = shards(script.path.parent, model, "module.").parent
    assert all(map(is_mapped, assert_builds(folder / given, script, model, "Net").parameters()))


def test_shards_with_nothing_to_keep_are_not_opened(tmp_path, model):
    index = shards(tmp_path, model)
    (tmp_path / "model-00001-of-00003.safetensors").unlink()
    assert list(read_state_dict(index, keep=lambda name: "bias" in name)) == ["linear.bias"]


def test_a_checkpoint_keeps_its_dtype(script, model):
    assert_builds(script.save(model.bfloat16().state_dict()), script, model)


def test_a_builder_that_reads_its_weights_is_built_in_memory(tmp_path, caplog):
    script = Script(tmp_path, "def moved():\n    return Net().to('cpu')")
    model = script.module.Net().eval()
    assert_builds(script.save(model.state_dict()), script, model, "moved")
    assert "built in memory" in caplog.text


def test_an_example_in_the_checkpoint_is_used(script, model):
    path = script.save({"model": model.state_dict(), "example_inputs": {"ids": IDS}})
    assert built(path, script).example[0].equal(IDS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear.bias": None}, "lacks linear.bias"),
        ({"extra": torch.ones(1)}, "has the unexpected extra"),
        ({"linear.bias": torch.ones(9)}, r"linear.bias with shape \[9\], but the model has \[8\]"),
        ({"head.weight": torch.ones(11, 8)}, "which the model ties"),
        ({"linear.bias": torch.ones(8).to(torch.float8_e4m3fn)}, "--only-mhc"),
    ],
)
def test_weights_that_do_not_fit(script, model, changes, message):
    state = {k: v for k, v in (model.state_dict() | changes).items() if v is not None}
    with pytest.raises(InputError, match=rf"model\.pt: .*{message}"):
        built(script.save(state), script)


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "has no 'absent'. Try --model .*:build"), ("squash", "takes no arguments")],
)
def test_bad_builders(script, model, name, message):
    with pytest.raises(InputError, match=message):
        built(script.save(model.state_dict()), script, name)


def test_a_bare_state_dict_is_told_what_to_add(script, model):
    with pytest.raises(InputError, match=r"is a state dict.*Add --model .*my_model.py:build"):
        load(script.save(model.state_dict()), options=LoadOptions(code=(script.path,)))


def test_two_unnamed_models_are_not_chosen_between(script, model):
    with pytest.raises(InputError, match="several models: teacher, student"):
        built(script.save(dict.fromkeys(("teacher", "student"), model.state_dict())), script)


SECOND = "model-00002-of-00003.safetensors"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SECOND, None, f"1 of 3 shards missing: {SECOND}"),
        (SECOND, lambda data: data[:-5], f"{SECOND}: is truncated"),
        (SECOND, lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (SECOND, lambda data: data.replace(b"linear", b"Linear"), "lacks linear.weight"),
        (INDEX, lambda data: data[:-2], "is not valid JSON"),
        (INDEX, lambda data: b"[" * 100_000, "is not valid JSON"),
        (INDEX, lambda data: b'{"weight_map": {"a": []}}', "no weight_map"),
        (INDEX, lambda data: data.replace(b'"model-', b'"../model-'), "outside its folder"),
        (INDEX, lambda data: data.replace(b'"model-', b'"/model-'), "outside its folder"),
    ],
)
def test_damaged_shards(script, model, file, damage, message):
    index = shards(script.path.parent, model)
    path = index.parent / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(InputError, match=message):
        built(index, script)


def compress(path):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in records.items():
            archive.writestr(name, content)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "is truncated"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
            "is a Git LFS",
        ),
        (lambda path: path.write_text("<html>"), "is not in a format"),
        (lambda path: path.write_bytes(pickle.dumps({})), "is a plain pickle"),
        (lambda path: torch.save([1, 2], path), "holds a list with no model"),
        (lambda path: torch.jit.script(nn.ReLU()).save(path), "is TorchScript.*torch.save"),
        (compress, "was compressed"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, damage, message):
    path = tmp_path / "model.pt"
    torch.save(nn.Linear(3, 3), path)
    damage(path)
    with pytest.raises(InputError, match=rf"^{path}: {message}"):
        load(path)


@given(data=st.data(), suffix=st.sampled_from(["pt", "safetensors"]))
def test_no_cut_file_is_read(tmp_path, data, suffix):
    path = tmp_path / f"weights.{suffix}"
    (torch.save if suffix == "pt" else save_file)({"w": torch.ones(40)}, path)
    content = path.read_bytes()
    path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(InputError, match=r"weights\."):
        read_state_dict(path)
