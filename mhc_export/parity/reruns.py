"""Runs a model's own code in another precision, without copies of its weights or its keys."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mhc_export.checkpoint.bands import BAND, linear
from mhc_export.checkpoint.deferred import Transposed, is_banded_product
from mhc_export.hf.experts import expert_linear
from mhc_export.torch_internals.dispatch import (
    TorchDispatchMode,
    can_decompose,
    overload_of,
    schema_of,
    tree_map,
)

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_EXPERTS = overload_of(expert_linear)
_decomposes = cache(can_decompose)
_LOOKUPS = (aten.embedding, aten.index, aten.index_select, aten.gather)


class Widened(TorchDispatchMode):
    """Computes in `wide` what the model computes in any of `narrow`. Weights are not changed.

    `rounded` gives, by the `id` of a weight, a dtype that it is rounded to at each use.
    """

    def __init__(
        self,
        narrow: Collection[torch.dtype],
        wide: torch.dtype,
        rounded: Mapping[int, torch.dtype] | None = None,
    ) -> None:
        super().__init__()
        self.narrow, self.wide, self.rounded = narrow, wide, rounded
        self._buffer = torch.empty(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _decomposes(func):
            with self:
                return func.decompose(*args, **kwargs)
        if self.rounded:
            args, kwargs = tree_map(self._round, (args, kwargs))
        if func.is_view:
            return func(*args, **kwargs)
        if func.overloadpacket in _LOOKUPS:  # widen the rows, not the table
            return self.widen(func(*args, **kwargs))
        if is_banded_product(func, args):
            return func(self.widen(args[0]), *args[1:], **kwargs)
        if func in _PRODUCTS and args[-1].numel() > BAND and args[-1].dtype in self.narrow:
            return self._product_in_blocks(*args, **kwargs)
        written = args[:1] if schema_of(func).is_mutable else ()
        # The experts' op casts only the matrices that it uses.
        kept = args[1] if func is _EXPERTS else None
        args = tuple(a if a is kept else self._widen_all(a) for a in args[len(written) :])
        kwargs = {name: self._widen_all(value) for name, value in kwargs.items()}
        return self.widen(func(*written, *args, **kwargs))

    def _widen_all(self, value: Any) -> Any:
        return (
            list(map(self.widen, value)) if isinstance(value, list | tuple) else self.widen(value)
        )

    def widen(self, value: Any) -> Any:
        """Return a narrow tensor or dtype as the wide one, and any other value as it is."""
        if isinstance(value, Tensor) and value.dtype in self.narrow:
            return value.to(self.wide)
        return self.wide if isinstance(value, torch.dtype) and value in self.narrow else value

    def _round(self, value: Any) -> Any:
        dtype = self.rounded and self.rounded.get(id(value))
        return value.to(dtype) if dtype else value

    def _product_in_blocks(self, *args: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        """Compute mm, addmm or bmm, widening one block of the weight at a time.

        All blocks use one buffer, since fresh memory is slow.
        """
        *bias, rows, weight = args
        weight = weight.plain() if isinstance(weight, Transposed) else weight
        if weight.ndim == 3:
            return torch.stack(list(map(self._product_in_blocks, rows, weight)))
        rows, products = self.widen(rows), []
        for block in weight.split(max(BAND // len(weight), 1), dim=1):
            if len(self._buffer) < block.numel():
                self._buffer = torch.empty(max(BAND, block.numel()), dtype=self.wide)
            place = self._buffer[: block.numel()]
            place = place.view(block.T.shape).T if block.stride(0) == 1 else place.view(block.shape)
            products.append(linear(rows, place.copy_(block).T))
        product = torch.cat(products, dim=1).mul_(alpha)
        return product.add_(self.widen(*bias), alpha=beta) if bias else product


class UnrepeatedKeys(TorchFunctionMode):
    """Multiplies all heads by keys that they share in one product, with no copy for each head.

    transformers expands one key to all heads, and `matmul` then copies it. For DeepSeek V4 that
    is 17 MB for each row of a batch.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.matmul and len(args) == 2 and not kwargs:
            rows, shared = args
            alike = rows.ndim == shared.ndim == 4 and rows.shape[:2] == shared.shape[:2]
            if alike and shared.numel() and shared.stride(1) == 0:
                return (rows.flatten(1, 2) @ shared[:, 0]).unflatten(1, rows.shape[1:3])
        return func(*args, **(kwargs or {}))
