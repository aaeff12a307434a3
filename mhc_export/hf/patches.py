"""Exportable forms that replace parts of transformers while a model is traced.

The mHC code is never among them.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import transformers
from torch import nn
from transformers import AttentionInterface

from mhc_export.errors import UnavailableError
from mhc_export.hf import experts, linear_attention, rotary, selection, unguarded
from mhc_export.torch_internals.symbolic import size_oblivious

_TESTED = "5.27.*"

_HY = {
    "prepare_indexer_keys": selection.prepare_indexer_keys,
    "select_indexer_tokens": selection.select_tokens,
}
_HYBRID = {
    "create_recurrent_attention_mask": linear_attention.padding_mask,
    "prepare_compression_groups": selection.prepare_compression_groups,
    "select_compression_indices": selection.select_tokens,
}
_QWEN = _HYBRID | {"torch_chunk_gated_delta_rule": linear_attention.delta_attention}

# For each model of transformers, the functions to replace.
_FUNCTIONS: Mapping[str, Mapping[str, Any]] = {
    "deepseek_v4": {
        "build_selection_mask": selection.build_selection_mask,
        "create_compression_mask": selection.recent_counts,
        "prepare_compression_groups": selection.prepare_compression_groups,
        "select_topk_indices": selection.select_topk_indices,
    },
    "hy_v4": {**_HY, "HYV4Attention.expand_kv": selection.expand_kv},
    "hy_v4_vl": {
        **_HY,
        "HYV4VLAttention.expand_kv": selection.expand_kv,
        "HYV4VLRotaryEmbedding.recomposition_frequencies": rotary.interleaved,
    },
    "glm5_next": {
        **_HYBRID,
        "Glm5NextTextAttention.expand_kv": selection.expand_kv,
        "chunk_kimi_delta_attention": linear_attention.delta_attention,
    },
    "qwen4": {**_QWEN, "Qwen4TextRotaryEmbedding.recomposition_frequencies": rotary.interleaved},
    "qwen4_moe": {
        **_QWEN,
        "Qwen4MoeTextRotaryEmbedding.recomposition_frequencies": rotary.interleaved,
    },
}


@contextmanager
def exportable(model: nn.Module) -> Iterator[None]:
    homes = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    functions = {"transformers.masking_utils.build_selection_mask": selection.build_selection_mask}
    for name, table in _FUNCTIONS.items():
        if (home := f"transformers.models.{name}.modeling_{name}") in homes:
            functions |= {f"{home}.{target}": function for target, function in table.items()}
    with ExitStack() as stack:
        # Otherwise torch assumes that no derived length, such as ceil(seq / 128), is 1.
        stack.enter_context(size_oblivious())
        stack.enter_context(unguarded.NoLayoutGuards())
        stack.enter_context(
            patch.dict(AttentionInterface._global_mapping, sdpa=unguarded.sdpa_attention)
        )
        for target, function in functions.items():
            stack.enter_context(_replaced(target, function))
        for module in filter(experts.has_experts, model.modules()):
            stack.enter_context(patch.object(module, "forward", partial(experts.mixture, module)))
        yield


def _replaced(target: str, function: Any) -> AbstractContextManager[Any]:
    try:
        resolve_name(target)
    except AttributeError as error:
        raise UnavailableError(
            f"transformers {transformers.__version__} has no {target}, which exporting this model "
            f"relies on. Run: pip install 'transformers=={_TESTED}'"
        ) from error
    return patch(target, function)
