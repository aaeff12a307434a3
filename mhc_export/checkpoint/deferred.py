"""Weights that are joined, widened or cast only while they are in use.

transformers stacks a layer's experts into one tensor as it loads, and widens some weights.
Done at once, that would copy most of a checkpoint from its mapped files into private memory.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from mhc_export.checkpoint.packed import Packed
from mhc_export.torch_internals.dispatch import (
    NO_TORCH_FUNCTION,
    schema_of,
    tree_map_only,
    wrapper_tensor,
)

aten = torch.ops.aten

Part = Tensor | Packed

_PIECE = 1 << 24  # elements that are cast at a time


class Deferred(Tensor):
    """A read-only tensor whose elements are those of `parts`, in order, cast to its dtype.

    Stacking, casting and taking one row of a stack copy nothing else. Any other operation
    works on a whole, temporary copy.
    """

    parts: Sequence[Part]
    stacked: bool  # each row is made of equally many whole parts

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(
        cls, parts: Sequence[Part], shape: Sequence[int], dtype: torch.dtype, stacked: bool
    ) -> Self:
        self = wrapper_tensor(cls, shape, dtype)
        self.parts, self.stacked = parts, stacked
        return self

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        """`tensor` itself, unchanged until something is done to it."""
        if isinstance(tensor, cls):
            return tensor
        return cls([tensor], tensor.shape, tensor.dtype, False)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Deferred({self.dtype}{list(self.shape)}, {len(self.parts)} parts)"

    @property
    def is_cast(self) -> bool:
        """Whether any part has a dtype other than this tensor's."""
        return any(part.dtype != self.dtype for part in self.parts)

    @property
    def is_packed(self) -> bool:
        """Whether any part is stored in FP8 or FP4."""
        return any(isinstance(part, Packed) for part in self.parts)

    def row_parts(self, row: int) -> Sequence[Part]:
        """The parts of one row of a stack."""
        count = len(self.parts) // len(self)
        return self.parts[row * count : (row + 1) * count]

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        """A plain tensor. It is a copy unless there is one part, of the right dtype."""
        return _joined(self.parts, self.shape, self.dtype)

    def numpy(self, *, force: bool = False) -> Any:
        """The elements as an array, as `contiguous` gives them."""
        return self.contiguous().numpy()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if schema_of(func).is_mutable and isinstance(args[0], cls):
            raise TypeError(f"{func} would write to a weight that is mapped from its file")
        kwargs = kwargs or {}
        result = _without_copy(func, args, kwargs)
        if result is None:
            args, kwargs = tree_map_only(cls, cls.contiguous, (args, kwargs))
            result = func(*args, **kwargs)
        return result


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Plain, contiguous tensors whose bytes, in order, are those of `tensor`."""
    if not isinstance(tensor, Deferred):
        yield tensor.detach().contiguous()
        return
    for part in tensor.parts:
        for piece in (part if isinstance(part, Packed) else part.flatten()).split(_PIECE):
            yield _joined([piece], [piece.numel()], tensor.dtype)


def row_of(tensor: Tensor, row: int) -> Tensor:
    """`tensor[row]`, without reading any element if `tensor` is stacked or plain."""
    if isinstance(tensor, Deferred):
        match tensor.parts:
            case _ if tensor.stacked:
                return Deferred(tensor.row_parts(row), tensor.shape[1:], tensor.dtype, False)
            case [Tensor() as whole]:
                return Deferred([whole[row]], tensor.shape[1:], tensor.dtype, False)
        tensor = tensor.contiguous()
    return tensor.detach()[row]


def _without_copy(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    source = args[0]
    if func in (aten.detach.default, aten.alias.default):
        return Deferred(source.parts, source.shape, source.dtype, source.stacked)
    if func is aten._to_copy.default and not source.is_cast:
        if kwargs.get("device", source.device) == source.device:
            return Deferred(source.parts, source.shape, kwargs["dtype"], source.stacked)
    elif func is aten.select.int and args[1] == 0:
        return row_of(source, range(len(source))[args[2]]).contiguous()
    elif func in (aten.stack.default, aten.cat.default) and _alike(source):
        first, axis = source[0], args[1] if len(args) > 1 else 0
        if func is aten.stack.default and axis == 0:
            parts = [part for tensor in source for part in tensor.parts]
            return Deferred(parts, (len(source), *first.shape), first.dtype, True)
        if func is aten.cat.default and axis == 1 and first.stacked:
            rows = range(len(first))
            parts = [part for row in rows for tensor in source for part in tensor.row_parts(row)]
            shape = (len(first), len(source) * first.shape[1], *first.shape[2:])
            return Deferred(parts, shape, first.dtype, True)
    return None


def _alike(tensors: Sequence[Any]) -> bool:
    return all(isinstance(tensor, Deferred) for tensor in tensors) and (
        len({(t.shape, t.dtype, t.stacked, len(t.parts)) for t in tensors}) == 1
    )


def _joined(parts: Sequence[Part], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if len(parts) == 1 and isinstance(parts[0], Tensor):
        return parts[0].to(dtype).contiguous().view(shape)
    whole = torch.empty(shape, dtype=dtype)
    for place, part in zip(whole.view(-1).split([p.numel() for p in parts]), parts, strict=True):
        if isinstance(part, Packed):
            part.widen_into(place)
        else:
            place.copy_(part.flatten())
    return whole
