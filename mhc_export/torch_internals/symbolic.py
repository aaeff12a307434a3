"""Tracing: fake tensors, symbolic sizes, and the settings of torch.export."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from traceback import StackSummary
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.experimental import _config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.fx.proxy import TracerBase
from torch.utils._sympy import functions as size_functions
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from mhc_export.patching import replaced

__all__ = [
    "DataDependentOutputException",
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "GuardOnDataDependentSymNode",
    "ShapeEnv",
    "ValueRanges",
    "bound_sympy",
    "detect_fake_mode",
    "enable_python_dispatcher",
    "int_oo",
    "make_fx",
    "size_functions",
]


def assume(condition: Any) -> None:
    """Tell the tracer that a relation between sizes holds. Run eagerly, it is checked."""
    torch._check(condition)


def size_oblivious() -> AbstractContextManager[Any]:
    """Keep the tracer from assuming that no dynamic size is 0 or 1."""
    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def no_fake_tensor_cache() -> AbstractContextManager[Any]:
    """Turn off a cache whose entries cost more than they save when sizes are symbolic."""
    from torch._dynamo import config

    return config.patch(fake_tensor_cache_enabled=False)  # type: ignore[attr-defined]


def recorded_frames(choose: Callable[[StackSummary], StackSummary]) -> AbstractContextManager[Any]:
    """Let `choose` pick the frames that the tracer records for each node."""

    def filter_frames(self: TracerBase, user_stack_summary: StackSummary) -> StackSummary:
        return choose(user_stack_summary)

    return replaced(TracerBase, "_filter_traceback_frames", filter_frames)


def traced_value(node: Node) -> Any:
    """The fake tensor or symbolic number that Dynamo recorded for an input of its graph."""
    return node.meta["example_value"]


def inductor(module: GraphModule, inputs: Sequence[Any], mode: str | None, options: Any) -> Any:
    """Compile a graph from Dynamo as the default backend of `torch.compile` does."""
    return torch._TorchCompileInductorWrapper(mode, options, None)(module, inputs)


def saved_guards_of(program: ExportedProgram) -> list[str]:
    """The Python source of the shape guards that were saved with `program`."""
    return program._guards_code
