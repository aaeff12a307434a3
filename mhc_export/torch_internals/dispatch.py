"""Wraps torch's operators, their schemas, dispatch modes and trees of tensors."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only, tree_structure, tree_unflatten

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_structure",
    "tree_unflatten",
]

# The `__torch_function__` of a tensor subclass that acts in `__torch_dispatch__` alone.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def schema_of(op: Any) -> Any:
    """Return an operator's declared name, arguments and results."""
    return op._schema


def can_decompose(op: OpOverload) -> bool:
    """Whether torch defines this operator in terms of others."""
    return op._can_decompose()


def overload_of(custom_op: Any) -> OpOverload:
    """Return the operator behind a function that `torch.library.custom_op` decorates."""
    return custom_op._opoverload


def below_autograd() -> AbstractContextManager[Any]:
    """Let operators called inside skip their autograd kernels."""
    return torch._C._AutoDispatchBelowAutograd()


def has_tangents() -> bool:
    """Whether forward-mode differentiation is under way, so that any tensor may carry a tangent."""
    return torch.autograd.forward_ad._current_level >= 0


def wrapper_tensor(cls: Any, shape: Sequence[int], dtype: torch.dtype) -> Any:
    """Make an instance of the tensor subclass `cls` that has no storage of its own."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)


def rename_node(node: Node, name: str) -> None:
    """Give `node` this name, or a free one like it, and reserve that in its graph."""
    node._rename(name)
