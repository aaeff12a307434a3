"""Sums the statistics of each site, batch by batch."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mhc_export.diagnosis import token_signals
from mhc_export.diagnosis.readings import SiteReading
from mhc_export.diagnosis.report import SiteSignals

_CHUNK = 1 << 20  # elements of the streams that are widened at a time
# Copies stay this close, relative to their peak, through many mixes that treat them alike.
_ROUNDING = 1e-5


class Signals:
    """A `Reader` that sums each site's statistics. Its memory does not grow with the tokens."""

    def __init__(self) -> None:
        self._sites: dict[str, _Totals] = {}
        self.mask: np.ndarray | None = None  # of the current batch; False for padding
        self.mask_ignored = False
        self.widths: set[int] = set()

    def __call__(self, reading: SiteReading) -> None:
        *tokens, m, h = reading.streams.shape
        if m < 2 or not reading.streams.numel():
            return
        self.widths.add(h)
        keep = kept_tokens(self.mask, tuple(tokens))
        self.mask_ignored |= keep is None and self.mask is not None
        if reading.name not in self._sites:
            self._sites[reading.name] = _Totals(reading)
        plain = torch.autocast(reading.streams.device.type, enabled=False)
        with plain, np.errstate(all="ignore"):  # NaN is a finding
            self._sites[reading.name].add(reading, keep)

    def results(self) -> tuple[SiteSignals, ...]:
        """Return the signals of each site that was read, in the model's order."""
        return tuple(totals.result() for totals in self._sites.values())


def padding_mask(inputs: Mapping[str, Tensor]) -> np.ndarray | None:
    """Return a mask that is False for padding, if an input `attention_mask` marks any.

    By transformers' convention, that input is [batch, seq], and holds 0 or 1.
    """
    for name, tensor in inputs.items():
        named = name.rpartition(".")[2] == "attention_mask" and tensor.ndim == 2
        if named and ((tensor == 0) | (tensor == 1)).all() and not tensor.all():
            return tensor.bool().numpy(force=True)
    return None


def kept_tokens(mask: np.ndarray | None, tokens: tuple[int, ...]) -> np.ndarray | None:
    """Flatten a [batch, seq] mask in the order of these token axes. None if it does not fit."""
    if mask is None:
        return None
    if tokens in (mask.shape, (mask.size,)):
        return mask.flatten()
    return mask.T.flatten() if tokens == mask.T.shape else None


def number(value: float) -> float | None:
    """Round a value to fp32's seven digits for a report, or return None if it is not finite."""
    return float(f"{value:.7g}") if math.isfinite(value) else None


class _Totals:
    def __init__(self, first: SiteReading) -> None:
        self.name, self.kind, self.m = first.name, first.kind, first.streams.shape[-2]
        self.rounds = first.sinkhorn.recipe.sinkhorn_iters if first.sinkhorn else None
        self.tokens, self.differ, self.peak = 0, False, 0.0
        self.sums: dict[str, Any] = defaultdict(float)
        self.errors: dict[int, float] = defaultdict(float)

    def add(self, reading: SiteReading, keep: np.ndarray | None) -> None:
        m, h = reading.streams.shape[-2:]
        streams = reading.streams.reshape(-1, m, h)
        low, high = map(float, streams.aminmax())
        self.peak = np.max([self.peak, -low, high])  # with padding, whose overflow would spread

        means, centred = _moments(streams)
        products = centred + h * means * means[:, None]
        # A token whose streams are all zero has no direction, and would pass for orthogonal.
        live = products.trace() != 0
        keep = live if keep is None else live & keep
        if not (count := int(keep.sum())):
            return
        self.tokens += count
        self.differ = self.differ or _differ(streams, keep)

        values = token_signals.likeness(products, centred)
        for name, gate in (("pre_entropy", reading.pre), ("post_entropy", reading.post)):
            if gate is not None:
                values[name] = token_signals.entropy(_by_token(gate, m))
        if reading.comb is not None:
            comb = _by_token(reading.comb, m, m)
            values |= token_signals.distances(comb)
        if reading.sinkhorn:
            first, form, recipe = reading.sinkhorn
            for rounds, early in token_signals.shortened(_by_token(first, m, m), form, recipe):
                self.errors[rounds] = abs(early - comb).max(initial=self.errors[rounds], where=keep)
        for name, value in values.items():
            same = value.shape[-1] == 1  # a static matrix serves every token
            self.sums[name] += count * value[..., 0] if same else value.sum(-1, where=keep)

    def result(self) -> SiteSignals:
        means = {name: total / self.tokens for name, total in self.sums.items()}
        pairs, missing = np.triu_indices(self.m, 1), np.full((self.m, self.m), np.nan)
        cosines, pearsons = (
            means.pop(name, missing)[pairs].clip(-1, 1) for name in ("cosines", "pearsons")
        )
        return SiteSignals(
            name=self.name,
            kind=self.kind,
            streams=self.m,
            tokens=self.tokens,
            differ=self.differ,
            finite=math.isfinite(self.peak),
            cosine=number(cosines.mean()),
            pearson=number(pearsons.mean()),
            pair_cosines=tuple(map(number, cosines)),
            pair_pearsons=tuple(map(number, pearsons)),
            peak=number(self.peak),
            sinkhorn_rounds=self.rounds,
            sinkhorn_errors={rounds: number(error) for rounds, error in self.errors.items()},
            **{name: number(mean) for name, mean in means.items()},
        )


def _by_token(tensor: Tensor, *shape: int) -> np.ndarray:
    """Turn a tensor [..., *shape] into an fp64 array [*shape, T]."""
    flat = tensor.float().numpy(force=True).reshape(-1, math.prod(shape))
    return np.ascontiguousarray(flat.T, np.float64).reshape(*shape, -1)


def _moments(streams: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return each stream's mean [M, T], and the dot products of the streams less their means."""
    m, h = streams.shape[1:]
    means, centred = [], []
    for part in streams.split(max(_CHUNK // (m * h), 1)):
        means.append(part.mean(-1, keepdim=True, dtype=torch.float32))
        deviations = part.float() - means[-1]
        centred.append(deviations @ deviations.mT)
    return _by_token(torch.cat(means), m), _by_token(torch.cat(centred), m, m)


def _differ(streams: Tensor, keep: np.ndarray) -> bool:
    """Return whether any token's streams are further apart than rounding explains, or are NaN."""
    first = streams[:, 0].float()
    allowed = max(_ROUNDING, torch.finfo(streams.dtype).eps) * first.abs().amax(-1)
    return any(
        not ((other - first).abs().amax(-1) <= allowed).numpy(force=True)[keep].all()
        for other in streams.unbind(1)[1:]
    )
