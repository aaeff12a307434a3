"""Turns Dynamo's graph of Python calls into the ATen graph that capture reads."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node, traceback

from mhc_export.torch_internals import dynamo
from mhc_export.torch_internals.symbolic import (
    enable_python_dispatcher,
    fake_mode_of,
    make_fx,
    traced_value,
)

DEVICES = ("cpu", "cuda")


class Retracer:
    """Traces a graph from Dynamo for inference, with the same inputs in the same order."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        # With dynamic=True even an eps is an input. These floats were fixed at their values.
        self.floats: list[torch.SymFloat] = []
        self.autocasts: set[str] = set()  # the devices on which autocast was ever on
        self.changes_modes = False  # whether the graph leaves autocast switched over

    def to_aten(self, functional: bool) -> GraphModule:
        """Trace the graph into ATen ops.

        A `functional` graph shows autocast's casts, and writes only at its end. It also has its
        operators taken apart, which hides some of their meaning.
        """
        inputs = self.module.graph.find_nodes(op="placeholder")
        values = [dynamo.recorded_value(node) for node in inputs]
        with fake_mode_of(values), traceback.preserve_node_meta(), torch.no_grad():
            if not functional:
                return make_fx(lambda *given: self._run(given), pre_dispatch=True)(*values)
            # Only torch's Python rules take every operator apart at symbolic sizes.
            with enable_python_dispatcher():
                traced = make_fx(lambda *given: self._run(given))(*values)
                # A second trace, as some operators write in place only once they are taken apart.
                run = torch.func.functionalize(Interpreter(traced).run)
                with autocast_off():
                    return make_fx(lambda *given: run(*given))(*values)

    def _run(self, inputs: tuple[Any, ...]) -> Any:
        """Run the graph, and undo any change to autocast that it leaves behind."""
        before = _autocast_state()
        try:
            return _Runner(self.module, self).run(*inputs)
        finally:
            if _autocast_state() != before:
                self.changes_modes = True
                for device, (enabled, dtype) in before.items():
                    torch.set_autocast_enabled(device, enabled)
                    torch.set_autocast_dtype(device, dtype)


class _Runner(Interpreter):
    """Runs one graph or subgraph, and leaves out what matters only to gradients."""

    def __init__(self, module: GraphModule, tracer: Retracer) -> None:
        super().__init__(module)
        self.tracer, self.extra_traceback = tracer, False

    def run_node(self, node: Node) -> Any:
        self.tracer.autocasts.update(filter(torch.is_autocast_enabled, DEVICES))
        number = dynamo.recorded_value(node)
        reads_float = node.target == "item" and isinstance(number, torch.SymFloat)
        if reads_float and (value := traced_value(number)) is not None:
            self.tracer.floats.append(number)
            return float(value)
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is dynamo.SET_GRAD_MODE:
            return None
        if target is dynamo.READ_DATA:
            return args[0].detach()
        if call := dynamo.plain_call(target, args):
            return _Runner(call[0], self.tracer).run(*call[1])
        return super().call_function(target, args, kwargs)


def _autocast_state() -> dict[str, tuple[bool, torch.dtype]]:
    return {d: (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in DEVICES}


@contextmanager
def autocast_off() -> Iterator[None]:
    """Switch autocast off wherever it is on."""
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield
