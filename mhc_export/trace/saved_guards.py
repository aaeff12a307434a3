"""Restores the guards of a saved program, which it holds as Python source, without running them."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from mhc_export.checkpoint.allowed import RefusedError
from mhc_export.errors import InputError
from mhc_export.sizes import terms
from mhc_export.trees import flat_name, tensors_in

# Python's own forms of these would ask for the truth of each operand, and so add guards.
_SYMBOLIC: terms.Operations = {
    **terms.OPERATIONS,
    "and": lambda *values: functools.reduce(operator.and_, values),
    "or": lambda *values: functools.reduce(operator.or_, values),
    "not": torch.sym_not,
    "max": lambda *values: functools.reduce(torch.sym_max, values),
    "min": lambda *values: functools.reduce(torch.sym_min, values),
    "float": torch.sym_float,
}


def replay(guards: Sequence[str], arguments: dict[str, Any]) -> None:
    """Add `guards` to the shape environment of the fake tensors in `arguments`."""
    sizes = {
        f"L.{flat_name(keys)}.size.{index}": size
        for keys, tensor in tensors_in(arguments).items()
        for index, size in enumerate(tensor.shape)
    }
    for guard in guards:
        try:
            holds = terms.evaluate(terms.read(guard), sizes, _SYMBOLIC)
        except (ValueError, LookupError, TypeError) as error:
            raise RefusedError(f"the guard {guard[:100]!r}") from error
        if not holds:  # deciding this is what records the guard
            raise InputError(f"breaks its own guard {guard[:100]!r}. Export it again.")
