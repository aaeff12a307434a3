"""Makes tracing record the line that computes each node."""

import re
import traceback
from contextlib import AbstractContextManager
from traceback import StackSummary
from typing import Any

from mhc_export.failures import is_model_code, model_line
from mhc_export.torch_internals.symbolic import recorded_frames

# Libraries that spell tensor operations for the user, whose line is the one that calls them.
# "<string>" is the name of the code that they generate.
_HELPERS = re.compile(r"[/\\](einops|einx|torch_einops_utils)[/\\]|^<string>$")


def innermost_lines() -> AbstractContextManager[Any]:
    """Return a context in which each node records the innermost line of the model's own code.

    By itself torch records only methods named `forward`, and not the functions they call.
    """

    def innermost(stack: StackSummary) -> StackSummary:
        own = (frame for frame in reversed(stack) if _is_own(frame.filename))
        return StackSummary.from_list([next(own, stack[-1])])

    return recorded_frames(innermost)


def current_line() -> str | None:
    """Return the innermost line of the model's own code that is running now."""
    return model_line(frame for frame in traceback.extract_stack() if _is_own(frame.filename))


def _is_own(filename: str) -> bool:
    return is_model_code(filename) and not _HELPERS.search(filename)
