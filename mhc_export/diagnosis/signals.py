"""The statistics of each site, summed batch by batch."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from mhc_export.diagnosis.report import SiteSignals
from mhc_export.diagnosis.sites import Reading

_TINY = torch.finfo(torch.float32).tiny
# Copies stay this close, relative to their peak, through many mixes that treat them alike.
_ROUNDING = 1e-5


class Signals:
    """A reader of sites. Its memory does not grow with the number of tokens."""

    def __init__(self) -> None:
        self._sites: dict[str, _Totals] = {}
        self.mask: Tensor | None = None  # of the current batch; False for padding
        self.mask_ignored = False
        self.widths: set[int] = set()

    def __call__(self, reading: Reading) -> None:
        *tokens, m, h = reading.streams.shape
        if m < 2 or not reading.streams.numel():
            return
        self.widths.add(h)
        keep = kept_tokens(self.mask, tuple(tokens))
        self.mask_ignored |= keep is None and self.mask is not None
        if reading.name not in self._sites:
            self._sites[reading.name] = _Totals(reading)
        with torch.no_grad(), torch.autocast(reading.streams.device.type, enabled=False):
            self._sites[reading.name].add(reading, keep)

    def results(self) -> tuple[SiteSignals, ...]:
        return tuple(totals.result() for totals in self._sites.values())


def padding_mask(inputs: Mapping[str, Tensor]) -> Tensor | None:
    """False for padding, by transformers' convention: `attention_mask`, [batch, seq], 0 or 1."""
    for name, tensor in inputs.items():
        named = name.rpartition(".")[2] == "attention_mask" and tensor.ndim == 2
        if named and ((tensor == 0) | (tensor == 1)).all() and not tensor.all():
            return tensor.bool()
    return None


def kept_tokens(mask: Tensor | None, tokens: tuple[int, ...]) -> Tensor | None:
    """A [batch, seq] mask, flattened in the order of these token axes, if it fits them."""
    if mask is None:
        return None
    if tokens in (mask.shape, (mask.numel(),)):
        return mask.flatten()
    return mask.mT.flatten() if tokens == mask.mT.shape else None


def number(value: Tensor | float) -> float | None:
    """Seven digits are all that fp32 holds, and they keep logs short."""
    return float(f"{float(value):.7g}") if math.isfinite(value) else None


class _Totals:
    def __init__(self, first: Reading) -> None:
        self.name, self.kind, self.rounds = first.name, first.kind, first.rounds
        self.m = first.streams.shape[-2]
        self.fewer = tuple(first.shortened or ())
        self.tokens, self.differ = 0, False
        zero = torch.zeros((), dtype=torch.float64, device="cpu")
        self.sums: dict[str, Tensor] = defaultdict(lambda: zero)
        self.peak = self.errors = zero

    def add(self, reading: Reading, keep: Tensor | None) -> None:
        stored, m = reading.streams.dtype, self.m
        streams = reading.streams.reshape(-1, *reading.streams.shape[-2:]).float()
        low, high = streams.aminmax()
        peak = torch.maximum(-low, high)  # with padding, whose overflow would spread
        self.peak = torch.maximum(self.peak, peak.cpu())

        products, centred = _products(streams)
        # A token whose streams are all zero has no direction, and would pass for orthogonal.
        live = products.diagonal(dim1=1, dim2=2).sum(-1) != 0
        keep = live if keep is None else live & keep
        count = int(keep.sum())
        if not count:
            return
        rows = slice(None) if count == len(keep) else keep.nonzero()[:, 0]
        self.tokens += count
        self.differ = self.differ or _differ(streams[rows], stored)

        cosines = _normalised(products[rows])
        spanned = cosines.diagonal(dim1=1, dim2=2).sum(-1).square()
        values = {
            "cosines": cosines,
            "pearsons": _normalised(centred[rows]),
            "effective_streams": spanned / cosines.square().sum((1, 2)),
        }
        for name, gate in (("pre_entropy", reading.pre), ("post_entropy", reading.post)):
            if gate is not None:
                values[name] = _entropy(gate.reshape(-1, m)[rows].float())
        if reading.comb is not None:
            static = reading.rounds is None
            comb = reading.comb.reshape(-1, m, m).float()
            comb = comb if static else comb[rows]
            values |= {name: value.expand(count) for name, value in _distances(comb).items()}
            if reading.shortened:
                fewer = torch.stack(list(reading.shortened.values()))
                errors = (fewer.reshape(len(fewer), -1, m, m)[:, rows] - comb).abs()
                self.errors = torch.maximum(self.errors, errors.flatten(1).amax(1).cpu())
        for name, value in values.items():
            self.sums[name] = self.sums[name] + value.sum(0).cpu().double()

    def result(self) -> SiteSignals:
        means = {name: total / self.tokens for name, total in self.sums.items()}
        first, second = torch.triu_indices(self.m, self.m, 1, device="cpu")
        missing = torch.full((self.m, self.m), math.nan, device="cpu")
        cosines, pearsons = (
            means.pop(name, missing)[first, second] for name in ("cosines", "pearsons")
        )
        errors = self.errors.expand(len(self.fewer)).tolist()
        return SiteSignals(
            name=self.name,
            kind=self.kind,
            streams=self.m,
            tokens=self.tokens,
            differ=self.differ,
            finite=bool(self.peak.isfinite()),
            cosine=number(cosines.mean()),
            pearson=number(pearsons.mean()),
            pair_cosines=tuple(map(number, cosines.tolist())),
            pair_pearsons=tuple(map(number, pearsons.tolist())),
            peak=number(self.peak),
            sinkhorn_rounds=self.rounds,
            sinkhorn_errors=dict(zip(self.fewer, map(number, errors), strict=True)),
            **{name: number(mean) for name, mean in means.items()},
        )


def _products(streams: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's dot products of streams, and of streams less their means: [T, M, M]."""
    means = streams.mean(-1, keepdim=True)
    deviations = streams - means
    centred = deviations @ deviations.mT
    return centred + streams.shape[-1] * means * means.mT, centred


def _normalised(products: Tensor) -> Tensor:
    """A stream of zeros has a cosine of 0 with every other."""
    inverse = products.diagonal(dim1=1, dim2=2).clamp_min(_TINY).rsqrt()
    return (products * inverse[:, :, None] * inverse[:, None, :]).clamp(-1, 1)


def _differ(streams: Tensor, stored: torch.dtype) -> bool:
    """Whether any token's streams are further apart than rounding explains. NaN differs."""
    first = streams[:, 0]
    allowed = max(_ROUNDING, torch.finfo(stored).eps) * first.abs().amax(-1)
    return any(
        not ((other - first).abs().amax(-1) <= allowed).all() for other in streams.unbind(1)[1:]
    )


def _entropy(gates: Tensor) -> Tensor:
    """Of the gates [T, M] as shares of their sum, over the maximum."""
    gates = gates.abs().clamp_min(_TINY)
    shares = gates / gates.sum(-1, keepdim=True)
    return (shares * shares.clamp_min(_TINY).log()).sum(-1) / -math.log(gates.shape[-1])


def _distances(comb: Tensor) -> dict[str, Tensor]:
    m = comb.shape[-1]
    sums = torch.cat((comb.sum(1), comb.sum(2)), 1)
    negative = -comb.flatten(1).amin(1)
    return {
        "from_identity": (comb - torch.eye(m, device=comb.device)).flatten(1).norm(dim=1),
        "from_uniform": (comb - 1 / m).flatten(1).norm(dim=1),
        "from_doubly_stochastic": torch.maximum((sums - 1).abs().amax(1), negative),
    }
