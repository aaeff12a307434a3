"""Runs one step of generation on a file, and carries its cache to the next. It needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from mhc_export.codegen.libraries import library_in, own_library
from mhc_export.errors import InputError
from mhc_export.onnx import provenance, storage
from mhc_export.onnx.cache_inputs import cache_inputs, is_updated_in_place, present_name
from mhc_export.options import Target
from mhc_export.runtimes import Backend, UnsupportedOp, open_runner
from mhc_export.runtimes.ort_session import reported
from mhc_export.sizes.contract import read_contract

_LEAST_ROOM = 256  # tokens that a new buffer holds
_TOKEN_AXIS = 2  # the axis of tokens in a buffer


@dataclass
class Cache:
    """What a file remembers of the tokens so far. Its methods are those that transformers calls."""

    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)  # by the input's name
    length: int = 0  # the tokens so far, padding included. A buffer may have room for more
    is_compileable: ClassVar[bool] = False

    def get_seq_length(self) -> int:
        """Return the number of tokens so far."""
        return self.length

    def reorder_cache(self, rows: Any) -> None:
        """Keep these rows of the batch, as beam search does."""
        self.tensors = {name: tensor[np.asarray(rows)] for name, tensor in self.tensors.items()}


class Stepper:
    """An open file that takes `input_ids`, `attention_mask` and a cache."""

    def __init__(self, path: Path, library: Path | None = None, threads: int | None = None) -> None:
        """Open the file. `library` defaults to the one beside it, or else to a cached build."""
        file = storage.load(path)
        self.path, self._inputs = path, cache_inputs(file)
        logits = next((value for value in file.graph.outputs if value.name == "logits"), None)
        if not (self._inputs and logits and logits.shape):
            raise InputError(
                f"{path}: has no cache inputs, so each step would need the whole text again. "
                "Export the model with --kv-cache."
            )
        self.vocabulary = int(logits.shape[-1])  # type: ignore[arg-type]
        self.last_logits_only = logits.shape[1] == 1
        self.longest = read_contract(file.metadata_props).range_of("total").upper
        target = provenance.target_of(file) or Target.CPU
        library = library_in(library, target) if library else own_library(file, path)
        try:
            self._runner: Any = open_runner(path, Backend(target.value), library, threads)
        except UnsupportedOp as error:
            raise UnsupportedOp(f"{error} Export the model with --target cpu.") from error
        self._in_place = target is Target.CPU and all(map(is_updated_in_place, self._inputs))
        self._bound: tuple[object, Any, object] = (None, None, None)

    def step(self, input_ids: np.ndarray, mask: np.ndarray | None, cache: Cache) -> np.ndarray:
        """Return the new tokens' logits, and update `cache`. `mask` covers all tokens so far."""
        batch, total = len(input_ids), cache.length + input_ids.shape[1]
        mask = np.ones((batch, total), np.int64) if mask is None else mask
        if mask.shape != (batch, total):
            raise InputError(
                f"attention_mask has the shape {list(mask.shape)}, not {[batch, total]}. It must "
                f"cover the {cache.length} tokens in the cache, and the new ones."
            )
        if self.longest is not None and total > self.longest:
            raise InputError(
                f"{self.path}: takes {self.longest} tokens, and the text has {total}. "
                "Shorten it, or ask for fewer new tokens."
            )
        if not cache.length:
            cache.tensors = {str(value.name): _empty(value, batch) for value in self._inputs}
        feeds = {
            "input_ids": np.ascontiguousarray(input_ids, np.int64),
            "attention_mask": np.ascontiguousarray(mask, np.int64),
        }
        if self._in_place:
            logits = self._run_in_place(feeds, cache, total)
        else:
            results = self._runner.run({**feeds, **cache.tensors})
            cache.tensors = {name: results[present_name(name)] for name in cache.tensors}
            logits = results["logits"]
        cache.length = total
        return logits

    def rewind(self, cache: Cache, length: int) -> None:
        """Forget all but the first `length` tokens; or all, if this file's cache cannot be cut."""
        if length < cache.length:
            cache.length = length if self._in_place else 0

    def _run_in_place(self, feeds: dict[str, np.ndarray], cache: Cache, total: int) -> np.ndarray:
        if next(iter(cache.tensors.values())).shape[_TOKEN_AXIS] < total:
            room = max(total + total // 2, _LEAST_ROOM)
            cache.tensors = {name: _with_room(held, room) for name, held in cache.tensors.items()}
        batch, length = feeds["input_ids"].shape
        shape = (batch, 1 if self.last_logits_only else length, self.vocabulary)
        logits, binding = np.empty(shape, np.float32), self._binding(cache.tensors)
        with reported(self.path, "failed to run"):
            for name, array in feeds.items():
                binding.bind_cpu_input(name, array)
            binding.bind_output("logits", "cpu", 0, np.float32, shape, logits.ctypes.data)
            self._runner.session.run_with_iobinding(binding)
        return logits

    def _binding(self, tensors: Mapping[str, np.ndarray]) -> Any:
        """Bind each buffer as an input and as its own output, once for all steps that use it."""
        known, binding, _ = self._bound  # `tensors` is never changed, only replaced as a whole
        if known is not tensors:
            binding = self._runner.session.io_binding()
            values = {name: ort.OrtValue.ortvalue_from_numpy(t) for name, t in tensors.items()}
            for name, value in values.items():
                binding.bind_ortvalue_input(name, value)
                binding.bind_ortvalue_output(present_name(name), value)
            self._bound = tensors, binding, values
        return binding


def _empty(value: ir.Value, batch: int) -> np.ndarray:
    """Make an empty cache tensor: zeros, with a size of 0 on each axis that grows."""
    assert value.shape is not None and value.dtype is not None
    sizes = (size if isinstance(size, int) else 0 for size in value.shape[1:])
    return np.zeros((batch, *sizes), value.dtype.numpy())


def _with_room(held: np.ndarray, room: int) -> np.ndarray:
    """Copy a buffer into one that holds `room` tokens."""
    batch, heads, length, width = held.shape
    larger = np.zeros((batch, heads, room, width), held.dtype)
    larger[:, :, :length] = held
    return larger
