"""Refuses mHC weights that no kernel can compute with."""

from collections.abc import Iterable

import torch
from torch.fx import Node

from mhc_export.capture.facts import Facts
from mhc_export.errors import InputError


def refuse_broken_weights(facts: Facts, nodes: Iterable[Node]) -> None:
    """Raise InputError if one of these nodes is a parameter with NaN or infinite values."""
    for path, tensor in (facts.stored[node] for node in nodes if node in facts.stored):
        if isinstance(tensor, torch.nn.Parameter) and not tensor.isfinite().all():
            raise InputError(
                f"the mHC weight {path} holds NaN or infinite values. "
                "Use a checkpoint from before the training diverged."
            )
