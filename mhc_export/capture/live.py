"""Stands in for weights whose values are not known at capture, as under `torch.compile`.

One compiled graph serves many layers, and runs again after the weights have changed. So a live
tensor has a shape and no values. Arithmetic on it is recorded, to be run on each call, and any
question about its values refuses the match.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.fx import Node

from mhc_export.capture.algebra import NoMatchError
from mhc_export.torch_internals.dispatch import (
    NO_TORCH_FUNCTION,
    schema_of,
    tree_leaves,
    tree_map_only,
    wrapper_tensor,
)

_ATEN = torch.ops.aten
# The real tensor may have any strides, so a view of it may need a copy.
_ANY_STRIDES = dict.fromkeys(
    [_ATEN.view.default, _ATEN._unsafe_view.default], _ATEN.reshape.default
)


class Picks(NamedTuple):
    """Describes a tensor as a selection from `whole`. `places` index it in row-major order."""

    whole: "LiveTensor"
    places: Tensor


@dataclass(eq=False)
class Formula:
    """Says how a live tensor is made: it is a graph's `node`, or `op` applied to `arguments`."""

    outline: Tensor  # on the meta device, with the shape, dtype and strides
    node: Node | None = None
    op: Any = None
    arguments: Any = None  # a pair: the positional arguments and the keywords
    # The results of ops on it, so that equal formulas are one object.
    results: dict[Any, "Formula"] = field(default_factory=dict)
    sample: Tensor | None = None
    picks: "Picks | None" = None  # set if the node only moves the elements of another


class LiveTensor(Tensor):
    """A tensor that has a formula in the place of values."""

    __torch_function__ = NO_TORCH_FUNCTION

    formula: Formula

    def __new__(cls, formula: Formula) -> "LiveTensor":
        """Wrap a formula. Callers start from `of_node`, and ops make all other live tensors."""
        self = wrapper_tensor(cls, formula.outline.shape, formula.outline.dtype)
        self.formula = formula
        return self

    @classmethod
    def of_node(cls, node: Node, picks: Picks | None = None) -> "LiveTensor":
        """Return the tensor that `node` will give. Its sizes must be fixed."""
        value = node.meta["val"]
        shape, strides = ([int(n) for n in sizes] for sizes in (value.shape, value.stride()))
        outline = torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
        return cls(Formula(outline, node, picks=picks))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if torch.Tag.data_dependent_output in op.tags or schema_of(op).is_mutable:
            _refuse()
        op = _ANY_STRIDES.get(op, op)
        # Rules move their operands a lot, and each node that is left costs time to compile.
        if op is _ATEN.permute.default and list(args[1]) == list(range(len(args[1]))):
            return cls(args[0].formula)
        if op is _ATEN.reshape.default and args[0].formula.op is op:
            args = (args[0].formula.arguments[0][0], args[1])
        arguments = (args, kwargs or {})
        leaves = tree_leaves(arguments)
        known = next(leaf for leaf in leaves if isinstance(leaf, cls)).formula.results
        key = (
            op,
            *arguments[1],
            *(identity(x) if isinstance(x, Tensor) else repr(x) for x in leaves),
        )
        if key not in known:
            known[key] = Formula(_run(op, arguments, _outline), None, op, arguments)
        return cls(known[key])

    def tolist(self) -> NoReturn:
        """Refuse the match, since there are no values to list."""
        _refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LiveTensor({self.formula.node or self.formula.op}, {list(self.shape)})"


def is_live(tensor: Tensor) -> bool:
    """Whether the tensor's values are unknown."""
    return isinstance(tensor, LiveTensor)


def identity(tensor: Tensor) -> int:
    """Return a number that live tensors share if they have one formula, while one of them lasts."""
    return id(tensor.formula if isinstance(tensor, LiveTensor) else tensor)


def picks_of(tensor: LiveTensor) -> Picks:
    """Look through moves, so that the parts of one small tensor are read as that tensor again."""
    formula = tensor.formula
    if formula.op in (_ATEN.reshape.default, _ATEN.permute.default):
        source, sizes = formula.arguments[0]
        whole, places = picks_of(source)
        return Picks(whole, formula.op(places, sizes))
    return formula.picks or Picks(tensor, torch.arange(tensor.numel()).view(tensor.shape))


def is_uniform(tensor: Tensor, dim: int) -> bool:
    """Whether a tensor is known to have equal values all along one dimension."""
    if isinstance(tensor, LiveTensor):
        return tensor.formula.outline.stride(dim) == 0
    return bool((tensor == tensor.narrow(dim, 0, 1)).all())


def sampled(tensor: Tensor) -> Tensor:
    """Return a tensor's values, with random ones for each node that a live tensor reads.

    These serve only to test a match that was made without them, so they can only refuse it.
    """
    if not isinstance(tensor, LiveTensor):
        return tensor
    formula = tensor.formula
    if formula.picks:
        return sampled(formula.picks.whole).flatten()[formula.picks.places]
    if formula.sample is None and formula.node:
        formula.sample = _drawn(formula.node, formula.outline)
    elif formula.sample is None:
        formula.sample = _run(formula.op, formula.arguments, sampled)
    return formula.sample


def _drawn(node: Node, outline: Tensor) -> Tensor:
    """Draw plausible values for a node, always the same ones for the same name."""
    generator = torch.Generator().manual_seed(zlib.crc32(node.name.encode()))
    shape = [n if step else 1 for n, step in zip(outline.shape, outline.stride(), strict=True)]
    values = torch.rand(shape, generator=generator, device="cpu")
    if not outline.is_floating_point():
        values = values < 0.75
    elif sum(size > 1 for size in shape) > 1:
        values = (values - 0.5) * 4 / max(shape) ** 0.5
    else:  # positive, as it may be a divisor or an eps
        values = values + 0.25
    return values.to(outline.dtype).expand(outline.shape)


def _outline(tensor: Tensor) -> Tensor:
    return tensor.formula.outline if isinstance(tensor, LiveTensor) else tensor.to("meta")


def _run(op: Any, arguments: Any, convert: Callable[[Tensor], Tensor]) -> Tensor:
    args, kwargs = tree_map_only(Tensor, convert, arguments)
    return op(*args, **{name: item for name, item in kwargs.items() if name != "device"})


def _refuse() -> NoReturn:
    raise NoMatchError(
        "its form depends on the values of a stored tensor, which may change between calls"
    )
