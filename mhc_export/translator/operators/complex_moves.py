"""Rewrites views and lookups of complex tensors, which ONNX holds as pairs of reals."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

aten = torch.ops.aten

# These only move the elements of their first argument, and onnxscript has them for reals alone.
_MOVES = {
    getattr(aten, name)
    for name in """
    alias broadcast_to chunk contiguous detach diagonal embedding expand flatten
    gather index index_select lift_fresh_copy narrow repeat repeat_interleave reshape select
    split split_with_sizes squeeze tile tril triu unbind unflatten unfold unsqueeze
    """.split()  # noqa: SIM905
}


def moves_complex(node: Node) -> bool:
    """Tell whether `node` moves the elements of a complex tensor, and so needs `by_parts`."""
    if getattr(node.target, "overloadpacket", None) not in _MOVES:
        return False
    return node.args[0].meta["val"].is_complex()  # type: ignore[union-attr]


def by_parts(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Apply `op` to the real and the imaginary part, and pair the results again."""
    pairs = torch.view_as_real(x.resolve_conj())
    real, imaginary = (op(pairs.select(-1, part), *args, **kwargs) for part in (0, 1))
    if isinstance(real, Tensor):
        return _paired(real, imaginary)
    return list(map(_paired, real, imaginary))


def _paired(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack((real, imaginary), -1))
