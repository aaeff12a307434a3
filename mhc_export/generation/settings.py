"""Reads a folder's tokenizer and generation settings with transformers. No code is run."""

from pathlib import Path
from typing import Any

import transformers

from mhc_export.checkpoint.formats import read_json
from mhc_export.errors import InputError
from mhc_export.generation.folder import CONFIG, SETTINGS, VOCABULARIES
from mhc_export.hf.config import blaming, config_of, read_settings

# These choose among PyTorch's caches and outputs, of which a file has none.
_NOT_FOR_FILES = ("cache_implementation", "use_cache", "output_attentions", "output_hidden_states")


def generation_settings(folder: Path) -> Any:
    """Read the `GenerationConfig` in `folder`, or derive it from config.json, or use defaults."""
    path = next((folder / name for name in (SETTINGS, CONFIG) if (folder / name).exists()), None)
    if path is None:
        return transformers.GenerationConfig()
    with blaming(path, "holds no valid generation settings"):
        kept = {key: value for key, value in read_json(path).items() if key not in _NOT_FOR_FILES}
        kind = transformers.GenerationConfig
        return kind.from_dict(kept) if path.name == SETTINGS else kind.from_model_config(kept)


def tokenizer_in(folder: Path) -> Any:
    """Load the tokenizer whose files are in `folder`."""
    if not any((folder / name).is_file() for name in VOCABULARIES):
        raise InputError(
            f"{folder}: holds no tokenizer. Copy the model's tokenizer.json there, "
            "or name a folder that has one with --tokenizer."
        )
    path, config = folder / CONFIG, transformers.PreTrainedConfig()
    settings = read_settings(path) if path.exists() else {}
    if str(settings.get("model_type")) in transformers.CONFIG_MAPPING:  # it names the tokenizer
        config = config_of(settings, path)
    with blaming(folder, "its tokenizer cannot be read without running code, or is damaged"):
        return transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, local_files_only=True
        )
