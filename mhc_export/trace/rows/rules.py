"""Says, for each kind of ATen operator, whether a call keeps the rows of a batch apart.

`Follower` has checked that the call's result, and each of its `batched` arguments, has exactly one
axis that grows with the batch, of one length. An operator that sums over that axis, or cuts or
joins along it, has failed already. The rules here are for those that could mix rows and keep the
shape. An operator with no rule is never taken to be safe.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node


@dataclass(frozen=True)
class OpCall:
    """One call of an operator, with what is known about the rows of its arguments."""

    given: Mapping[str, Any]  # its arguments by name
    batched: Mapping[Node, int]  # the axis of each argument that has rows
    counters: Collection[Node]  # those of them that hold each row's own number
    axis: int  # of its first result
    rank: int

    def axis_of(self, name: str) -> int | None:
        """Return the batch axis of one argument, or None if it has none."""
        value = self.given.get(name)
        return self.batched.get(value) if isinstance(value, Node) else None

    def only_first(self) -> bool:
        """Return whether only the first argument has rows."""
        return list(self.batched) == [next(iter(self.given.values()))]


def _rank(node: Node) -> int:
    return node.meta["val"].ndim


def _along(call: OpCall) -> bool:
    """Allow work along `dim` or `dims` that spares the batch axis. No `dim` means all axes."""
    names = [name for name in ("dim", "dims", "dimension") if name in call.given]
    dims = call.given[names[0]] if names else None
    dims = [dims] if isinstance(dims, int) else dims
    return bool(dims) and all(
        axis != dim % _rank(node) for node, axis in call.batched.items() for dim in dims or ()
    )


def _before_last(count: Callable[[Mapping[str, Any]], int]) -> Callable[[OpCall], bool]:
    """Return the rule for an operator that works on the last `count(arguments)` axes."""
    return lambda call: all(a < _rank(n) - count(call.given) for n, a in call.batched.items())


def _first_axis(call: OpCall) -> bool:
    """Allow a layer whose first axis is the batch, unless it takes statistics of that batch."""
    return call.only_first() and not (call.axis or any(call.batched.values()) or _trains(call))


def _trains(call: OpCall) -> bool:
    return bool(call.given.get("training"))


def _recurrent(call: OpCall) -> bool:
    """Allow a recurrent layer whose batch axis, and not its axis of time, holds the rows."""
    states = [axis for node, axis in call.batched.items() if node is not call.given.get("input")]
    wanted = 0 if call.given.get("batch_first") else 1
    return call.rank == 3 and call.axis_of("input") == wanted and set(states) <= {1}


def letter(text: str, axis: int, rank: int) -> str | int:
    """Return the letter that an einsum's `text` gives an axis; in an ellipsis, a number below 0."""
    before, _, after = text.partition("...")
    hidden = range(len(before) + len(after) - rank, 0)
    return [*before, *hidden, *after][axis]  # type: ignore[return-value]


def _einsum(call: OpCall) -> bool:
    """Allow an einsum whose operands and result all have their rows under the same letter."""
    operands, arrow, result = call.given["equation"].replace(" ", "").partition("->")
    pairs = zip(operands.split(","), call.given["tensors"], strict=True)
    found = {letter(t, call.batched[n], _rank(n)) for t, n in pairs if n in call.batched}
    return bool(arrow) and found == {letter(result, call.axis, call.rank)}


def _gather(call: OpCall) -> bool:
    """Allow rows to look up a table that has no rows, or to gather along their other axes."""
    if call.axis_of("self") is None:
        return call.axis_of("index") == call.given["dim"] % call.rank
    return _aligned(call)


def _aligned(call: OpCall) -> bool:
    """Allow a call whose tensors all have their rows on one axis, which is not the indexed one."""
    tensors = [v for v in call.given.values() if isinstance(v, Node) and _is_tensor(v)]
    return _along(call) and all(call.batched.get(node) == call.axis for node in tensors)


def _index_select(call: OpCall) -> bool:
    return call.axis_of("self") is None or (call.only_first() and _along(call))


def _index(call: OpCall) -> bool:
    """Allow rows to index a table, to be indexed on their other axes, or to pick their own row."""
    axis, indices = call.axis_of("self"), call.given["indices"]
    used = [index for index in indices if index is not None]
    own = indices[axis] if axis is not None and axis < len(indices) else None
    # A row's number may index the batch axis, and be used nowhere else in the call.
    others = [call.given["self"], call.given.get("values"), *used]
    if any(others.count(counter) > 1 or counter is not own for counter in call.counters):
        return False
    if any(index.meta["val"].dtype is torch.bool for index in used):
        value = call.given.get("values")  # `x[mask] = 0` is a `where`
        return len(indices) == 1 and axis is not None and value is not None and not _rank(value)
    # Indices broadcast from the right. With rows on two axes, every row would meet every other.
    places = {call.batched[index] - _rank(index) for index in used if index in call.batched}
    if own is not None:
        return own in call.counters and len(places) == 1
    return axis is None or not places


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _always(call: OpCall) -> bool:
    return True


