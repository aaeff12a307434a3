"""Makes tracing record the line that computes each node."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from traceback import StackSummary
from typing import Any
from unittest import mock

import torch
from torch.fx.proxy import TracerBase

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"


def innermost_lines() -> AbstractContextManager[Any]:
    """By itself torch records only methods named `forward`, and not the functions they call."""

    def innermost(tracer: TracerBase, stack: StackSummary) -> StackSummary:
        own = (frame for frame in reversed(stack) if not frame.filename.startswith(_TORCH))
        return StackSummary.from_list([next(own, stack[-1])])

    return mock.patch.object(TracerBase, "_filter_traceback_frames", innermost, create=True)
