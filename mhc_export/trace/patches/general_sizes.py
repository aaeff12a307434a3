"""Keeps a trace valid at every size where only torch's bookkeeping would narrow it.

To work out a result's shape and strides, torch unrolls a recurrent layer, asks whether a slice
fits, and asks whether a padded length is 1. Each answer becomes a limit on the inputs, though the
ONNX op takes any size. The model's own branches on sizes are still recorded.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mhc_export.torch_internals.symbolic import (
    assume,
    composite_rule,
    fake_rule,
    is_derived,
    mended_shape_rules,
    no_shortcuts_on_derived_sizes,
    shape_env_of,
    size_oblivious,
    statically_known_true,
)
from mhc_export.trace.patches.einx_sizes import general_einx

aten = torch.ops.aten

_RESHAPES = {"contiguous", "flatten", "reshape"}
_PRODUCTS = {"linear": (-1, -1), "matmul": (-1, -2)}  # the axes that each sums over


@contextmanager
def general_sizes() -> Iterator[None]:
    """Apply these rules. The block must cover the trace, and any later trace of its graph."""
    with ExitStack() as stack:
        stack.enter_context(no_shortcuts_on_derived_sizes())
        stack.enter_context(mended_shape_rules())
        stack.enter_context(general_einx())
        stack.enter_context(_AnyStrides())
        stack.enter_context(fake_rule(aten.slice.Tensor, _first_or_last))
        for view in (aten.view, aten._unsafe_view):
            stack.enter_context(fake_rule(view.default, _view))
        stack.enter_context(composite_rule(aten.max_pool1d.default, _max_pool1d))
        for layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
            stack.enter_context(composite_rule(layer.input, _recurrent))
        yield


class _AnyStrides(TorchFunctionMode):
    """Runs reshapes and products with no guards, and then states what they really require.

    These calls insist on knowing whether a slice is all of its tensor, and so contiguous. Their
    results are the same either way.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        chosen = name in _RESHAPES or (name in _PRODUCTS and len(args) > 1)
        tensors = [x for x in args[:2] if isinstance(x, Tensor)] if chosen else []
        derived: list[Any] = [
            size for tensor in tensors for size in tensor.shape if is_derived(size)
        ]
        if not derived:
            return func(*args, **kwargs or {})
        with shape_env_of(derived[0]).suppress_guards():
            result = func(*args, **kwargs or {})
        if name in _RESHAPES:
            assume(result.numel() == args[0].numel())
        else:
            (left, right), (x, y) = _PRODUCTS[name], args[:2]
            assume(x.shape[left] == y.shape[max(right, -y.ndim)])
        return result


def _first_or_last(
    stock: Callable[[], Any],
    self: Tensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Any:
    """Give `x[:n]` and `x[-n:]` the length min(n, length), and do not ask which is less."""
    sizes = list(self.shape)
    if not sizes or isinstance(length := sizes[dim], int):
        return stock()
    match start or 0, sys.maxsize if end is None else end, step:
        case int(start), sys.maxsize, int(1) if start < 0:
            count = -start
        case int(0), int(count), int(1) if 0 < count < sys.maxsize:
            pass
        case _:
            return stock()
    if statically_known_true(length >= count) or statically_known_true(length <= count):
        return stock()
    sizes[dim] = torch.sym_min(length, count)
    skipped = (length - sizes[dim]) * self.stride(dim) if start else 0
    return self.as_strided(sizes, self.stride(), self.storage_offset() + skipped)


def _view(stock: Callable[[], Any], x: Tensor, shape: Sequence[Any]) -> Any:
    """Run torch's rule for `view` with no guards on derived lengths, each of which it would fix."""
    with size_oblivious() if any(map(is_derived, (*x.shape, *shape))) else nullcontext():
        return stock()


def _max_pool1d(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    """Pool through the operator for two axes, since only that one takes symbolic sizes."""
    settings = [1, *kernel], [1, *(stride or kernel)], [0, *padding], [1, *dilation]
    return torch.max_pool2d(x.unsqueeze(-2), *settings, ceil_mode).squeeze(-2)


def _recurrent(rows: Tensor, hx: Any, *settings: Any) -> Any:
    """Give the shapes of a recurrent layer's results without unrolling it.

    An LSTM with projections stays unrolled, since ONNX's LSTM has none.
    """
    *_, bidirectional, batch_first = settings
    states = [hx] if isinstance(hx, Tensor) else hx
    if states[0].shape[2] != states[-1].shape[2]:
        return NotImplemented
    by_step = rows.transpose(0, 1) if batch_first else rows
    result = rows.new_empty(*by_step.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return result.transpose(0, 1) if batch_first else result, *map(torch.empty_like, states)
