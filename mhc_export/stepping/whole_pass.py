"""What a step must give: the model's own forward pass over the whole text, with no padding.

A step's inputs do not hold the earlier tokens. So every cache that is drawn here is that of a
prefix of one of a few fixed texts, and the reference puts the same prefix before the new tokens.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mhc_export.stepping.plan import StepPlan
from mhc_export.stepping.replay import Replay, Values
from mhc_export.trace.tracing import Traced
from mhc_export.trees import tensors_in

_TEXTS = 3  # the rows of a batch take turns among them
_PERIOD = 251  # tokens, after which a text repeats
_EXACT = 1e-5  # of a cache's largest entry; a cache that is further off was rounded to 16 bits


class WholePass:
    """Draws the inputs of steps, and gives their right results."""

    def __init__(self, whole: Traced, output: int, plan: StepPlan, limit: int | None) -> None:
        self.whole, self.output, self.plan, self.limit = whole, output, plan, limit
        self._texts = self._drawn(_TEXTS, min(limit or _PERIOD, _PERIOD), seed=0)
        self._held: list[Tensor] = []  # the cache of each text, as far as it was needed

    def sample(self, sizes: Mapping[str, int], seed: int) -> tuple[Tensor, ...]:
        """Draw the inputs of a step. `total` is moved if it is too short for `seq`, or too long."""
        batch, length, total = sizes["batch"], sizes["seq"], sizes["total"]
        past = total - length if total > length else total - 1
        if self.limit:
            past = max(min(past, self.limit - length), 0)
        # Rows in turn have no padding, turns padded on the left, and a hole and right padding.
        mask = torch.ones(batch, past + length, dtype=torch.int64)
        mask[1::3, : past // 3] = mask[1::3, past : past + length // 2] = 0
        mask[2::3, past // 2 : past * 3 // 4] = mask[2::3, past + length - length // 3 :] = 0
        texts = torch.arange(batch).unsqueeze(1) % _TEXTS
        places = (mask[:, :past].cumsum(1) - 1).clamp_min(0)
        cache = (held[texts, :, places].transpose(1, 2) for held in self._cache(past))
        return self._drawn(batch, length, seed), mask, *(part.contiguous() for part in cache)

    def results(self, input_ids: Tensor, mask: Tensor, *cache: Tensor) -> dict[str, Any]:
        """Compute the right outputs of a step whose cache came from `sample`."""
        (batch, length), past = input_ids.shape, mask.shape[1] - input_ids.shape[1]
        present = [torch.nn.functional.pad(held, (0, 0, 0, length)) for held in cache]
        logits = None
        patterns, pattern_of = (mask != 0).unique(dim=0, return_inverse=True)
        for index, real in enumerate(patterns):
            rows = (pattern_of == index).nonzero()
            earlier, new = real[:past].nonzero()[:, 0], real[past:].nonzero()[:, 0]
            prefix = self._prefixes(len(earlier))[rows[:, 0] % _TEXTS]
            text = torch.cat((prefix, input_ids[rows, new]), 1)
            own, parts = self._pass(
                text, [held[rows, :, earlier].transpose(1, 2) for held in cache]
            )
            for held, part in zip(present, parts, strict=True):
                held[rows, :, past + new] = (
                    part[:, :, len(earlier) :].transpose(1, 2).to(held.dtype)
                )
            if logits is None:
                logits = own.new_zeros(batch, 1 if self.plan.last_only else length, own.shape[-1])
            if not self.plan.last_only:
                logits[rows, new] = own[:, len(earlier) :]
            elif real[-1]:
                logits[rows[:, 0]] = own.reshape(len(rows), 1, -1)
        names = (entry.name for entry in self.plan.entries)
        return {"logits": logits, "present": dict(zip(names, present, strict=True))}

    def _pass(self, text: Tensor, given: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the logits of the model's own code, and the keys and values of its graph.

        If the `given` cache was rounded, the effect of that on the whole graph is added.
        """
        logits = list(tensors_in(self.whole.forward(self._as_input(text))).values())[self.output]
        parts = self._graph_pass(text)
        if all(map(_starts_with, parts, given)):
            return logits, parts
        *parts, rounded = self._graph_pass(text, given, with_logits=True)
        return logits + (rounded - self._graph_pass(text, with_logits=True)[-1]), parts

    def _graph_pass(
        self, text: Tensor, given: Sequence[Tensor] = (), with_logits: bool = False
    ) -> list[Tensor]:
        graph, entries = self.plan.graph, self.plan.entries
        wanted = [entry.node for entry in entries] + [graph.logits] * with_logits
        replay = _Overwriting(self.plan, text, given)
        values = replay.run(wanted, {graph.ids: self._as_input(text)})
        parts = [entry.packed(value) for entry, value in zip(entries, values, strict=False)]
        return parts + values[len(entries) :]

    def _cache(self, length: int) -> list[Tensor]:
        """Return the keys and values of at least the first `length` tokens of each text."""
        if not self._held or self._held[0].shape[2] < length:
            ahead = length + length // 4 + 8
            with torch.no_grad():
                self._held = self._graph_pass(self._prefixes(min(ahead, self.limit or ahead)))
        return self._held

    def _prefixes(self, length: int) -> Tensor:
        return self._texts[:, torch.arange(length) % self._texts.shape[1]]

    def _drawn(self, batch: int, length: int, seed: int) -> Tensor:
        sizes = dict(zip(map(str, self.whole.axes[0]), (batch, length), strict=True))
        return self.whole.sample(sizes, seed)[0].long()

    def _as_input(self, text: Tensor) -> Tensor:
        return text.to(self.whole.example[0].dtype)


class _Overwriting(Replay):
    """A whole pass in which the first tokens have the `given` keys and values, if any."""

    def __init__(self, plan: StepPlan, text: Tensor, given: Sequence[Tensor]) -> None:
        super().__init__(plan.graph, *text.shape)
        self.given = {e.node: (e, held) for e, held in zip(plan.entries, given, strict=False)}

    def compute(self, node: Node, values: Values) -> Any:
        """Compute one node. If it is cached, put the given tokens in place of its first ones."""
        value = super().compute(node, values)
        if node not in self.given:
            return value
        entry, held = self.given[node]
        later = entry.packed(value)[:, :, held.shape[2] :]
        return entry.unpacked(torch.cat((held.to(later.dtype), later), 2))


def _starts_with(exact: Tensor, given: Tensor) -> bool:
    margin = _EXACT * exact.abs().max().item()
    return torch.allclose(given.to(exact.dtype), exact[:, :, : given.shape[2]], 0, margin)
