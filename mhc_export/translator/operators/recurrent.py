"""Writes LSTM, GRU and plain recurrent layers as ONNX's own ops, which take any length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18

op: Any = opset18
aten = torch.ops.aten

# The place in PyTorch's weights of each gate, in ONNX's order.
_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}


def _layers(
    kind: str,
    activation: str | None,
    rows: Any,
    hx: Any,
    params: Sequence[Any],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Any, ...]:
    states = list(hx) if kind == "LSTM" else [hx]
    directions, width, each = 1 + bidirectional, states[0].shape[2], 4 if has_biases else 2
    if dropout and train and num_layers > 1:
        raise NotImplementedError("dropout between layers is random")
    settings = {"hidden_size": width, "direction": "bidirectional" if bidirectional else "forward"}
    if kind == "GRU":
        settings["linear_before_reset"] = 1
    if activation:
        settings["activations"] = [activation] * directions
    order = [gate * width + row for gate in _GATES[kind] for row in range(width)]
    places = op.Constant(value=ir.tensor([order], dtype=ir.DataType.INT64))

    def stacked(layer: int, place: int) -> Any:
        """Stack one kind of weight for both directions, with its gates in ONNX's order."""
        own = params[layer * directions * each + place :: each][:directions]
        return op.Concat(*(op.Gather(weight, places) for weight in own), axis=0)

    if batch_first:
        rows = op.Transpose(rows, perm=[1, 0, 2])
    finals = []
    for layer in range(num_layers):
        bias = op.Concat(stacked(layer, 2), stacked(layer, 3), axis=1) if has_biases else None
        first = [op.Slice(s, [layer * directions], [(layer + 1) * directions], [0]) for s in states]
        rows, *last = getattr(op, kind)(
            rows, stacked(layer, 0), stacked(layer, 1), bias, None, *first, **settings
        )
        rows = op.Reshape(op.Transpose(rows, perm=[0, 2, 1, 3]), [0, 0, directions * width])
        finals.append(last)
    if batch_first:
        rows = op.Transpose(rows, perm=[1, 0, 2])
    return rows, *(op.Concat(*parts, axis=0) for parts in zip(*finals, strict=True))


def _projected(rows: torch.Tensor, hx: Sequence[torch.Tensor], *settings: Any) -> Any:
    """Let torch unroll an LSTM that has projections, which ONNX's LSTM lacks."""
    return (
        NotImplemented if hx[0].shape[2] == hx[1].shape[2] else aten.lstm.input(rows, hx, *settings)
    )


REWRITES: dict[Any, Callable[..., Any]] = {aten.lstm.input: _projected}

TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.lstm.input: partial(_layers, "LSTM", None),
    aten.gru.input: partial(_layers, "GRU", None),
    aten.rnn_tanh.input: partial(_layers, "RNN", "Tanh"),
    aten.rnn_relu.input: partial(_layers, "RNN", "Relu"),
}
