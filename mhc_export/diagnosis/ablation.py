"""Measures how the output changes when streams are averaged or dropped, or Sinkhorn is cut."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mhc_export.diagnosis.readings import UNCHANGED, Change, ObservedModel
from mhc_export.diagnosis.report import Ablation, SiteSignals
from mhc_export.diagnosis.settings import Ablations, Settings
from mhc_export.diagnosis.signals import kept_tokens, number
from mhc_export.errors import InputError
from mhc_export.failures import describe
from mhc_export.progress import step

_CHUNK = 1 << 22  # elements of the output that are compared at a time, in fp64


def changes(sites: Sequence[SiteSignals], scope: Ablations) -> Iterator[Change]:
    """Yield the ablations that `scope` asks for at these sites."""
    if scope == Ablations.NONE or not sites:
        return
    yield Change("average")
    yield from (Change("keep", i) for i in range(min(site.streams for site in sites)))
    fewer = {rounds for site in sites for rounds in site.sinkhorn_errors}
    yield from (Change("rounds", rounds) for rounds in sorted(fewer))
    for site in sites if scope != Ablations.MODEL else ():
        yield Change("average", site=site.name)
        if scope == Ablations.FULL:
            yield from (Change("keep", i, site.name) for i in range(site.streams))


class Ablator:
    """Sums the effect of each change, batch by batch."""

    def __init__(self, settings: Settings, output: int | None, logits: bool) -> None:
        self.settings, self.output, self.logits = settings, output, logits
        self.batches = 0
        self._sums: dict[Change, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def add(
        self,
        run: ObservedModel,
        inputs: tuple[Tensor, ...],
        outputs: tuple[Tensor, ...],
        mask: np.ndarray | None,
        wanted: Sequence[Change],
    ) -> None:
        """Run one batch with each wanted change, and compare with its unchanged `outputs`."""
        self.batches += 1
        with step("Ablating", len(wanted) + 1) as advance:
            for change in (UNCHANGED, *wanted):
                changed = outputs if change is UNCHANGED else run(inputs, None, change)
                sums = self._sums[change]
                if self.output is not None and change is not UNCHANGED:
                    self._compare(outputs[self.output], changed[self.output], mask, sums)
                if self.settings.metric:
                    rows = len(inputs[0]) if inputs[0].ndim else 1
                    sums["metric"] += rows * self._judge(changed, inputs)
                    sums["rows"] += rows
                advance(1)

    def _judge(self, outputs: tuple[Tensor, ...], inputs: tuple[Tensor, ...]) -> float:
        assert self.settings.metric
        try:
            copies = (tuple(tensor.clone() for tensor in group) for group in (outputs, inputs))
            return float(self.settings.metric(*copies))
        except Exception as error:
            raise InputError(
                f"the metric failed: {describe(error)}\n"
                "It is called as metric(outputs, inputs), with two tuples, and returns a number."
            ) from error

    def _compare(
        self, output: Tensor, changed: Tensor, mask: np.ndarray | None, sums: dict[str, float]
    ) -> None:
        keep = kept_tokens(mask, tuple(output.shape[:-1]))
        output, changed = (torch.atleast_2d(t).flatten(0, -2) for t in (output, changed))
        if keep is not None:
            output, changed = output[keep], changed[keep]
        rows = max(_CHUNK // max(output.shape[-1], 1), 1)
        for old, new in zip(output.split(rows), changed.split(rows), strict=True):
            old, new = old.double(), new.double()
            allowed = old != -math.inf  # logits may rule classes out
            sums["change"] += (new - old).where(allowed, 0).square().sum().item()
            sums["size"] += old.where(allowed, 0).square().sum().item()
            if self.logits:
                p, q = old.log_softmax(-1), new.log_softmax(-1)
                same = (old.argmax(-1) == new.argmax(-1)) & ~(p + q).isnan().any(-1)
                sums["kl"] += (p.exp() * (p - q)).where(allowed, 0).sum().item()
                sums["same"] += same.sum().item()
                sums["tokens"] += len(old)

    def metric(self, change: Change = UNCHANGED) -> float | None:
        """Return the mean of the user's metric under one change, or None if there is no metric."""
        return self._ratio(change, "metric", "rows")

    def results(self, sites: Sequence[SiteSignals]) -> Iterator[Ablation]:
        """Yield the effect of each change, over all batches so far."""
        indices: dict[str | None, int] = {site.name: index for index, site in enumerate(sites)}
        for change in [change for change in self._sums if change is not UNCHANGED]:
            squared = self._ratio(change, "change", "size")
            yield Ablation(
                action=change.action,
                number=change.number,
                site=indices.get(change.site),
                relative_change=squared and number(math.sqrt(squared)),
                kl=self._ratio(change, "kl", "tokens"),
                top1_agreement=self._ratio(change, "same", "tokens"),
                metric=self.metric(change),
            )

    def _ratio(self, change: Change, total: str, count: str) -> float | None:
        sums = self._sums[change]
        return number(sums[total] / sums[count]) if sums[count] else None
