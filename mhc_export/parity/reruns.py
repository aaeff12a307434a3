"""Ways to run a model again that show how much of its result rounding can decide."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from mhc_export.onnx.streaming import BLOCK
from mhc_export.torch_internals.dispatch import (
    TorchDispatchMode,
    can_decompose,
    schema_of,
    tree_map,
)

aten = torch.ops.aten

_LOOKUPS = (aten.embedding, aten.index, aten.index_select, aten.gather)


class Widened(TorchDispatchMode):
    """Computes in `wide` what the model computes in any of `narrow`. Weights are not changed."""

    def __init__(self, narrow: Collection[torch.dtype], wide: torch.dtype) -> None:
        super().__init__()
        self.narrow, self.wide = narrow, wide

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if can_decompose(func):
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        if func.overloadpacket in _LOOKUPS:  # widen the rows, not the table
            return self.widen(func(*args, **kwargs))
        if func in (aten.mm.default, aten.addmm.default) and args[-1].numel() > BLOCK:
            return self.product_in_blocks(*args, **kwargs)
        written = args[:1] if schema_of(func).is_mutable else ()
        args, kwargs = tree_map(self.widen, (args[len(written) :], kwargs))
        return self.widen(func(*written, *args, **kwargs))

    def product_in_blocks(self, *args: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        *bias, rows, weight = args
        rows, blocks = self.widen(rows), weight.split(max(BLOCK // len(weight), 1), dim=1)
        product = torch.cat([rows @ self.widen(block) for block in blocks], dim=1).mul_(alpha)
        return product.add_(self.widen(*bias), alpha=beta) if bias else product

    def widen(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in self.narrow:
            return value.to(self.wide)
        return self.wide if isinstance(value, torch.dtype) and value in self.narrow else value


class TieBreak(TorchDispatchMode):
    """Makes top-k, sort and argmax prefer the lowest index among equal scores, as ONNX does.

    With a `width` they choose the opposite way instead, also among neighbours that differ by at
    most `width` times their size plus the typical score.
    """

    def __init__(self, width: float | None = None) -> None:
        super().__init__()
        self.width = width

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        chooses = name in ("topk", "sort", "argmax", "argmin") or func in (
            aten.max.dim,
            aten.min.dim,
        )
        if not chooses or not args[0].ndim or not args[0].numel():
            return result
        schema = schema_of(func).arguments
        given = {a.name: a.default_value for a in schema}
        given |= dict(zip((a.name for a in schema), args, strict=False)) | (kwargs or {})
        scores, axis = (args[0].flatten(), 0) if given["dim"] is None else (args[0], given["dim"])
        descending = given.get("largest", given.get("descending", name.endswith("max")))
        own = result if isinstance(result, Tensor) else result[1]
        count = given.get("k", scores.shape[axis] if name == "sort" else 1)
        chosen = self.order(scores, axis, descending).narrow(axis, 0, count)
        indices = chosen.reshape(own.shape)
        if isinstance(result, Tensor):
            return indices
        return scores.gather(axis, chosen).reshape(own.shape), indices

    def order(self, scores: Tensor, axis: int, descending: bool) -> Tensor:
        """The sorting permutation, with each run of tied neighbours reversed."""
        values, order = scores.double().sort(dim=axis, descending=descending, stable=True)
        if self.width is None:
            return order
        width = self.width if scores.is_floating_point() else 0.0
        before = values.roll(1, axis)
        near = (values - before).abs() <= width * (values.abs() + typical_size(scores))
        runs = (~((near & values.isfinite()) | (values == before))).cumsum(axis)
        within = runs.flip(axis).sort(dim=axis, stable=True).indices
        return order.flip(axis).gather(axis, within)


def typical_size(tensor: Tensor) -> float:
    """The root mean square, leaving out infinities and the huge values that stand in for them."""
    values = at_least_fp32(tensor).abs()
    limit = min(torch.finfo(tensor.dtype).max / 2, 1e8) if tensor.is_floating_point() else torch.inf
    ordinary = values < limit
    norm = torch.linalg.vector_norm(values.masked_fill_(~ordinary, 0))
    return norm.item() / max(int(ordinary.count_nonzero()), 1) ** 0.5


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
