"""Weights that are joined, widened or cast only while they are in use.

transformers stacks a layer's experts into one tensor as it loads, and widens some weights.
Done at once, that would copy most of a checkpoint from its mapped files into private memory.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from mhc_export.checkpoint import bands
from mhc_export.checkpoint.bands import Part, banded_product, is_exact, joined
from mhc_export.checkpoint.packed import Packed
from mhc_export.torch_internals.dispatch import (
    NO_TORCH_FUNCTION,
    schema_of,
    tree_map_only,
    wrapper_tensor,
)

aten = torch.ops.aten

# For each product: how many arguments it has with no bias, and how many axes its first two have.
_PRODUCTS = {
    aten.mm.default: (2, 2, 2),
    aten.matmul.default: (2, 2, 2),
    aten.bmm.default: (2, 3, 3),
    aten._grouped_mm.default: (3, 2, 3),
}
_PIECE = 1 << 24  # elements that are cast at a time


class Deferred(Tensor):
    """A read-only tensor whose elements are those of `parts`, in order, cast to its dtype.

    Stacking and casting copy nothing. An embedding casts only the rows that it looks up, and a
    linear layer widens a band of rows at a time. Any other operation works on a whole, temporary
    copy.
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
        """Wrap `tensor`, so that casts and stacks of it are deferred."""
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
        """Return the parts that make up one row of a stack."""
        count = len(self.parts) // len(self)
        return self.parts[row * count : (row + 1) * count]

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return a plain tensor. It is a copy unless there is one part, of the right dtype."""
        return joined(self.parts, self.shape, self.dtype)

    def numpy(self, *, force: bool = False) -> Any:
        """Return the elements as an array, which is a copy wherever `contiguous` makes one."""
        return self.contiguous().numpy()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if schema_of(func).is_mutable and isinstance(args[0], cls):
            raise TypeError(f"{func} would write to a weight that is mapped from its file")
        kwargs = kwargs or {}
        if func in (aten.to.dtype, aten.numpy_T.default):  # these arrive whole inside a custom op
            return func.decompose(*args, **kwargs)
        result = _without_copy(func, args, kwargs)
        if result is None:
            args, kwargs = tree_map_only(cls, cls.contiguous, (args, kwargs))
            result = func(*args, **kwargs)
        return result


class Transposed(Tensor):
    """A `Deferred` matrix, or a stack of them, transposed as a linear layer multiplies by it."""

    source: Deferred

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, source: Deferred) -> Self:
        *stack, rows, columns = source.shape
        self = wrapper_tensor(cls, (*stack, columns, rows), source.dtype)
        self.source = source
        return self

    def plain(self) -> Tensor:
        """Return the transposed view of a plain copy of the source."""
        return self.source.contiguous().mT

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return a plain copy, in row-major order."""
        return self.plain().contiguous()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not is_banded_product(func, args):
            args, kwargs = tree_map_only(cls, cls.plain, (args, kwargs or {}))
            return func(*args, **kwargs)
        rows, source = args[0], args[1].source
        if source.ndim == 2:
            return banded_product(rows, source.parts, source.dtype)
        if rows.ndim == 3:
            stack = map(source.row_parts, range(len(source)))
            pairs = zip(rows, stack, strict=True)
            return torch.stack([banded_product(own, parts, source.dtype) for own, parts in pairs])
        groups = enumerate(rows.tensor_split(args[2][:-1].tolist()))
        used = [(own, source.row_parts(index)) for index, own in groups if own.shape[0]]
        return torch.cat([banded_product(own, parts, source.dtype) for own, parts in used])


