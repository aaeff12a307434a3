"""Builds the canonical fn, scale and base from logits, whatever their layout in the model."""

from collections.abc import Sequence

import torch

from mhc_export.capture.formulas import Logit
from mhc_export.spec import Slot


def canonical_parameters(
    groups: Sequence[Sequence[Logit] | None], rows: Sequence[int], m: int, h: int
) -> dict[Slot, torch.Tensor]:
    """In fp64. A group that the model does not use is None, and gets zeros."""
    fn = torch.zeros(sum(rows), m, h, dtype=torch.float64)
    base = torch.zeros(sum(rows), dtype=torch.float64)
    scales = []
    for index, logits in enumerate(groups):
        coefficients = {term.coefficient for logit in logits or () for term in logit.terms}
        # Factors that differ within a group cannot be its scale, and go into fn.
        shared = len(coefficients) == 1
        scales.append(coefficients.pop() if shared else 1.0)
        for row, logit in enumerate(logits or (), start=sum(rows[:index])):
            base[row] = logit.bias
            for term in logit.terms:
                fn[row, term.stream] += term.vector(h, 1.0 if shared else term.coefficient)
    scale = torch.tensor(scales, dtype=torch.float64)
    return {Slot.FN: fn.flatten(1), Slot.SCALE: scale, Slot.BASE: base}
