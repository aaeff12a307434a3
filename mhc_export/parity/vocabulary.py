"""Keeps long runs small by computing the logits of the first words only, on both sides.

Logits grow with vocabulary × tokens: a gigabyte for 2048 tokens of DeepSeek V4. Short runs still
compare the logits of every word.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mhc_export.onnx.streaming import large_linear

aten = torch.ops.aten

KEPT = 1024  # words
_LARGE = 8 * KEPT
_LINEARS = (torch.nn.functional.linear, aten.linear.default)
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, aten.matmul.default)


def vocabulary_of(model: ir.Model) -> int | None:
    """Return the number of words in the logits of `model`, or None if it has no wide logits.

    That is the large last axis of an output, if exactly one linear layer is as wide.
    """
    widths = [linear.outputs for node in model.graph if (linear := large_linear(node))]
    lasts = (value.shape[-1] for value in model.graph.outputs if value.shape)
    large = (size for size in lasts if isinstance(size, int) and size >= _LARGE)
    return next((size for size in large if widths.count(size) == 1), None)


def cut_file(model: ir.Model, words: int) -> None:
    """Cut the layer of `words` outputs in `model`, and the biases after it, to the first words."""
    reached: set[ir.Value] = set()
    for node in list(model.graph):
        linear = large_linear(node)
        if linear and linear.outputs == words:
            matrix = linear.weight.const_value.numpy()  # type: ignore[union-attr]
            _store(node, 1, (matrix.T if linear.transposed else matrix)[:, :KEPT])
            node.attributes.pop("transB", None)
        elif not reached.intersection(node.inputs):
            continue
        for place, value in enumerate(node.inputs):
            stored = value.const_value if value else None
            if stored is not None and stored.shape.numpy()[-1:] == (words,):
                _store(node, place, stored.numpy()[..., :KEPT])
        for value in node.outputs:
            value.shape = value.shape and ir.Shape([None] * len(value.shape))
        reached.update(node.outputs)


def _store(node: ir.Node, place: int, array: np.ndarray) -> None:
    tensor = ir.tensor(np.ascontiguousarray(array), name=f"{node.outputs[0].name}_cut_{place}")
    value = ir.val(tensor.name, tensor.dtype, list(array.shape), const_value=tensor)
    node.graph.register_initializer(value)  # type: ignore[union-attr]
    node.replace_input_with(place, value)


class CutModel(TorchFunctionMode):
    """Runs a model with its layer of `words` outputs cut to the first words."""

    def __init__(self, words: int) -> None:
        super().__init__()
        self.words = words

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LINEARS and len(args) > 1 and args[1].shape[0] == self.words:
            args = (args[0], *(t if t is None else t[:KEPT] for t in args[1:]))
        elif func in _PRODUCTS and len(args) > 1 and args[1].shape[1:] == (self.words,):
            args = (args[0], args[1][:, :KEPT])
        return func(*args, **(kwargs or {}))
