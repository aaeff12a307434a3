"""Makes tracing record the line that computes each node."""

from contextlib import AbstractContextManager
from traceback import StackSummary
from typing import Any

from mhc_export.failures import is_model_code
from mhc_export.torch_internals.symbolic import recorded_frames


def innermost_lines() -> AbstractContextManager[Any]:
    """By itself torch records only methods named `forward`, and not the functions they call."""

    def innermost(stack: StackSummary) -> StackSummary:
        own = (frame for frame in reversed(stack) if is_model_code(frame.filename))
        return StackSummary.from_list([next(own, stack[-1])])

    return recorded_frames(innermost)
