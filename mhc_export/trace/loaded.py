"""Defines `Loaded`: a model together with the way to call it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import Tensor, nn

from mhc_export.options import Range
from mhc_export.trace.undo.backup import BackingUp, Backup
from mhc_export.trees import numbers_in, tensors_in

Axes = tuple[int | str, ...]  # a fixed size, or the name of a dynamic axis
Origin = Literal["user", "file", "random"]
Sampler = Callable[[Mapping[str, int], int], tuple[Tensor, ...]]


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """A model, the names and axes of its flat inputs, and a way to make inputs of any size."""

    module: nn.Module  # owns the weights, under the names that the export keeps
    forward: Callable[..., Any]  # calls `module`, given one tensor for each input
    input_names: tuple[str, ...]
    axes: tuple[Axes, ...]
    example: tuple[Tensor, ...]
    example_origin: Origin
    # Valid inputs for a size of every named axis, and a seed.
    sampler: Sampler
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
        """Draw valid inputs at `sizes`. Axes that are not mentioned keep the example's size."""
        return self.sampler({**self.sizes, **sizes}, seed)

    def run(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Return the outputs of the model's own code. The model and the inputs are unchanged."""
        with self.calling() as call:
            return call(*tensors)

    @contextmanager
    def calling(self) -> Iterator[Callable[..., tuple[Tensor, ...]]]:
        """Give a function that runs the model eagerly. Its changes are undone after the block."""

        def call(*tensors: Tensor) -> tuple[Tensor, ...]:
            result = self.forward(*(tensor.clone() for tensor in tensors))
            found = (tensors_in(result) | numbers_in(result)).values()
            return tuple(t.clone() if backup.holds(t) else t for t in found)

        with (
            inference(self.module, eager=True) as backup,
            patch.object(torch, "cond", _branch),
            torch.compiler.set_stance("force_eager"),
        ):
            yield call


def _branch(condition: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any] = ()) -> Any:
    """Stand in for `torch.cond`, which compiles its branches and so fails in a dispatch mode."""
    return (true_fn if condition else false_fn)(*operands)


def named_sizes(axes: Sequence[Axes], tensors: Sequence[Tensor]) -> dict[str, int]:
    """Return the size that each named axis has in these tensors."""
    return {
        axis: size
        for names, tensor in zip(axes, tensors, strict=True)
        for axis, size in zip(names, tensor.shape, strict=True)
        if isinstance(axis, str)
    }


def shape_at(axes: Axes, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """Return the shape of an input when its named axes have these sizes."""
    return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in axes)


@contextmanager
def inference(module: nn.Module, eager: bool = False) -> Iterator[Backup]:
    """Put a module in eval mode without gradients, and afterwards undo every change to it.

    Set `eager` if the block runs the model on real tensors, as opposed to tracing it.
    """
    backup = Backup(module)
    if not eager:
        backup.back_up_constants()
    try:
        for part in module.modules():
            part.training = False  # `eval` may be overridden to change weights, or to raise
        with torch.no_grad(), BackingUp(backup) if eager else nullcontext():
            yield backup
    finally:
        backup.restore()
