"""Shows the builder's progress, and lets Ctrl-C stop it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mhc_export.progress import step


@contextmanager
def monitored(trt: Any, config: Any) -> Iterator[None]:
    """Show the progress of a build with `config`. Raises KeyboardInterrupt after a Ctrl-C."""
    phases: dict[str, tuple[ExitStack, Callable[[float], None]]] = {}
    interrupted = threading.Event()

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            self.phase_finish(name)
            stack = ExitStack()
            phases[name] = stack, stack.enter_context(step(name, steps))

        def step_complete(self, name: str, index: int) -> bool:
            if name in phases:
                phases[name][1](1)
            return not interrupted.is_set()

        def phase_finish(self, name: str) -> None:
            if name in phases:
                phases.pop(name)[0].close()

    config.progress_monitor = monitor = Monitor()
    with ExitStack() as stack:
        # The bindings swallow an exception from a callback, which is where Python would raise it.
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            before = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
            stack.callback(signal.signal, signal.SIGINT, before)
        stack.enter_context(step("Building the engine"))
        try:
            yield
        finally:
            for name in list(phases):
                monitor.phase_finish(name)
    if interrupted.is_set():
        raise KeyboardInterrupt
