"""`mhc_export.nn.load_grown`: opens a grown transformers model from its folder, for training."""

import os
from typing import Any

from transformers import GenerationConfig

from mhc_export.checkpoint.grown import split_grown
from mhc_export.checkpoint.state_dicts import read_state_dict
from mhc_export.errors import InputError
from mhc_export.failures import about, listed
from mhc_export.files import user_path
from mhc_export.hf.config import architectures, config_of, read_settings
from mhc_export.hf.pretrained import regrow_saved


def load_grown(folder: str | os.PathLike[str], **options: Any) -> Any:
    """Open what `save_pretrained` wrote for a model that `grow_mhc` had grown.

    Args:
        folder: holds config.json and the weights.
        options: go to transformers' `from_pretrained`, such as `dtype` or `attn_implementation`.

    Returns:
        The model, of its own transformers class and in eval mode. Its mHC weights are in fp32.

    Raises:
        InputError: the model was not grown, or a weight is missing or unexpected.
    """
    path = user_path(folder)
    config_path = path / "config.json"
    config = config_of(read_settings(config_path), config_path)
    architecture: Any = architectures(config, config_path)[0]
    with about(path):
        plain, gates = split_grown(read_state_dict(path))
        if not gates:
            raise InputError("was not grown. Open it with from_pretrained.")
        model, report = architecture.from_pretrained(
            None, config=config, state_dict=plain, output_loading_info=True, **options
        )
        if misfits := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise InputError(
                f"does not fit {architecture.__name__}: missing or unexpected are "
                f"{listed(misfits)}. Use the config and the weights of one checkpoint."
            )
        regrow_saved(model, gates)
    if model.can_generate() and (path / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(path)
    return model
