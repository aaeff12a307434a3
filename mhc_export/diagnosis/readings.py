"""What a site shows while a model runs, and what an ablation does to it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mhc_export import reference
from mhc_export.spec import Gate, Op, Recipe, Sinkhorn, Slot

_PARAMETERS = (Slot.FN, Slot.SCALE, Slot.BASE)


class FirstRound(NamedTuple):
    """The state of a named op's Sinkhorn, from which smaller round counts are tried."""

    comb: Tensor  # C after one round
    form: Sinkhorn
    recipe: Recipe


class SiteReading(NamedTuple):
    """The streams at one site, and the gates that it has."""

    name: str
    kind: str
    streams: Tensor  # [..., M, H]
    pre: Tensor | None = None  # [..., M, 1]
    post: Tensor | None = None  # [..., M, 1]
    comb: Tensor | None = None  # [..., M, M], or one [M, M] for all tokens
    sinkhorn: FirstRound | None = None


Reader = Callable[[SiteReading], None]


@dataclass(frozen=True)
class Change:
    """What an ablation does to the model as it runs."""

    action: str = ""  # "average", "keep", "rounds", or nothing
    number: int | None = None
    site: str | None = None  # None: at every site

    def alters(self, site: str) -> bool:
        """Return whether this ablation changes the streams at `site`."""
        return self.action in ("average", "keep") and self.site in (None, site)

    def streams(self, site: str, streams: Tensor) -> Tensor:
        """Return the streams that the model goes on with at `site`."""
        if not self.alters(site):
            return streams
        one = streams.mean(-2) if self.number is None else streams.select(-2, self.number)
        return one.unsqueeze(-2).expand_as(streams).contiguous()

    def recipe(self, recipe: Recipe) -> Recipe:
        """Return the recipe to run a site with, which may have fewer Sinkhorn rounds."""
        if self.action != "rounds" or self.number is None:
            return recipe
        return replace(recipe, sinkhorn_iters=min(self.number, recipe.sinkhorn_iters))


UNCHANGED = Change()


class ObservedModel(Protocol):
    """A model whose sites can be read and changed."""

    def __call__(
        self, inputs: Sequence[Tensor], read: Reader | None = None, change: Change = UNCHANGED
    ) -> tuple[Tensor, ...]:
        """Run the model on flat inputs, and show each site to `read` in turn."""


class Names:
    """Tells apart the sites of one forward pass that come from one module."""

    def __init__(self) -> None:
        self._uses = Counter[str]()

    def next(self, module: str) -> str:
        """Return the name of this module's next site."""
        module = module or "model"
        self._uses[module] += 1
        return module if self._uses[module] == 1 else f"{module}#{self._uses[module]}"


def read_mhc(
    reading: SiteReading, op: Op, recipe: Recipe, tensors: dict[Slot, Tensor]
) -> SiteReading:
    """Add the gates of a PRE or a HEAD, given its parameters and its outputs."""
    pre, post, comb = map(tensors.get, (Slot.PRE, Slot.POST_OUT, Slot.COMB_OUT))
    reading = reading._replace(pre=pre, post=post, comb=comb)
    if not op.groups:
        return reading
    # An op returns neither its own pre gate nor C after one round, so compute them.
    wide = torch.promote_types(reading.streams.dtype, torch.float32)
    parameters = {s: t.to(wide) for s, t in tensors.items() if s in _PARAMETERS}
    one_round = replace(recipe, sinkhorn_iters=1)
    own = reference.gates(op, one_round, reading.streams.to(wide), parameters)
    if op.gate is Gate.OWN:
        reading = reading._replace(pre=own.pre)
    if op.sinkhorn and not op.program and own.comb is not None:
        reading = reading._replace(sinkhorn=FirstRound(own.comb, op.sinkhorn, recipe))
    return reading
