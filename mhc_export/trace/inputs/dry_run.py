"""Runs a model on fake tensors, which have shapes and dtypes only. No weight is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from mhc_export.failures import quiet
from mhc_export.torch_internals.dispatch import TorchDispatchMode, tree_leaves
from mhc_export.torch_internals.module_tables import buffer_table, parameter_table
from mhc_export.torch_internals.symbolic import (
    DataDependentOutputException,
    FakeTensorMode,
    GuardOnDataDependentSymNode,
    ShapeEnv,
)
from mhc_export.trace.loaded import inference

aten = torch.ops.aten

# The inputs were accepted up to there, and tracing will explain the rest.
_NEEDS_VALUES = (GuardOnDataDependentSymNode, DataDependentOutputException)


@dataclass(frozen=True)
class DryRun:
    """What a run on fake tensors showed."""

    error: Exception | None
    steps: int  # how many operators ran
    limits: tuple[int | None, ...]  # for each input, the shortest table that it indexes


def dry_run(module: nn.Module, forward: Callable[..., Any], tensors: Sequence[Tensor]) -> DryRun:
    """Call `forward` on fake tensors like `tensors`, and return how far it got."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    failure = None
    with inference(module), quiet():
        for part in module.modules():
            tables: list[Any] = [parameter_table(part), buffer_table(part)]
            for table in tables:
                table.update({k: mode.from_tensor(t) for k, t in table.items() if t is not None})
        with mode:
            fakes = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in tensors]
            try:
                with _Lookups(fakes) as seen:
                    forward(*fakes)
            except _NEEDS_VALUES:
                pass
            except Exception as error:
                failure = error
    limits = tuple(min(lengths, default=None) for lengths in seen.lengths)
    return DryRun(failure, seen.steps, limits)


class _Lookups(TorchDispatchMode):
    """Follows integer inputs to the tables that they index."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.steps = 0
        self.lengths: list[list[int]] = [[] for _ in inputs]
        self._sources = WeakIdKeyDictionary()
        for index, tensor in enumerate(inputs):
            if _is_integer(tensor):
                self._sources[tensor] = {index}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.embedding.default and not _is_integer(args[1]):
            raise TypeError("an embedding takes integers")  # torch 2.11's fake one takes anything
        result = func(*args, **(kwargs or {}))
        self.steps += 1
        if lookups := _lookups(func, args):
            for indices, length in lookups:
                for source in self._origins(indices) if isinstance(length, int) else ():
                    self.lengths[source].append(length)
        elif origins := self._origins(args):
            for output in filter(_is_integer, tree_leaves(result)):
                self._sources[output] = origins
        return result

    def _origins(self, values: Any) -> set[int]:
        tensors = filter(_is_integer, tree_leaves(values))
        return {index for tensor in tensors for index in self._sources.get(tensor, ())}


def _is_integer(value: Any) -> bool:
    integers = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
    return isinstance(value, Tensor) and value.dtype in integers


def _lookups(func: Any, args: Any) -> list[tuple[Any, Any]]:
    """Return the indices that an operator uses, each with the length of the indexed axis."""
    if func is aten.embedding.default:
        return [(args[1], args[0].shape[0])]
    if func in (aten.index_select.default, aten.gather.default):
        return [(args[2], args[0].shape[args[1]])]
    if func is aten.index.Tensor:
        return list(zip(args[1], args[0].shape, strict=False))
    return []
