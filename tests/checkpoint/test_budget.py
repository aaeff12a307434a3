"""Small files that stand for gigabytes are refused at once, and damage never crashes a reader."""

import collections
import contextlib
import functools
import io
import json
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mhc_export.errors import InputError
from mhc_export.model_loader import load
from mhc_export.options import LoadOptions
from tests.checkpoint.test_pickles import Call

HUGE = range(10**9)
X = torch.ones(2, 3)


def doubled(value, times, pair=lambda value: (value, value)):
    return functools.reduce(lambda value, _: pair(value), range(times), value)


def repeated(count=10**9):
    return torch.zeros(1).expand(count)


def with_weight(weight):
    model = nn.Linear(3, 3)
    model.weight = nn.Parameter(weight)
    return model


def holding_itself():
    model = nn.Linear(3, 3)
    model.inner = model
    return model


def copies():
    items = list(range(5000))
    return [Call(list, items) for _ in range(5000)]


BOMBS = {
    "list": (lambda: Call(list, HUGE), "items more than it holds"),
    "pairs": (lambda: Call(dict, [HUGE]), "items more than it holds"),
    "counter": (lambda: Call(collections.Counter, HUGE), "items more than it holds"),
    "rows": (lambda: Call(list, repeated(10**7)), "items more than it holds"),
    "copies": (copies, "items more than it holds"),
    "hash": (lambda: Call(set, [doubled(0, 30)]), "items more than it holds"),
    "bytes": (lambda: Call(bytes, 10**10), "to call bytes"),
    "text": (lambda: Call(str, Call(slice, 1, 2)), "to call str"),
    "weight": (lambda: with_weight(repeated()), "far larger than the file"),
    "weights": (lambda: [repeated(10**7) for _ in range(100)], "far larger than the file"),
    "layers": (lambda: doubled(nn.ReLU(), 40, lambda m: nn.Sequential(m, m)), "layers"),
    "cycle": (holding_itself, "holds itself"),
    "nesting": (lambda: doubled(0, 4, lambda value: [value] * 1000), "no model"),
    "example": (lambda: {"model": nn.ReLU(), "example_inputs": doubled(X, 30)}, "items"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_pickle_that_unfolds_into_gigabytes_is_refused(name, tmp_path):
    make, message = BOMBS[name]
    torch.save(make(), tmp_path / "model.pt")
    assert (tmp_path / "model.pt").stat().st_size < 100_000
    with pytest.raises(InputError, match=rf"model\.pt: .*{message}"):
        load(tmp_path / "model.pt")


def write_archive(path, records):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in records.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    "program",
    [
        b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.",  # a key whose hash would overflow the stack
        b"\x80\x02})" + b"2\x86" * 30 + b"Ns.",  # a key of 2³⁰ parts
        b"\x80\x05\x96" + (1 << 40).to_bytes(8, "little") + b".",
    ],
    ids=["deep", "wide", "bytearray"],
)
def test_instructions_that_would_take_for_ever_are_refused(program, tmp_path):
    records = {"model/data.pkl": program, "model/version": "3"}
    with pytest.raises(InputError, match=r"nested over|items more|does not write"):
        load(write_archive(tmp_path / "model.pt", records))


def test_expanded_tensors_of_usual_sizes_are_read(tmp_path):
    model = nn.Linear(3, 3)
    model.register_buffer("mask", torch.ones(512, 512, dtype=torch.bool).expand(4, 12, -1, -1))
    model.steps = HUGE
    torch.save(model, tmp_path / "model.pt")
    assert load(tmp_path / "model.pt", X).module.mask.shape == (4, 12, 512, 512)


def test_a_saved_program_with_a_repeated_weight_is_refused(tmp_path):
    torch.export.save(torch.export.export(nn.Linear(3, 7), (X,)), tmp_path / "model.pt2")
    with zipfile.ZipFile(tmp_path / "model.pt2") as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    (config,) = (name for name in records if name.endswith("weights_config.json"))
    content = json.loads(records[config])
    content["config"]["bias"]["tensor_meta"] |= {
        "sizes": [{"as_int": 10**9}],
        "strides": [{"as_int": 0}],
    }
    records[config] = json.dumps(content)
    with pytest.raises(InputError, match="far larger than the file"):
        load(write_archive(tmp_path / "model.pt2", records))


def test_compressed_sample_inputs_are_measured_before_they_are_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("mhc_export.checkpoint.sources.MAX_REPEATED_BYTES", 1 << 20)
    np.savez_compressed(tmp_path / "x.npz", np.zeros(1 << 20))
    with pytest.raises(InputError, match="unpacks to over 1 MiB"):
        load(nn.ReLU(), options=LoadOptions(sample_inputs=tmp_path / "x.npz"))


@settings(max_examples=150)
@given(changes=st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.binary(max_size=2))))
def test_a_damaged_pickle_is_read_or_refused(changes, tmp_path):
    saved = io.BytesIO()
    torch.save({"model": nn.Sequential(nn.Linear(3, 3)), "step": (1, "a")}, saved)
    with zipfile.ZipFile(saved) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    data = bytearray(records["archive/data.pkl"])
    for place, new in changes[:3]:
        start = int(place * len(data))
        data[start : start + 1] = new
    path = write_archive(tmp_path / "model.pt", records | {"archive/data.pkl": bytes(data)})
    with contextlib.suppress(InputError):
        assert isinstance(load(path, X).module, nn.Module)