def is_banded_product(func: Any, args: Sequence[Any]) -> bool:
    """Return whether a call multiplies rows by a `Transposed`, a band at a time.

    Such a product computes in the dtype of the rows.
    """
    if func not in _PRODUCTS or not (type(args[0]) is Tensor and isinstance(args[1], Transposed)):
        return False
    return (len(args), args[0].ndim, args[1].ndim) == _PRODUCTS[func] and args[0].numel() > 0


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Yield plain, contiguous tensors whose bytes, in order, are those of `tensor`."""
    if not isinstance(tensor, Deferred):
        yield tensor.detach().contiguous()
        return
    for part in tensor.parts:
        for piece in (part if isinstance(part, Packed) else part.flatten()).split(_PIECE):
            yield joined([piece], [piece.numel()], tensor.dtype)


def row_of(tensor: Tensor, row: int) -> Tensor:
    """Return `tensor[row]`. No element is read if `tensor` is stacked or plain."""
    if isinstance(tensor, Deferred):
        match tensor.parts:
            case _ if tensor.stacked:
                return Deferred(tensor.row_parts(row), tensor.shape[1:], tensor.dtype, False)
            case [Tensor() as whole]:
                return Deferred([whole[row]], tensor.shape[1:], tensor.dtype, False)
        tensor = tensor.contiguous()
    return tensor.detach()[row]


def _without_copy(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Compute a call on a `Deferred` without a whole copy, or return None if that needs one."""
    source = args[0]
    if func in (aten.detach.default, aten.alias.default):
        return Deferred(source.parts, source.shape, source.dtype, source.stacked)
    if func is aten._to_copy.default and all(is_exact(p, source.dtype) for p in source.parts):
        if kwargs.get("device", source.device) == source.device:
            return Deferred(source.parts, source.shape, kwargs["dtype"], source.stacked)
    elif func is aten.embedding.default and _is_one_tensor(source):
        return func(source.parts[0], *args[1:], **kwargs).to(source.dtype)
    elif func is aten.view.default and _is_costly_matrix(source):
        return _as_stack(source, torch.empty(source.shape, device="meta").view(args[1]).shape)
    elif func is aten.select.int and args[1] == 0:
        row = row_of(source, range(source.shape[0])[args[2]])
        return row if _is_costly_matrix(row) else row.contiguous()
    elif func is aten.t.default or (func is aten.permute.default and list(args[1]) == [1, 0]):
        return Transposed(source) if _is_costly_matrix(source) else None
    elif func is aten.transpose.int and {axis % 3 for axis in args[1:]} == {1, 2}:
        return Transposed(source) if is_stack_of_matrices(source) else None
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


def _is_one_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is no more than the cast of one plain tensor."""
    parts = tensor.parts if isinstance(tensor, Deferred) else ()
    return len(parts) == 1 and isinstance(parts[0], Tensor) and parts[0].shape == tensor.shape


def _as_stack(matrix: Deferred, shape: torch.Size) -> Tensor | None:
    """View `matrix` as a stack of equal bands of its rows. Return None for any other view."""
    if len(shape) != 3 or shape[2] != matrix.shape[1] or len(matrix.parts) != 1:
        return None
    (whole,) = matrix.parts
    parts = whole.split(shape[1] * shape[2] if isinstance(whole, Packed) else shape[1])
    even = all(part.shape[0] == shape[1] for part in parts)  # no block of scales is in two bands
    return Deferred(parts, shape, matrix.dtype, True) if even else None


def is_stack_of_matrices(tensor: Tensor) -> bool:
    """Return whether a grouped product with `tensor` can read only the matrices that it needs."""
    return (
        isinstance(tensor, Deferred) and tensor.stacked and tensor.ndim == 3 and _in_bands(tensor)
    )


def _is_costly_matrix(tensor: Tensor) -> bool:
    """Return whether `tensor` is a large matrix that a product can read without a whole copy."""
    if not isinstance(tensor, Deferred) or tensor.ndim != 2 or tensor.numel() < bands.BAND:
        return False
    return (tensor.is_cast or tensor.is_packed or len(tensor.parts) > 1) and _in_bands(tensor)


def _in_bands(tensor: Deferred) -> bool:
    """Return whether each part of `tensor` is a band of whole rows."""
    row = tensor.shape[-1:]
    return all(part.shape[1:] == row for part in tensor.parts)


def _alike(tensors: Sequence[Any]) -> bool:
    """Return whether all `tensors` are deferred, and laid out in the same way."""
    return all(isinstance(tensor, Deferred) for tensor in tensors) and (
        len({(t.shape, t.dtype, t.stacked, len(t.parts)) for t in tensors}) == 1
    )
