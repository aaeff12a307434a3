"""Keeps Python's garbage collector from walking a large graph again and again as it is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLDS = (20_000, 10, 1000)  # young garbage is still freed; a full collection is rare


@contextmanager
def building_graphs() -> Iterator[None]:
    """Collect garbage less often. That saves about a tenth of the time to trace and translate."""
    usual = gc.get_threshold()
    if usual[0]:  # otherwise the caller has turned collection off
        gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
