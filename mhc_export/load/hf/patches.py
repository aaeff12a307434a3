"""Exportable forms that replace parts of transformers while a model is traced.

The mHC code is never among them.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch.fx.experimental._config as shape_config
from torch import nn
from transformers import AttentionInterface

from mhc_export.load.hf import experts, linear_attention, selection, unguarded

# For each module of transformers, the functions to replace.
_FUNCTIONS: Mapping[str, Mapping[str, Callable[..., Any]]] = {
    "masking_utils": {"build_selection_mask": selection.build_selection_mask},
    "models.deepseek_v4.modeling_deepseek_v4": {
        "build_selection_mask": selection.build_selection_mask,
        "create_compression_mask": selection.recent_counts,
        "prepare_compression_groups": selection.prepare_compression_groups,
        "select_topk_indices": selection.select_topk_indices,
    },
    "models.hy_v4.modeling_hy_v4": {
        "HYV4Attention.expand_kv": selection.expand_kv,
        "prepare_indexer_keys": selection.prepare_indexer_keys,
        "select_indexer_tokens": selection.select_tokens,
    },
    "models.glm5_next.modeling_glm5_next": {
        "Glm5NextTextAttention.expand_kv": selection.expand_kv,
        "chunk_kimi_delta_attention": linear_attention.kimi_delta_attention,
        "create_recurrent_attention_mask": linear_attention.padding_mask,
        "prepare_compression_groups": selection.prepare_compression_groups,
        "select_compression_indices": selection.select_tokens,
    },
}


@contextmanager
def exportable(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        # Otherwise torch assumes that no derived length, such as ceil(seq / 128), is 1.
        stack.enter_context(shape_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        stack.enter_context(unguarded.NoLayoutGuards())
        stack.enter_context(
            patch.dict(AttentionInterface._global_mapping, sdpa=unguarded.sdpa_attention)
        )
        for name, functions in _FUNCTIONS.items():
            if home := sys.modules.get(f"transformers.{name}"):
                for target, function in functions.items():
                    stack.enter_context(patch(f"{home.__name__}.{target}", function))
        for module in filter(experts.has_experts, model.modules()):
            stack.enter_context(patch.object(module, "forward", partial(experts.mixture, module)))
        yield