RESHAPES = ("view", "reshape", "flatten", "unflatten", "_unsafe_view", "view_as", "reshape_as")
# These take sizes as arguments only to give the result its shape.
TAKE_SHAPES = (
    *RESHAPES,
    *("expand", "expand_as", "broadcast_to", "repeat", "tile", "exact_shape"),
    *("zeros", "ones", "empty", "full", "new_zeros", "new_ones", "new_empty", "new_full"),
)
# These only move or convert values.
MOVES = (
    *("alias", "clone", "contiguous", "detach", "to", "_to_copy", "type_as", "lift_fresh_copy"),
    *("permute", "transpose", "t", "mT", "movedim", "moveaxis", "swapaxes", "numpy_T"),
    *("squeeze", "unsqueeze", "slice", "narrow", "select", "convert_element_type"),
)
# These cannot mix rows without changing the length of the batch axis.
_BY_SHAPE = (
    *("cat", "concat", "concatenate", "stack", "split", "split_with_sizes", "chunk", "unbind"),
    *("zeros_like", "ones_like", "empty_like", "full_like", "broadcast_tensors", "one_hot"),
    *("sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all"),
    *("var", "std", "var_mean", "std_mean", "logsumexp", "norm", "linalg_vector_norm"),
    *("linalg_norm", "matmul", "mm", "bmm", "addmm", "baddbmm", "linear", "outer"),
    *("view_as_real", "view_as_complex", "real", "imag", "polar", "complex", "copy", "fill"),
    *("where", "masked_fill", "dropout", "feature_dropout", "zero", "isclose", "floor_divide"),
    *("__and__", "__or__", "__xor__", "__invert__", "rsub", "hardswish", "log_sigmoid", "gelu"),
    *("leaky_relu", "elu", "hardtanh", "hardsigmoid", "softplus", "mish", "relu6", "isfinite"),
    *("tensor_split", "diagonal", "diag_embed"),
)
# These mix the elements along the axes that they are given, and keep the shape.
_ALONG = (
    *("softmax", "_softmax", "log_softmax", "_log_softmax", "cumsum", "cumprod", "logcumsumexp"),
    *("cummax", "cummin", "sort", "argsort", "topk", "flip", "roll", "glu", "diff", "unfold"),
    *("repeat_interleave", "slice_scatter", "select_scatter", "fft_fft", "fft_ifft"),
    *("fft_rfft", "fft_irfft"),
)
_LAYERS = (
    *(f"{kind}{n}d" for kind in ("conv", "conv_transpose", "max_pool", "avg_pool") for n in "123"),
    *(f"adaptive_{kind}_pool{n}d" for kind in ("avg", "max") for n in "123"),
    *(f"upsample_{kind}" for kind in ("nearest1d", "nearest2d", "nearest3d", "linear1d")),
    *("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d", "convolution"),
    *("batch_norm", "_native_batch_norm_legit_no_training", "group_norm", "instance_norm"),
    *("pixel_shuffle", "pixel_unshuffle", "prelu", "im2col"),
)

RULES: Mapping[str, Callable[[OpCall], bool]] = {
    **dict.fromkeys((*TAKE_SHAPES, *MOVES, *_BY_SHAPE), _always),
    **dict.fromkeys(_ALONG, _along),
    **dict.fromkeys(_LAYERS, _first_axis),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
    **dict.fromkeys(("layer_norm", "rms_norm"), _before_last(lambda a: len(a["normalized_shape"]))),
    **dict.fromkeys(("pad", "constant_pad_nd"), _before_last(lambda a: len(a["pad"]) // 2)),
    **dict.fromkeys(("tril", "triu"), _before_last(lambda a: 2)),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce", "take_along_dim"), _aligned),
    **dict.fromkeys(("index", "index_put"), _index),
    "scaled_dot_product_attention": _before_last(lambda a: 2 + bool(a.get("enable_gqa"))),
    "embedding": lambda call: call.axis_of("weight") is None,
    "einsum": _einsum,
    "gather": _gather,
    "index_select": _index_select,
    # Our own scan over tokens. Its state is [batch, ...], and the rest [seq, batch, ...].
    "delta_rule": lambda call: list(call.batched.values()) == [0] + [1] * (len(call.batched) - 1),
}
