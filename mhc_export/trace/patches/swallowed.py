"""Refuses a model that asks for a tensor's values while it is traced, and catches the failure.

The trace would then hold the `except` branch, which real inputs never take.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from mhc_export.errors import InputError
from mhc_export.failures import model_line
from mhc_export.torch_internals.symbolic import failures_to_read_values


@contextmanager
def refusing_swallowed_failures() -> Iterator[None]:
    """Watch one traced call, and raise InputError, with the line, if it caught such a failure."""
    with failures_to_read_values() as failures:
        yield
    for error in failures:
        # A traceback starts at the frame that caught it, which is often one of torch's own.
        if line := model_line(traceback.extract_tb(error.__traceback__)):
            raise InputError(
                "cannot be traced: Python code depends on a tensor's values, and catches the "
                "error that this gives in a trace, so the graph would take the wrong branch. "
                "Use torch.where or torch.cond there.\n"
                f"  at {line}"
            )
