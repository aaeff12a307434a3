"""An exported file as a model that transformers' own `generate` can drive."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from mhc_export.errors import InputError
from mhc_export.files import user_path
from mhc_export.generation import folder
from mhc_export.generation.settings import generation_settings
from mhc_export.generation.steps import Cache, Stepper


class OnnxDecoder(PreTrainedModel, GenerationMixin):
    """A file that was exported with `--kv-cache`, with the `generate` of a transformers model.

    Args:
        path: The file, or a folder that holds only one. The generation settings beside it apply.
        library: A kernel library, or the folder that `kernels` wrote. By default the one that
            was exported with the file, or else a cached build.
        threads: How many ONNX Runtime may use. By default, one for each core.

    Raises:
        InputError: The file cannot be read, or has no cache.
        UnavailableError: Its runtime or a compiler is missing.
    """

    _is_stateful = True  # so transformers refuses assisted generation, which undoes steps

    def __init__(
        self,
        path: str | os.PathLike[str],
        library: str | os.PathLike[str] | None = None,
        threads: int | None = None,
    ) -> None:
        file = folder.model_in(user_path(path))
        stepper = Stepper(file, user_path(library) if library else None, threads)
        super().__init__(PreTrainedConfig(vocab_size=stepper.vocabulary))
        self.stepper, self.generation_config = stepper, generation_settings(file.parent)
        self.eval()

    @property
    def device(self) -> torch.device:
        """Where tokens and logits are, whichever device runs the file."""
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the logits, whichever the file computes in."""
        return torch.float32

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False  # `forward` makes the cache

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = True,
        return_dict: bool = True,
    ) -> CausalLMOutputWithPast:
        """Return the logits of the new tokens, and the cache, which is updated.

        `attention_mask` covers the tokens in the cache too. Positions follow from it.
        """
        cache = Cache() if cache is None else cache
        if not isinstance(cache, Cache):
            raise InputError(f"A {type(cache).__name__} is no cache that this model returned.")
        mask = None if attention_mask is None else attention_mask.numpy()
        logits = self.stepper.step(input_ids.numpy(), mask, cache).astype(np.float32, copy=False)
        kept: Any = None if use_cache is False else cache
        return CausalLMOutputWithPast(logits=torch.from_numpy(logits), cache=kept)  # type: ignore[arg-type]
