"""The sparse-attention bookkeeping of DeepSeek V4, HY V4, GLM and Qwen4, for every length.

Each function stands in for transformers' of the same name. Those branch on lengths, and use
`cummax`, `searchsorted` and scatters that add, which ONNX or TensorRT lack. `counts` is
transformers' compression mask: how many real tokens precede each position, [batch, total + 1].
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import create_compression_mask


def select_topk_indices(scores: Tensor, budget: int) -> Tensor:
    """Always `budget` indices, with -1 for those that are not available."""
    best, indices = pad(scores, (0, budget), value=-torch.inf).topk(budget)
    return indices.masked_fill(best == -torch.inf, -1)


def build_selection_mask(topk_indices: Tensor, kv_length: int) -> Tensor:
    chosen = topk_indices.new_zeros(*topk_indices.shape[:-1], kv_length + 1, dtype=torch.int32)
    return chosen.scatter(-1, topk_indices + 1, 1)[..., 1:] > 0


def recent_counts(inputs_embeds: Tensor, **kwargs: Any) -> Tensor:
    """`create_compression_mask`, cut to the new tokens' counts. DeepSeek reads no others."""
    counts = create_compression_mask(inputs_embeds=inputs_embeds, **kwargs)
    kept = inputs_embeds.shape[1] + 1
    return counts.index_select(1, torch.arange(kept) + (counts.shape[1] - kept))


def prepare_compression_groups(
    states: Tensor,
    counts: Tensor,
    group_size: int,
    overlap_groups: int = 0,
    tail: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Real tokens in groups, after those of `tail`; and the group that is still open."""
    batch, length, width = states.shape
    groups, span = (length + group_size - 1) // group_size, (1 + overlap_groups) * group_size
    before, after = _around_new_tokens(counts, length)
    real, closed = after > before, before[:, :1] // group_size

    # No token reaches the last slot, so padding writes its zeros there.
    slots = torch.where(real, before - (closed - overlap_groups) * group_size, -1)
    window = states.new_zeros(batch, span + groups * group_size, width)
    window = with_rows(window, slots, states.masked_fill(~real.unsqueeze(-1), 0))
    if tail is not None:
        window = window + pad(tail, (0, 0, 0, groups * group_size))

    members = torch.arange(span)
    still_open = (counts[:, -1:] // group_size - closed) * group_size + members
    return (
        window[:, torch.arange(groups).unsqueeze(1) * group_size + members],
        window.gather(1, still_open.unsqueeze(-1).expand(-1, -1, width)),
    )


def prepare_indexer_keys(keys: Tensor, counts: Tensor, **kwargs: Any) -> Tensor:
    return prepare_compression_groups(keys, counts, 1)[0].squeeze(2)


def select_tokens(
    scores: Tensor,
    counts: Tensor,
    budget: int,
    group_size: int = 1,
    include_tail: bool = True,
    **kwargs: Any,
) -> Tensor:
    """HY's `select_indexer_tokens` and GLM's `select_compression_indices`: positions, or -1."""
    before, after = _around_new_tokens(counts, scores.shape[1])
    visible = torch.where(after > before, after, 0).unsqueeze(-1)
    complete, members = visible // group_size, torch.arange(group_size)

    scores = scores.masked_fill(torch.arange(scores.shape[-1]) >= complete, -torch.inf)
    groups = select_topk_indices(scores, budget // group_size)
    ranks = (groups.unsqueeze(-1) * group_size + members).flatten(-2).clamp_min(-1)
    if include_tail and group_size > 1:
        rest = complete * group_size + members[:-1]
        ranks = torch.cat((ranks, rest.masked_fill(rest >= visible, -1)), -1)

    # Entry r + 1 is the position of the real token of rank r. Padding writes -1 to entry 0.
    real = counts[:, 1:] > counts[:, :-1]
    positions = torch.full_like(counts, -1).scatter(
        1, torch.where(real, counts[:, 1:], 0), torch.where(real, torch.arange(real.shape[1]), -1)
    )
    return positions.gather(1, ranks.flatten(1) + 1).view(ranks.shape)


def expand_kv(attention: Any, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    """The method of HY's and GLM's attention, without its writes into an empty tensor."""
    widths = (attention.qk_nope_head_dim, attention.v_head_dim)
    heads = attention.kv_b_proj(latent.squeeze(1)).unflatten(-1, (-1, sum(widths))).transpose(1, 2)
    keys, values = heads.split(widths, -1)
    if rotary.shape[-1]:
        keys = torch.cat((keys, rotary.expand(-1, keys.shape[1], -1, -1)), -1)
    return keys, values


def with_rows(table: Tensor, places: Tensor, rows: Tensor) -> Tensor:
    """`table` [batch, n, width] with `rows` written at `places`; -1 is the last place."""
    places = torch.where(places < 0, table.shape[1] - 1, places)
    return table.scatter(1, places.unsqueeze(-1).expand_as(rows), rows)


def _around_new_tokens(counts: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The count before, and the count after, each of the last `length` tokens."""
    new = torch.arange(length) + (counts.shape[1] - length)
    return counts.index_select(1, new - 1), counts.index_select(1, new)
