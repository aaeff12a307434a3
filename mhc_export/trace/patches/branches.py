"""Records each question that a model's own Python code asks about a size while it is traced.

torch's guards do not hold these. It traces as if no size were 1, so `if batch == 1` leaves no
guard, and it does not repeat a guard that it has already made for the sake of a stride.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from mhc_export.failures import is_model_code
from mhc_export.torch_internals.symbolic import watching_sizes
from mhc_export.trace.patches.source_lines import current_line

_OVERLOOKED: ContextVar[frozenset[CodeType]] = ContextVar("overlooked", default=frozenset())


@dataclass
class Branches:
    """The answers about sizes that the model's code relied on in one trace.

    Each answer is a claim: a sympy relation between torch's symbols, such as `s0 != 1`.
    """

    claims: dict[Any, None] = field(default_factory=dict)  # an ordered set
    guards: set[Any] = field(default_factory=set)  # those of torch's guards that they brought
    fixed_at: dict[int, str] = field(default_factory=dict)  # where each size became fixed


@contextmanager
def recording() -> Iterator[Branches]:
    """Record the branches of one trace. The record that this gives fills as the model runs."""
    record = Branches()

    def answered(asker: FrameType, claim: Any, guards: list[Any]) -> None:
        if is_model_code(asker.f_code.co_filename) and asker.f_code not in _OVERLOOKED.get():
            record.claims[claim] = None
            record.guards.update(guards)

    def fixed(size: int) -> None:
        if size not in record.fixed_at and (line := current_line()):
            record.fixed_at[size] = f"at {line}"

    with watching_sizes(answered, fixed):
        yield record


@contextmanager
def choosing_kernels(functions: Iterable[Callable[..., Any]]) -> Iterator[None]:
    """Declare that these functions branch on a size only to choose between equal kernels.

    That saves a trace of the other branch. The check still runs the size that takes it.
    """
    token = _OVERLOOKED.set(frozenset(inspect.unwrap(f).__code__ for f in functions))
    try:
        yield
    finally:
        _OVERLOOKED.reset(token)
