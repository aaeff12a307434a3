"""Replaces parts of transformers with exportable forms while a model is traced.

The mHC code is never among them.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from torch import nn
from transformers import AttentionInterface, masking_utils
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from mhc_export.hf import experts, linear_attention, rotary, selection, shared_keys, unguarded
from mhc_export.patching import replaced, replaced_entry
from mhc_export.torch_internals.symbolic import size_oblivious
from mhc_export.trace.patches.branches import choosing_kernels

_HY = {
    "prepare_indexer_keys": selection.prepare_indexer_keys,
    "select_indexer_tokens": selection.select_indexer_tokens,
}
_HYBRID = {
    "create_recurrent_attention_mask": linear_attention.padding_mask,
    "prepare_compression_groups": selection.prepare_disjoint_groups,
    "select_compression_indices": selection.select_compression_indices,
}
_QWEN = _HYBRID | {"torch_chunk_gated_delta_rule": linear_attention.delta_attention}

# Classes with these endings are linear attention, and choose another kernel for a single token.
_RECURRENT = ("LinearAttention", "GatedDeltaNet")

# For each model of transformers, the functions to replace.
FUNCTIONS: Mapping[str, Mapping[str, Any]] = {
    "deepseek_v4": {
        "build_selection_mask": selection.build_selection_mask,
        "create_compression_mask": selection.recent_counts,
        "eager_attention_forward": shared_keys.attention,
        "prepare_compression_groups": selection.prepare_compression_groups,
        "rotate_half": rotary.rotate_pairs,
        "select_topk_indices": selection.select_topk_indices,
    },
    "hy_v4": _HY,
    "hy_v4_vl": {
        **_HY,
        "HYV4VLRotaryEmbedding.recomposition_frequencies": rotary.interleaved,
    },
    "glm5_next": {
        **_HYBRID,
        "causal_conv1d_forward": linear_attention.causal_convolution,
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
    """Patch transformers, so that `model` can be traced for every length.

    Raises UnavailableError if a function to replace is not as in the tested transformers.
    """
    kinds: set[Any] = {kind for module in model.modules() for kind in type(module).__mro__}
    homes = {kind.__module__ for kind in kinds}
    targets: list[tuple[Any, str, Any]] = [
        (masking_utils, "build_selection_mask", selection.build_selection_mask),
        (ALL_EXPERTS_FUNCTIONS, "get_interface", experts.get_interface),
    ]
    targets += [
        (kind, "expand_kv", selection.expand_kv)  # every latent attention has a copy of it
        for kind in kinds
        if "expand_kv" in vars(kind) and kind.__module__.startswith("transformers.models.")
    ]
    for name, table in FUNCTIONS.items():
        if (home := f"transformers.models.{name}.modeling_{name}") in homes:
            module = import_module(home)
            for target, function in table.items():
                kind, _, attribute = target.rpartition(".")
                # If a class is gone, so is its method, and `replaced` says that.
                targets.append((getattr(module, kind, module), attribute, function))
    patched = {f"transformers.models.{name}.modeling_{name}" for name in FUNCTIONS}
    recurrent = (k for k in kinds if k.__module__ in patched and k.__name__.endswith(_RECURRENT))
    with ExitStack() as stack:
        stack.enter_context(choosing_kernels(kind.forward for kind in recurrent))
        # Otherwise torch assumes that no derived length, such as ceil(seq / 128), is 1.
        stack.enter_context(size_oblivious())
        stack.enter_context(unguarded.NoLayoutGuards())
        stack.enter_context(
            replaced_entry(AttentionInterface, "_global_mapping", "sdpa", unguarded.sdpa_attention)
        )
        for owner, attribute, function in targets:
            stack.enter_context(replaced(owner, attribute, function))
        yield
