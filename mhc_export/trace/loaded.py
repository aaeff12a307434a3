"""A model together with the way to call it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import Tensor, nn

from mhc_export.options import Range
from mhc_export.trees import tensors_in

Axes = tuple[int | str, ...]  # a fixed size, or the name of a dynamic axis
Origin = Literal["user", "file", "random"]
Sampler = Callable[[Mapping[str, int], int], tuple[Tensor, ...]]


@dataclass(frozen=True, kw_only=True)
class Loaded:
    module: nn.Module  # owns the weights, under the names that the export keeps
    forward: Callable[..., Any]  # calls `module`, given one tensor for each input
    input_names: tuple[str, ...]
    axes: tuple[Axes, ...]
    example: tuple[Tensor, ...]
    example_origin: Origin
    # Valid inputs for a size of every named axis, and a seed.
    sampler: Sampler
    # The model as exported, if it was converted and `forward` is the more precise original.
    converted: Callable[..., Any] | None = None
    # Limits that are known before tracing.
    ranges: Mapping[str, Range] = field(default_factory=dict)
    # Sizes to trace at, for axes where the choice matters.
    trace_sizes: Mapping[str, int] = field(default_factory=dict)
    # Patches that hold while tracing, and only then.
    tracing: Callable[[], AbstractContextManager[Any]] = nullcontext
    # ONNX translations for the ops that those patches bring, as torch.onnx takes them.
    translations: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each named axis in the example."""
        return named_sizes(self.axes, self.example)

    def sample(self, sizes: Mapping[str, int], seed: int = 0) -> tuple[Tensor, ...]:
        """Valid inputs at other sizes. Axes that are not mentioned keep the example's."""
        return self.sampler({**self.sizes, **sizes}, seed)

    def run(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The outputs of the model's own code, run eagerly even where it asks to be compiled."""
        with (
            inference(self.module),
            patch.object(torch, "cond", _branch),
            torch.compiler.set_stance("force_eager"),
        ):
            # A model may write to its inputs.
            result = self.forward(*(tensor.clone() for tensor in tensors))
        return tuple(tensors_in(result).values())


def _branch(condition: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any] = ()) -> Any:
    """`torch.cond` itself compiles its branches, which fails inside a dispatch mode."""
    return (true_fn if condition else false_fn)(*operands)


def named_sizes(axes: Sequence[Axes], tensors: Sequence[Tensor]) -> dict[str, int]:
    return {
        axis: size
        for names, tensor in zip(axes, tensors, strict=True)
        for axis, size in zip(names, tensor.shape, strict=True)
        if isinstance(axis, str)
    }


def shape_at(axes: Axes, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in axes)


@contextmanager
def inference(module: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each attribute is as it was, modes and caches too."""
    tables: list[Any] = [vars(part) for part in module.modules()]
    tables += [value for table in tables for value in table.values() if type(value) in (dict, list)]
    saved = [table.copy() for table in tables]
    try:
        for part in module.modules():
            part.training = False  # `eval` may be overridden to change weights, or to raise
        with torch.no_grad():
            yield
    finally:
        for table, content in zip(tables, saved, strict=True):
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(content)
