"""Logs the signals of `diagnose` during training."""

import os
from pathlib import Path
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

from mhc_export.diagnosis.report import Snapshot
from mhc_export.diagnosis.training_log import LogWriter
from mhc_export.errors import InputError
from mhc_export.progress import log


class Monitor:
    """Logs how alike a model's streams are while it trains, for `diagnose` to plot.

    It makes a pass of its own, in eval mode, so it leaves training exactly as it would be.

    Args:
        model: the model that is being trained.
        inputs: one call of it, such as a held-out batch.
        path: the log. An earlier one is continued.
        every: the number of steps between two records.

    Raises:
        InputError: `path` cannot be written, or is a file of another kind.
    """

    def __init__(
        self, model: nn.Module, inputs: Any, path: str | os.PathLike[str], every: int = 100
    ) -> None:
        if every < 1:
            raise InputError(f"every is {every}, and must be at least 1.")
        self.model, self.inputs, self.every = model, inputs, every
        self._writer = LogWriter(Path(path))
        self._collapsed = False

    def step(self, step: int, **metrics: SupportsFloat) -> Snapshot | None:
        """Log a record if one is due. Call it at each step, with `metrics` such as the loss."""
        return None if step % self.every else self.record(step, **metrics)

    def record(self, step: int, **metrics: SupportsFloat) -> Snapshot:
        """Log now, whether or not it is due."""
        from mhc_export.diagnosis.live import live_signals
        from mhc_export.diagnosis.signals import number

        with torch.random.fork_rng(devices=[]):
            sites = live_signals(self.model, self.inputs)
        values = {
            name: number(float(value.detach() if isinstance(value, Tensor) else value))
            for name, value in metrics.items()
        }
        snapshot = Snapshot(f"step {int(step)}", int(step), sites, values)
        self._writer.append(snapshot)
        if snapshot.first_collapsed_site is not None and not self._collapsed:
            name = sites[snapshot.first_collapsed_site].name
            log.warning("Step %d: the streams are collapsed from %s on.", step, name)
        self._collapsed = snapshot.collapsed
        return snapshot
