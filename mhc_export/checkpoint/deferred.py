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

# For each, how many arguments it has with no bias, and how many axes its weight.
_PRODUCTS = {aten.mm.default: (2, 2), aten.matmul.default: (2, 2), aten._grouped_mm.default: (3, 3)}
_HALVES = (torch.bfloat16, torch.float16)
_PIECE = 1 << 24  # elements that are cast at a time
_BAND = 1 << 21  # elements of a matrix that stay in the cache between their widening and their use


class Deferred(Tensor):
    """A read-only tensor whose elements are those of `parts`, in order, cast to its dtype.

    Stacking, casting and taking one row of a stack copy nothing else, and a linear layer widens
    a band of rows at a time. Any other operation works on a whole, temporary copy.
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
        """The transpose of a whole copy."""
        return self.source.contiguous().mT

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        """A plain, dense copy."""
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
            return _product(rows, source.parts, source.dtype)
        groups = enumerate(rows.tensor_split(args[2][:-1].tolist()))
        used = [(own, source.row_parts(index)) for index, own in groups if own.shape[0]]
        return torch.cat([_product(own, parts, source.dtype) for own, parts in used])


def is_banded_product(func: Any, args: Sequence[Any]) -> bool:
    """Whether a call multiplies rows by a `Transposed`. It then computes in the rows' dtype."""
    if func not in _PRODUCTS or not (type(args[0]) is Tensor and isinstance(args[1], Transposed)):
        return False
    return (
        (len(args), args[1].ndim) == _PRODUCTS[func] and args[0].ndim == 2 and args[0].numel() > 0
    )


def _product(rows: Tensor, parts: Sequence[Part], dtype: torch.dtype) -> Tensor:
    """`rows` times the transpose of the matrix that `parts` give in `dtype`."""
    width, bands = rows.shape[1], list[Part]()
    for part in parts:
        most = _BAND if isinstance(part, Packed) else max(_BAND // width, 1)
        bands += part.split(most) if part.numel() > _BAND else [part]
    buffer, products = rows.new_empty(max(band.shape[0] for band in bands), width), []
    for band in bands:
        place = buffer[: band.shape[0]]
        if dtype is not rows.dtype and not _is_exact(band, dtype):
            band = _joined([band], place.shape, dtype)
        if isinstance(band, Packed):
            band.widen_into(place)
        else:
            place.copy_(band)
        products.append(torch.nn.functional.linear(rows, place))
    return torch.cat(products, 1)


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
    if func is aten._to_copy.default and all(_is_exact(p, source.dtype) for p in source.parts):
        if kwargs.get("device", source.device) == source.device:
            return Deferred(source.parts, source.shape, kwargs["dtype"], source.stacked)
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


def _is_exact(part: Part, dtype: torch.dtype) -> bool:
    """Whether a cast of `part` to `dtype` rounds nothing."""
    if isinstance(part, Packed) and dtype is torch.bfloat16:
        return part.fits_bf16
    return part.dtype is dtype or (dtype is torch.float32 and part.dtype in _HALVES)


def is_stack_of_matrices(tensor: Tensor) -> bool:
    """Whether a grouped product with `tensor` reads only the matrices that it needs."""
    return (
        isinstance(tensor, Deferred) and tensor.stacked and tensor.ndim == 3 and _in_bands(tensor)
    )


def _is_costly_matrix(tensor: Tensor) -> bool:
    """Whether `tensor` is a large matrix that `contiguous` would copy, and a product need not."""
    if not isinstance(tensor, Deferred) or tensor.ndim != 2 or tensor.numel() < _BAND:
        return False
    return (tensor.is_cast or tensor.is_packed or len(tensor.parts) > 1) and _in_bands(tensor)


def _in_bands(tensor: Deferred) -> bool:
    """Whether each part is a band of whole rows."""
    row = tensor.shape[-1:]
    return all(part.shape[1:] == row for part in tensor.parts)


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
