"""Wraps the tables inside an `nn.Module`, and the class that `torch.compile` puts around one."""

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
    """Return the module's own parameters by name. Writing to this changes the module, unchecked."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's own buffers by name. Writing to this changes the module, unchecked."""
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's children by name. Writing to this changes the module, unchecked."""
    return module._modules


def unsaved_buffers(module: nn.Module) -> set[str]:
    """Return the names of the module's own buffers that its state dict leaves out."""
    return module._non_persistent_buffers_set


@contextmanager
def outside_modes() -> Iterator[None]:
    """Handle a module's tensors unseen by any tracer or mode that watches its computation."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def compiled_wrappers() -> tuple[type, ...]:
    """Return the class of compiled modules, or nothing if Dynamo has not been imported.

    No such module can exist before that, and importing Dynamo takes a second.
    """
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return (dynamo.OptimizedModule,) if dynamo else ()


def compile_error() -> type[Exception]:
    """Return the base class of the failures of `torch.compile`."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def with_forward(module: nn.Module, function: Callable[..., Any]) -> nn.Module:
    """Return a module that shares all of `module`'s attributes, and whose call runs `function`.

    Tracing it keeps the names of the weights.
    """

    class Root(nn.Module):
        # Properties win over the shared attributes. Calls skip the root's hooks, which
        # `function` runs itself.
        forward = _compiled_call_impl = property(lambda self: function)  # type: ignore[assignment]

    root = Root()
    root.__dict__ = module.__dict__
    return root
