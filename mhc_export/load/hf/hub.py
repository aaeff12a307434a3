"""The files of a model on the Hugging Face hub. Only the config and the weights are fetched."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch
from huggingface_hub import HfFileSystem, errors, hf_hub_download
from torch import Tensor

from mhc_export.errors import InputError
from mhc_export.load.checkpoints import Keep
from mhc_export.load.checkpoints import _indexed_shards as indexed_shards
from mhc_export.load.failures import first_line

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def config_file(repository: str) -> Path:
    with _reaching():
        return Path(hf_hub_download(repository, "config.json"))


def weights_file(repository: str) -> Path:
    """Download the weights, and return their one file or their index."""
    with _reaching():
        for name in _WEIGHTS:
            if index := _optional(repository, f"{name}.index.json"):
                for shard in indexed_shards(index, lambda _: True):
                    hf_hub_download(repository, shard)
                return index
            if whole := _optional(repository, name):
                return whole
    raise InputError(f"has neither {' nor '.join(_WEIGHTS)}. Download it, and give the path.")


def some_weights(repository: str, keep: Keep) -> dict[str, Tensor]:
    """Fetch the bytes of just these tensors."""
    found: dict[str, Tensor] = {}
    with _reaching():
        index = _optional(repository, f"{_WEIGHTS[0]}.index.json")
        for shard in indexed_shards(index, keep) if index else _WEIGHTS[:1]:
            with HfFileSystem().open(f"{repository}/{shard}", cache_type="none") as file:
                found |= read_by_range(file, keep)
    return found


def read_by_range(file: BinaryIO, keep: Callable[[str], bool]) -> dict[str, Tensor]:
    """Tensors from a safetensors file that cannot be mapped, which its library needs."""
    length = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
    found = {}
    for name in filter(keep, header):
        start, end = header[name]["data_offsets"]
        file.seek(8 + length + start)
        data = torch.frombuffer(
            bytearray(file.read(end - start)), dtype=_DTYPES[header[name]["dtype"]]
        )
        found[name] = data.view(header[name]["shape"])
    return found


def _optional(repository: str, name: str) -> Path | None:
    try:
        return Path(hf_hub_download(repository, name))
    except errors.EntryNotFoundError:
        return None


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the network, the hub and the disk each have their own kinds
        raise InputError(
            f"is not a path here, and cannot be read from the Hugging Face hub: {first_line(error)}. "
            "Check the name and the connection; for a private model, run `hf auth login`."
        ) from error
