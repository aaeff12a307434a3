"""What a rule is given, and how it is registered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mhc_export.capture import algebra
from mhc_export.capture.algebra import NoMatchError
from mhc_export.capture.grid import Grid, Operand, combine


@dataclass(frozen=True)
class Call:
    """One node, with grids, constants and numbers for its arguments."""

    target: Any
    name: str
    args: dict[str, Any]
    shape: Any  # of the result; a list of shapes if there are several
    streams: int
    width: int
    max_cells: int

    def grid(self, key: str = "input") -> Grid:
        if not isinstance(self.args[key], Grid):
            raise NoMatchError(f"mHC has no {self.name} of this form")
        return self.args[key]

    def add(self, a: Operand, b: Operand) -> Grid:
        return combine(np.add, a, b, self.max_cells)

    def mul(self, a: Operand, b: Operand) -> Any:
        if isinstance(a, Grid) or isinstance(b, Grid):
            return (
                a if isinstance(b, int) and b == 1 else combine(np.multiply, a, b, self.max_cells)
            )
        return _wide(a) * _wide(b)

    def dims(self) -> Sequence[int]:
        """The dimensions that a reduction names."""
        dim = self.args.get("dim")
        return [dim] if isinstance(dim, int) else dim or range(len(self.grid().dims))


Rule = Callable[[Call], Grid | list[Grid]]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _wide(x: Any) -> Any:
    return x.double() if isinstance(x, torch.Tensor) else x


def power(x: Operand, exponent: float) -> Any:
    if isinstance(x, Grid):
        return x.map(lambda cell: algebra.power(cell, exponent))
    return torch.as_tensor(x, dtype=torch.float64) ** exponent
