"""Checkpoints as training libraries leave them."""

import os
import pickle
import subprocess
import sys
import types
import typing

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed import checkpoint as dcp
from torch.optim.swa_utils import AveragedModel

from mhc_export.checkpoint.state_dicts import read_state_dict
from mhc_export.errors import InputError
from mhc_export.model_loader import load
from mhc_export.options import LoadOptions
from tests.checkpoint.saved_models import IDS, Script, is_mapped
from tests.checkpoint.test_pickles import Call
from tests.checkpoint.test_state_dicts import assert_builds, built, training_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

# Each rank holds some rows of one weight and some columns of another.
TWO_RANKS = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=2)
mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(301.0 * 303).view(301, 303)
state = {f"layer.{axis}": distribute_tensor(whole, mesh, [Shard(axis)]) for axis in (0, 1)}
dcp.save({"model": state | {"layer.whole": whole[0]}}, checkpoint_id=folder)
dist.barrier()
os._exit(0)  # gloo's threads sometimes abort the interpreter's shutdown
"""


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


@pytest.fixture
def model(script):
    return script.module.Net().eval()


@pytest.fixture
def folder(tmp_path, model):
    saved = training_checkpoint(model)
    del saved["rng"], saved["ema"]
    dcp.save({"app": saved}, checkpoint_id=tmp_path / "step 3")
    return tmp_path / "step 3"


@pytest.mark.parametrize("given", [".", ".metadata", "__0_0.distcp"])
def test_a_distributed_checkpoint_by_its_folder_or_a_file(script, model, folder, given):
    assert_builds(folder / given, script, model)


def test_the_pieces_of_several_ranks_are_joined(tmp_path):
    command = [sys.executable, "-c", TWO_RANKS, str(tmp_path / "saved")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank], env=environment) for rank in "01"]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    state, whole = read_state_dict(tmp_path / "saved"), torch.arange(301.0 * 303).view(301, 303)
    torch.testing.assert_close(state, {"layer.0": whole, "layer.1": whole, "layer.whole": whole[0]})
    assert is_mapped(state["layer.1"])
    (tmp_path / "saved/__1_0.distcp").unlink()
    with pytest.raises(InputError, match=r"__1_0\.distcp: is missing"):
        read_state_dict(tmp_path / "saved")


def with_index(change):
    def damage(data):
        index = pickle.loads(data)
        change(index, next(e for k, e in index.state_dict_metadata.items() if "embed" in k))
        return pickle.dumps(index)

    return damage


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("__0_0.distcp", lambda data: data[:1000], "is truncated"),
        (".metadata", lambda data: data[:-9], "cannot be read"),
        (".metadata", lambda data: pickle.dumps(Call(os.mkdir, "marker")), "asks to run code"),
        (".metadata", lambda data: data.replace(b"__0_0.d", b"../_0.d"), "outside the folder"),
        (".metadata", with_index(lambda _, entry: entry.chunks.clear()), "only a part of"),
        (".metadata", with_index(lambda _, e: setattr(e, "size", (10**6,) * 2)), "too short"),
    ],
)
def test_a_damaged_distributed_checkpoint(script, folder, file, damage, message, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(InputError, match=message):
        built(folder, script)
    assert not (folder / "marker").exists()


def test_an_averaged_model_gives_its_average(script, model):
    average = AveragedModel(script.module.Net())
    for part in (model, script.module.Net()):
        average.update_parameters(part)
    expected = average.module.eval()
    for saved in (average, average.state_dict(), {"swa_model": average.state_dict(), "step": 2}):
        assert_builds(script.save(saved), script, expected)
    whole = load(script.save(average), options=LoadOptions(code=(script.path,)))
    for loaded in (whole, load(average)):
        assert loaded.input_names == ("ids",)
        torch.testing.assert_close(loaded.run(IDS)[0], expected(IDS))


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize(
    "extras",
    [
        {"step": 7},
        {"global_step": torch.tensor(7), "best_loss": torch.tensor([0.5])},
        {"epoch": 1, "config": {"lr": 0.1}, "name": "run", "optimizer": {"m": torch.ones(2)}},
    ],
)
def test_what_stands_beside_the_weights_is_left_out(script, model, extras, prefix):
    path = script.save({prefix + k: v for k, v in model.state_dict().items()} | extras)
    assert_builds(path, script, model)
    assert read_state_dict(path).keys() == model.state_dict().keys()


def test_a_models_own_step_is_a_weight(tmp_path):
    extra = """
    def counted():
        net = Net()
        net.register_buffer("step", torch.zeros(()))
        return net
    """
    script = Script(tmp_path, extra)
    model = script.module.counted()
    model.step += 5
    assert built(script.save(model.state_dict()), script, "counted").module.step == 5


@pytest.fixture
def settings(monkeypatch):
    """Objects of a library that is not installed, with the parts that omegaconf's have."""
    library = types.ModuleType("absent_library")
    source = (
        "import enum\nclass Node: pass\nclass Table(dict): pass\nclass Items(list): pass\n"
        "class Kind(enum.Enum):\n    A = 1\ndef make(*_): raise AssertionError\n"
    )
    exec(source, vars(library))
    monkeypatch.setitem(sys.modules, library.__name__, library)
    node = library.Node()
    node.content = [library.Kind.A, library.Items([node]), Call(library.make, "x")]
    node.kinds = [typing.Any, typing.Dict[str, typing.List[int]]]  # noqa: UP006
    return library.Table(cfg=node)


def test_settings_of_an_unknown_class_are_not_built(script, model, settings):
    saved = {"state_dict": model.state_dict(), "hyper_parameters": settings, "epoch": 1}
    assert_builds(script.save(saved), script, model)


def test_an_unknown_class_that_matters_is_named(script, model, settings):
    state = model.state_dict()
    model.drop.settings = [settings["cfg"]]
    for saved in (
        {"model": model, "ema": state},
        {"model": type(settings)(state), "ema": state},
        state | {"linear.bias": settings["cfg"]},
    ):
        with pytest.raises(InputError, match=r"needs 'absent_library\."):
            load(script.save(saved), options=LoadOptions(code=(script.path,)))


def test_zero_3_placeholders_are_named(script, model, tmp_path):
    state = {k: torch.empty(0) if v.ndim > 1 else v for k, v in model.state_dict().items()}
    (tmp_path / "global_step9").mkdir()
    for rank in range(2):
        for name in ("zero_pp_rank_{}_mp_rank_00_model_states.pt", "bf16_{}_optim_states.pt"):
            script.save(
                {"module": state, "ds_version": "0.16"}, f"global_step9/{name.format(rank)}"
            )
    save_file(state, tmp_path / "model.safetensors")
    for path in ("global_step9", "model.safetensors"):
        with pytest.raises(InputError, match=r"placeholders for embed\.weight.*zero_to_fp32"):
            built(tmp_path / path, script)
