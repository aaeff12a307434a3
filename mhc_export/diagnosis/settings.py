"""What a user can choose about a diagnosis."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from mhc_export.errors import InputError

# Given one batch's outputs and inputs, as flat tuples of tensors, it returns a number.
Metric = Callable[[tuple[Any, ...], tuple[Any, ...]], Any]


class Ablations(StrEnum):
    """How many ablations to run. Each choice includes those before it."""

    NONE = "none"
    MODEL = "model"  # at all sites together
    SITES = "sites"  # also: average the streams at each site alone
    FULL = "full"  # also: keep each stream at each site alone


@dataclass(frozen=True)
class Settings:
    """The choices that reach the measuring. `diagnose` describes each."""

    ablations: Ablations = Ablations.SITES
    metric: Metric | None = None
    logits: bool | None = None
    batch_size: int = 8
    ablation_batches: int = 2

    def __post_init__(self) -> None:
        if self.ablations not in tuple(Ablations):
            raise InputError(f"ablations is {self.ablations!r}. Choose {', '.join(Ablations)}.")
        if min(self.batch_size, self.ablation_batches) < 1:
            raise InputError("batch_size and ablation_batches must be at least 1.")
        if self.metric and self.ablations == Ablations.NONE:
            raise InputError("A metric judges ablations, which are turned off. Leave one out.")
