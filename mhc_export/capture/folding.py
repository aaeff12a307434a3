"""Builds an op's parameters from rows of the model's stored tensors.

It uses a few ops on whole tensors, and none where a parameter is stored as the op needs it. That
matters for live tensors, whose ops run on every call.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Row:
    """One row of a matrix."""

    table: Tensor
    index: int


class Product(NamedTuple):
    """A number times some rows, multiplied element by element."""

    coefficient: float
    rows: tuple[Row, ...] = ()


def sums_of_products(
    sums: Sequence[Sequence[Product]], width: int, centred: bool = False
) -> Tensor:
    """Return a matrix in fp64 with one row for each sum.

    If `centred`, each product of rows loses its mean.
    """
    depth = max(1, *map(len, sums))
    layers = [[one[n] if n < len(one) else Product(0.0) for one in sums] for n in range(depth)]
    # Each distinct product is computed once, together with the others of the same tables.
    groups: dict[tuple[int, ...], list[Product]] = defaultdict(list)
    for product in dict.fromkeys(product for layer in layers for product in layer):
        groups[tuple(id(row.table) for row in product.rows)].append(product)
    distinct = _joined([_products(group, width) for group in groups.values()])
    places = {p: place for place, p in enumerate(p for group in groups.values() for p in group)}
    if centred:  # done on the joined rows, which lie in order however the weights are stored
        has_rows = torch.tensor([[bool(product.rows)] for product in places], dtype=torch.float64)
        distinct = distinct - distinct.mean(-1, keepdim=True) * has_rows
    return reduce(torch.add, (_picked(distinct, [places[p] for p in layer]) for layer in layers))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Stack matrices of one width on top of each other."""
    if len(parts) == 1:
        return parts[0]
    if parts[0].shape[1] > 1:
        return torch.cat(list(parts))
    # Inductor gives each part of a `cat` a loop and a tensor, which cost more than a few numbers.
    ends = list(accumulate(map(len, parts)))
    padded = (
        torch.constant_pad_nd(part, [0, 0, end - len(part), ends[-1] - end])
        for part, end in zip(parts, ends, strict=True)
    )
    return reduce(torch.add, padded)


def _products(group: Sequence[Product], width: int) -> Tensor:
    """Compute products whose rows come from the same tables, with one op for each factor."""
    factors = [
        _picked(rows[0].table, [row.index for row in rows]).double()
        for rows in zip(*(product.rows for product in group), strict=True)
    ]
    numbers = torch.tensor([[product.coefficient] for product in group], dtype=torch.float64)
    if not factors:
        return numbers.expand(-1, width)
    return reduce(torch.mul, factors if (numbers == 1).all() else [*factors, numbers])


def _picked(table: Tensor, indexes: list[int]) -> Tensor:
    """Select rows of a table, as a view where that is possible."""
    first, count = indexes[0], len(indexes)
    if indexes == list(range(first, first + count)):
        return table if count == len(table) else table.narrow(0, first, count)
    if indexes == [first] * count:
        return table.narrow(0, first, 1).expand(count, -1)
    return table.index_select(0, torch.tensor(indexes))
