"""Lets PyTorch break near ties as the file did, so that every row can be compared.

A router or a sparse attention picks the largest scores. Where two are almost equal, rounding
decides, and all that follows differs in a right file. So the file shows what it picked, and PyTorch
picks the same wherever its own scores say that this is as good. Any other pick of the file's is
ignored, and so shows as a difference in the outputs.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from mhc_export.aliasing import named_arguments
from mhc_export.onnx.builder import Builder
from mhc_export.parity.distance import typical_size
from mhc_export.tensors import to_torch
from mhc_export.torch_internals.dispatch import TorchDispatchMode

aten = torch.ops.aten

_CHOOSERS = {
    *(aten.topk.default, aten.sort.default, aten.sort.stable),
    *(aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim),
}
_MARKED_ROWS = 64


class Choice(NamedTuple):
    """What one top-k, sort or argmax picked."""

    indices: Tensor  # [rows, k]
    mark: Tensor  # the best score of some rows, which tells this step from others in the model

    @classmethod
    def of(cls, scores: Tensor, indices: Tensor, axis: int) -> "Choice":
        """Make a choice from the picked `scores` and their `indices`, which lie along `axis`."""
        scores, indices = (_as_rows(tensor, axis) for tensor in (scores, indices))
        marked = scores[:: len(scores) // _MARKED_ROWS + 1].amax(-1).double()
        return cls(indices, marked.nan_to_num().clamp(-1e4, 1e4))


class Shown(NamedTuple):
    """The names of the extra outputs in which a file shows one choice."""

    scores: str
    indices: str
    axis: int


def show_choices(model: ir.Model) -> list[Shown]:
    """Add outputs to `model` for each choice among floats that its main graph makes."""
    shown: list[Shown] = []
    for node in list(model.graph):
        if node.op_type not in ("TopK", "ArgMax", "ArgMin") or node.domain:
            continue
        scores, b = node.inputs[0], Builder(f"choice_{len(shown)}_")
        if not (scores and scores.dtype and scores.dtype.is_floating_point()):
            continue
        if node.op_type == "TopK":
            axis, (best, indices) = node.attributes.get_int("axis", -1), node.outputs
        else:
            axis, (indices,) = node.attributes.get_int("axis", 0), node.outputs
            largest = int(node.op_type == "ArgMax")
            best, _ = b.node("TopK", [scores, b.ints(1)], 2, axis=axis, largest=largest)
            best.type = scores.type
            if not node.attributes.get_int("keepdims", 1):
                indices = b.Unsqueeze(indices, b.ints(axis))
        best.name = best.name or f"choice_{len(shown)}_scores"  # a clean-up drops an unused name
        outputs = [b.Cast(best, to=ir.DataType.FLOAT), b.Identity(indices)]
        for value, dtype in zip(outputs, (ir.DataType.FLOAT, ir.DataType.INT64), strict=True):
            value.type = ir.TensorType(dtype)
        model.graph.insert_after(node, b.nodes)
        model.graph.outputs.extend(outputs)
        shown.append(Shown(str(outputs[0].name), str(outputs[1].name), axis))
    return shown


def choices_in(results: Mapping[str, np.ndarray], shown: Sequence[Shown]) -> list[Choice]:
    """Read the choices of one run from the outputs that `show_choices` added."""
    return [
        Choice.of(to_torch(results[scores]), to_torch(results[indices]), axis)
        for scores, indices, axis in shown
        if results[indices].size
    ]


class Following(TorchDispatchMode):
    """Runs a model with the given `choices` in each row where they are within `width` of its own.

    `width` is a share of a score plus the typical score. `taken` gathers the choices that held.
    """

    supports_higher_order_operators = True

    def __init__(self, choices: Sequence[Choice], width: float) -> None:
        super().__init__()
        self.choices, self.width = choices, width
        self.taken: list[Choice] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _CHOOSERS or not (args[0].is_floating_point() and args[0].numel() > 1):
            return result
        given = named_arguments(func, args, kwargs or {})
        scores, axis = (args[0].flatten(), 0) if given["dim"] is None else (args[0], given["dim"])
        own = result if isinstance(result, Tensor) else result[1]
        if not own.numel():
            return result
        shape = list(scores.shape)
        shape[axis] = -1
        chosen = self._chosen(scores.movedim(axis, -1), own.reshape(shape).movedim(axis, -1), given)
        chosen = chosen.movedim(-1, axis).contiguous()
        values = scores.gather(axis, chosen)
        self.taken.append(Choice.of(values, chosen, axis))
        indices = chosen.view(own.shape)
        return indices if isinstance(result, Tensor) else (values.view(own.shape), indices)

    def _chosen(self, scores: Tensor, own: Tensor, given: Mapping[str, Any]) -> Tensor:
        """Return the file's picks in each row where they are as good as `own`, and else `own`.

        The last axis is the one that is chosen from.
        """
        best = scores.gather(-1, own)
        (rows, count), mark = _as_rows(own, -1).shape, Choice.of(best, own, -1).mark
        # A trace may pad the scores, and then picks more than the model's own code does.
        fitting = [
            c for c in self.choices if len(c.indices) == rows and c.indices.shape[1] >= count
        ]
        if not fitting:
            return own
        theirs = min(fitting, key=lambda c: (torch.dist(c.mark, mark, 1), c.indices.shape[1]))
        indices = theirs.indices[:, :count].reshape(own.shape)
        inside = indices < scores.shape[-1]
        picked = scores.gather(-1, indices * inside)
        if not given.get("sorted", True):
            best, picked = best.sort().values, picked.sort().values
        equal = picked == best
        gap = self.width * (best.abs() + typical_size(scores))
        near = equal | (((picked - best).abs() <= gap) & best.isfinite())
        follow = (near & inside).all(-1, keepdim=True)
        # Among equal scores, argmax and a stable sort promise the first.
        if given.get("stable", "keepdim" in given) and self.width < math.inf:
            follow &= ~equal.all(-1, keepdim=True)
        return torch.where(follow, indices, own)


def _as_rows(tensor: Tensor, axis: int) -> Tensor:
    return tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])
