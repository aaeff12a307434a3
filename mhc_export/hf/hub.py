"""Fetches a model's files from the Hugging Face hub, and only those that are needed."""

import glob
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

import safetensors.torch
from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_url
from huggingface_hub.utils import TensorInfo, build_hf_headers, hf_raise_for_status
from torch import Tensor

from mhc_export.checkpoint.state_dicts import Keep, indexed_shards, read_state_dict
from mhc_export.errors import InputError
from mhc_export.failures import first_line

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_MAX_RANGE_BYTES = 1 << 28  # the largest mHC tensor that is fetched
_CONNECTIONS = 16


class Repository:
    """One commit of a model: the newest at the time that its config is fetched."""

    def __init__(self, name: str) -> None:
        self.api = HfApi()
        with _reaching("is not a path here, and cannot be read from the Hugging Face hub"):
            self.config_file = Path(self.api.hf_hub_download(name, "config.json"))
        self.name, self.commit = name, self.config_file.parent.name

    def weights_file(self) -> Path:
        """Download the weights, and return their one file or their index."""
        with _reaching("its weights cannot be downloaded"):
            for name in _WEIGHTS:
                if index := self._optional(f"{name}.index.json"):
                    shards = [glob.escape(shard) for shard in indexed_shards(index, lambda _: True)]
                    self.api.snapshot_download(
                        self.name, revision=self.commit, allow_patterns=shards
                    )
                    return index
                if whole := self._optional(name):
                    return whole
        raise InputError(
            f"neither {' nor '.join(_WEIGHTS)} could be downloaded. "
            "Fetch the weights yourself, and give their path."
        )

    def files(self, names: Iterable[str]) -> list[Path]:
        """Download those of these files that the model has."""
        with _reaching("its tokenizer and settings cannot be downloaded"):
            return [file for name in names if (file := self._optional(name))]

    def some_weights(self, keep: Keep) -> dict[str, Tensor]:
        """Fetch the bytes of just these tensors, unless their files were downloaded before."""
        folder = self.config_file.parent
        with _reaching("its mHC weights cannot be downloaded"):
            index = self._optional(f"{_WEIGHTS[0]}.index.json")
            shards = list(indexed_shards(index, keep) if index else _WEIGHTS[:1])
            if all((folder / shard).exists() for shard in shards):
                return read_state_dict(index or folder / _WEIGHTS[0], keep=keep)
            pool = ThreadPoolExecutor(_CONNECTIONS)
            try:
                wanted = [
                    (shard, start, name, entry)
                    for shard, (start, header) in zip(
                        shards, pool.map(self._header, shards), strict=True
                    )
                    for name, entry in header.items()
                    if keep(name)
                ]
                return dict(pool.map(lambda place: self._tensor(*place), wanted))
            finally:
                pool.shutdown(cancel_futures=True)

    def _optional(self, file: str) -> Path | None:
        try:
            return Path(self.api.hf_hub_download(self.name, file, revision=self.commit))
        except errors.EntryNotFoundError:
            return None

    def _header(self, shard: str) -> tuple[int, dict[str, TensorInfo]]:
        """Return where the data of a safetensors file starts, and the table of its tensors."""
        start = 8 + int.from_bytes(self._bytes(shard, 0, 8), "little")
        table = self.api.parse_safetensors_file_metadata(self.name, shard, revision=self.commit)
        return start, table.tensors

    def _tensor(self, shard: str, start: int, name: str, entry: TensorInfo) -> tuple[str, Tensor]:
        """Fetch one tensor. safetensors reads only whole files, so it is given a header too."""
        data = self._bytes(shard, *(start + offset for offset in entry.data_offsets))
        place = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [0, len(data)]}
        header = json.dumps({name: place}).encode()
        return name, safetensors.torch.load(len(header).to_bytes(8, "little") + header + data)[name]

    def _bytes(self, file: str, start: int, end: int) -> bytes:
        """Fetch a range. The hub's own reader would take a whole shard if a server ignored it."""
        if not 0 < end - start <= _MAX_RANGE_BYTES:
            raise InputError(f"its {file} is not a safetensors file. Check the repository.")
        url = hf_hub_url(self.name, file, revision=self.commit)
        headers = build_hf_headers() | {"range": f"bytes={start}-{end - 1}"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                raise InputError(
                    f"the server sends only the whole of {file}, not single tensors. "
                    f"Run `hf download {self.name}` first."
                )
            return response.read()


@contextmanager
def _reaching(failure: str) -> Iterator[None]:
    """Report any error in the block as this `failure`, with its cause."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the network, the hub and the disk each have their own kinds
        raise InputError(
            f"{failure}: {_cause(error)}. "
            "Check the name and the connection; for a private model, run `hf auth login`."
        ) from error


def _cause(error: Exception) -> str:
    response = getattr(error, "response", None)
    if response is None:
        return first_line(error.__cause__ or error)
    return f"{response.status_code} {response.reason_phrase} for {response.request.url.path}"
