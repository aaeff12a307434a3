"""Reads what `torch.export.save` wrote.

`torch.export.load` unpickles without limits, loads compiled libraries and copies every weight into
memory. So the archive is read here, and torch gets only the vetted graph and mapped tensors.
"""

import json
import struct
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

import mhc_export.ops  # noqa: F401  (a saved graph may call our ops)
from mhc_export.checkpoint.allowed import RefusedError
from mhc_export.checkpoint.budget import Budget
from mhc_export.checkpoint.formats import MAX_JSON_BYTES, escapes, zip_records
from mhc_export.checkpoint.pickles import read_pickle
from mhc_export.checkpoint.unknown import refuse_unknown
from mhc_export.checkpoint.user_code import UserCode
from mhc_export.checkpoint.vetting import make_portable, vet
from mhc_export.errors import InputError, MhcError
from mhc_export.failures import first_line, quiet
from mhc_export.torch_internals.serialization import program_from, saved_dtype

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field


def read_program(path: Path, code: UserCode, trusted: bool) -> ExportedProgram:
    """Read a saved program onto the CPU, with its weights memory-mapped."""
    try:
        with quiet():
            return _Archive(path, code, trusted).program()
    except MhcError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot be read: {type(error).__name__}: {first_line(error.__cause__ or error)}. "
            f"It is damaged, or from a torch other than {torch.__version__}. Export it again."
        ) from error


class _Archive:
    def __init__(self, path: Path, code: UserCode, trusted: bool) -> None:
        self._path, self._code, self._trusted = path, code, trusted
        self._records, self._budget = zip_records(path), Budget(path.stat().st_size)
        self._mapping = torch.UntypedStorage.from_file(str(path), False, path.stat().st_size)

    def program(self) -> ExportedProgram:
        if not self._trusted and any(n.startswith("data/aotinductor/") for n in self._records):
            raise RefusedError("a library compiled by AOTInductor")
        graphs = [name for name in self._records if name.startswith("models/")]
        if len(graphs) != 1:
            raise InputError(
                f"holds {len(graphs)} graphs. Save one with torch.export.save(program, path)."
            )
        name = Path(graphs[0]).stem
        saved = json.loads(self._bytes(graphs[0]))
        make_portable(saved)
        if not self._trusted:
            vet(saved)
        inputs = f"data/sample_inputs/{name}.pt"
        return program_from(
            saved,
            self._tensors("weights", name),
            self._tensors("constants", name),
            self._unpickled(inputs, tuple) if self._size(inputs) else None,
        )

    def _size(self, name: str) -> int:
        return self._records[name].file_size if name in self._records else 0

    def _bytes(self, name: str) -> bytes:
        if name.endswith(".json") and self._size(name) > MAX_JSON_BYTES:
            raise InputError(f"its {name} is above the limit of {MAX_JSON_BYTES >> 20} MiB.")
        with zipfile.ZipFile(self._path) as archive:
            return archive.read(self._records[name])

    def _unpickled(self, name: str, expected: type) -> Any:
        value = read_pickle(self._bytes(name), self._code, self._trusted)
        refuse_unknown(value)
        # torch would unpickle bytes a second time, by its own rules.
        if not isinstance(value, expected):
            raise InputError(f"its {name} is damaged. Export it again.")
        return value

    def _tensors(self, kind: str, model: str) -> dict[str, Any]:
        if (older := f"data/{kind}/{model}.pt") in self._records:
            return self._unpickled(older, dict) if self._size(older) else {}
        config = json.loads(self._bytes(f"data/{kind}/{model}_{kind}_config.json"))["config"]
        tensors = {}
        for name, entry in config.items():
            if escapes(entry["path_name"]):
                raise InputError(
                    f"holds the path {entry['path_name']!r}, which escapes the archive. "
                    "Get the model from a source that you trust."
                )
            record = f"data/{kind}/{entry['path_name']}"
            if entry["path_name"].startswith(("custom_obj", "opaque_obj")):
                raise InputError(f"holds the object {name!r}, whose code has no ONNX form.")
            if entry["use_pickle"]:
                tensors[name] = self._unpickled(record, Tensor)
                continue
            tensor = self._mapped(record, entry["tensor_meta"])
            trained = entry["tensor_meta"]["requires_grad"]
            tensors[name] = nn.Parameter(tensor, trained) if entry["is_param"] else tensor
        return tensors

    def _mapped(self, record: str, meta: dict[str, Any]) -> Tensor:
        dtype = saved_dtype(meta["dtype"])
        sizes, strides = ([n["as_int"] for n in meta[key]] for key in ("sizes", "strides"))
        info = self._records[record]
        if 0 in sizes:
            return torch.empty(sizes, dtype=dtype)
        if not info.file_size:
            raise InputError("holds no weights. Export it from a model with real tensors.")
        start = info.header_offset + _LOCAL_HEADER.size
        header = bytes(self._mapping[info.header_offset : start].tolist())
        start += sum(_LOCAL_HEADER.unpack(header))
        data = self._mapping[start : start + info.file_size]
        offset = meta["storage_offset"]["as_int"]
        return self._budget.admit(torch.empty(0, dtype=dtype).set_(data, offset, sizes, strides))
