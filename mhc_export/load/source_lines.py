"""Makes tracing record the line that computes each node."""

from contextlib import AbstractContextManager
from traceback import StackSummary
from typing import Any
from unittest import mock

from torch.fx.proxy import TracerBase

from mhc_export.load.failures import is_model_code


def innermost_lines() -> AbstractContextManager[Any]:
    """By itself torch records only methods named `forward`, and not the functions they call."""

    def innermost(tracer: TracerBase, stack: StackSummary) -> StackSummary:
        own = (frame for frame in reversed(stack) if is_model_code(frame.filename))
        return StackSummary.from_list([next(own, stack[-1])])

    return mock.patch.object(TracerBase, "_filter_traceback_frames", innermost, create=True)
