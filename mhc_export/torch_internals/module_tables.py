"""The tables inside an `nn.Module`, and the wrapper that `torch.compile` puts around one."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

# The attributes in which a module keeps its parameters, buffers and children.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters by name. Writing to it changes the module, with no checks."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The module's own buffers by name. Writing to it changes the module, with no checks."""
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    """The module's children by name. Writing to it changes the module, with no checks."""
    return module._modules


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of the module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


@contextmanager
def outside_modes() -> Iterator[None]:
    """Handle a module's tensors unseen by any tracer or mode that watches its computation."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def compiled_wrappers() -> tuple[type, ...]:
    """The class of a compiled module, if one can exist. Importing it would take a second."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return (dynamo.OptimizedModule,) if dynamo else ()


def compile_error() -> type[Exception]:
    """The base class of the failures of `torch.compile`."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def with_forward(module: nn.Module, function: Callable[..., Any]) -> nn.Module:
    """A root with `module`'s own attributes, so that weights keep their names, and a flat call."""

    class Root(nn.Module):
        # Properties win over the shared attributes. Calls skip the root's hooks, which
        # `function` runs itself.
        forward = _compiled_call_impl = property(lambda self: function)  # type: ignore[assignment]

    root = Root()
    root.__dict__ = module.__dict__
    return root
