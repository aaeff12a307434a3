"""The sparse-attention bookkeeping of DeepSeek V4, HY V4, GLM and Qwen4, for every length.

Each public function stands in for one of transformers', and takes the same parameters. Those
branch on lengths, and use `cummax`, `searchsorted` and scatters that add, which ONNX or TensorRT
lack. Here `attention_mask` is mostly transformers' compression mask, called `counts`: how many real
tokens precede each position, [batch, total + 1].
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import create_compression_mask


def select_topk_indices(scores: Tensor, budget: int, deterministic: bool = False) -> Tensor:
    """Select exactly `budget` indices, with -1 for those that are not available.

    ONNX's TopK prefers the first of equal scores, so it is always `deterministic`.
    """
    best, indices = pad(scores, (0, budget), value=-torch.inf).topk(budget)
    return indices.masked_fill(best == -torch.inf, -1)


def build_selection_mask(topk_indices: Tensor, kv_length: int) -> Tensor:
    """Mark, for each query, which of `kv_length` keys it selected."""
    chosen = topk_indices.new_zeros(*topk_indices.shape[:-1], kv_length + 1, dtype=torch.int32)
    return chosen.scatter(-1, topk_indices + 1, 1)[..., 1:] > 0


def recent_counts(
    config: Any,
    inputs_embeds: Tensor,
    attention_mask: Tensor | None,
    cache: Any = None,
    layer_idx: int | None = None,
    group_size: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """Replace `create_compression_mask`: keep the new tokens' counts, all that DeepSeek reads."""
    counts = create_compression_mask(
        config, inputs_embeds, attention_mask, cache, layer_idx, group_size, cu_seq_lens_q, **kwargs
    )
    return last(counts, inputs_embeds.shape[1] + 1, 1)


def prepare_compression_groups(
    states: Tensor,
    attention_mask: Tensor,
    group_size: int,
    overlap_groups: int = 0,
    tail: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Group the real tokens, after those of `tail`. Return the groups, and the new open tail."""
    counts = attention_mask
    batch, length, width = states.shape
    groups, span = (length + group_size - 1) // group_size, (1 + overlap_groups) * group_size
    before, after = _around_new_tokens(counts, length)
    real, closed = after > before, full_groups(before[:, :1], group_size)

    # No token reaches the last slot, so padding writes its zeros there.
    slots = torch.where(real, before - (closed - overlap_groups) * group_size, -1)
    window = states.new_zeros(batch, span + groups * group_size, width)
    window = with_rows(window, slots, states.masked_fill(~real.unsqueeze(-1), 0))
    if tail is not None:
        window = window + pad(tail, (0, 0, 0, groups * group_size))

    members = torch.arange(span)
    still_open = (full_groups(counts[:, -1:], group_size) - closed) * group_size + members
    return (
        window[:, torch.arange(groups).unsqueeze(1) * group_size + members],
        window.gather(1, still_open.unsqueeze(-1).expand(-1, -1, width)),
    )


def prepare_disjoint_groups(
    states: Tensor,
    attention_mask: Tensor,
    group_size: int,
    tail: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Replace `prepare_compression_groups` of GLM and Qwen4, whose groups never overlap."""
    return prepare_compression_groups(states, attention_mask, group_size, 0, tail, **kwargs)


def prepare_indexer_keys(keys: Tensor, attention_mask: Tensor, **kwargs: Any) -> Tensor:
    """Reorder HY's keys, so that those of real tokens come first."""
    return prepare_compression_groups(keys, attention_mask, 1, **kwargs)[0].squeeze(2)


def select_indexer_tokens(
    scores: Tensor, attention_mask: Tensor, budget: int, **kwargs: Any
) -> Tensor:
    """Choose HY's keys for each query. Return their positions, or -1."""
    return select_compression_indices(scores, attention_mask, budget, 1, **kwargs)


def select_compression_indices(
    scores: Tensor,
    attention_mask: Tensor,
    budget: int,
    group_size: int,
    include_tail: bool = True,
    **kwargs: Any,
) -> Tensor:
    """Choose GLM's or Qwen4's keys for each query, by groups. Return their positions, or -1."""
    counts = attention_mask
    before, after = _around_new_tokens(counts, scores.shape[1])
    visible = torch.where(after > before, after, 0).unsqueeze(-1)
    complete, members = full_groups(visible, group_size), torch.arange(group_size)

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


def expand_kv(self: Any, kv_nope: Tensor, k_rot: Tensor) -> tuple[Tensor, Tensor]:
    """Compute a latent attention's keys and values, without writes into an empty tensor."""
    widths = (self.qk_nope_head_dim, self.v_head_dim)
    heads = self.kv_b_proj(kv_nope.squeeze(1)).unflatten(-1, (-1, sum(widths))).transpose(1, 2)
    keys, values = heads.split(widths, -1)
    if k_rot.shape[-1]:
        keys = torch.cat((keys, k_rot.expand(-1, keys.shape[1], -1, -1)), -1)
    return keys, values


def full_groups(counts: Tensor, group_size: int) -> Tensor:
    """Return `counts // group_size`. No count is negative, so ONNX's one Div will do."""
    return counts.div(group_size, rounding_mode="trunc")


def last(tensor: Tensor, count: int, axis: int) -> Tensor:
    """Take the last `count` entries on an axis. A slice would make the trace compare lengths."""
    return tensor.index_select(axis, torch.arange(count) + (tensor.shape[axis] - count))


def with_rows(table: Tensor, places: Tensor, rows: Tensor) -> Tensor:
    """Copy `table` [batch, n, width] with `rows` written at `places`; -1 is the last place."""
    places = torch.where(places < 0, table.shape[1] - 1, places)
    return table.scatter(1, places.unsqueeze(-1).expand_as(rows), rows)


def _around_new_tokens(counts: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return the count before, and the count after, each of the last `length` tokens."""
    new = torch.arange(length) + (counts.shape[1] - length)
    return counts.index_select(1, new - 1), counts.index_select(1, new)
