"""Reads config.json, and finds transformers' classes for it. No other code is ever loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import logging

from mhc_export.checkpoint.formats import read_json
from mhc_export.errors import InputError
from mhc_export.failures import first_line, quiet
from mhc_export.hf import config_limits

# These may name a kernel on the hub, which transformers would download and run.
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
_HEADS = ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")


def read_settings(path: Path) -> dict[str, Any]:
    """Read config.json, without the settings that would load code. Refuse absurd counts."""
    settings = read_json(path)
    with blaming(path):
        return _vetted(settings, "", path)


def config_of(settings: dict[str, Any], path: Path) -> Any:
    """Make transformers' config from the result of `read_settings(path)`."""
    kind = settings.get("model_type")
    if not isinstance(kind, str):
        raise InputError(
            f"{path}: has no model_type, so it is not a transformers config. "
            "For a model of your own, add --model my_model.py:build."
        )
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{path}: transformers {transformers.__version__} has no model_type {kind!r}, and code "
            "that comes with a model is never run. Upgrade transformers, or add "
            "--model my_model.py:build."
        )
    with blaming(path):
        config_class = transformers.CONFIG_MAPPING[kind]
        settings = config_class._decode_special_floats(settings)
        # The eager form reads one expert at a time, so mapped weights are never joined.
        return config_class.from_dict(settings, experts_implementation="eager")


def architectures(config: Any, path: Path) -> list[type]:
    """List the classes to try: the one in the config, or those with a head, then the bare one."""
    for name in config.architectures or ():
        named = getattr(transformers, str(name), None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return [named]
    tables = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS]
    tables.append(transformers.MODEL_MAPPING)
    found = [table[type(config)] for table in tables if type(config) in table]
    if not found:
        raise InputError(f'{path}: names no model class. List it under "architectures".')
    return [choice[0] if isinstance(choice, tuple) else choice for choice in found]


def skeleton(architecture: type, config: Any, source: Path | str) -> Any:
    """Build the model with no data in any tensor."""
    with blaming(source), config_limits.counting_modules(source), torch.device("meta"):
        return architecture(config).eval()


@contextmanager
def silenced() -> Iterator[None]:
    """Hold back the reports and progress bars of transformers, as we give our own."""
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with quiet():
            yield
    finally:
        if shown:
            logging.enable_progress_bar()


@contextmanager
def blaming(source: Path | str, fault: str = "does not describe a valid model") -> Iterator[None]:
    """Silence transformers, and report any error of its own as this `fault` of `source`."""
    try:
        with silenced():
            yield
    except InputError:
        raise
    except Exception as error:  # a bad value fails wherever it is first used
        cause = f"{first_line(error)} {first_line(error.__cause__) if error.__cause__ else ''}"
        raise InputError(
            f"{source}: {fault}: {type(error).__name__}: {cause.strip()}. "
            "Correct it, or download it again."
        ) from error


def _vetted(value: Any, key: str, path: Path) -> Any:
    """Copy a setting without the choices of implementation in it, and check its counts."""
    if isinstance(value, dict):
        return {
            name: _vetted(item, name, path)
            for name, item in value.items()
            if not any(word in name for word in _IMPLEMENTATIONS)
        }
    if isinstance(value, list):
        return [_vetted(item, key, path) for item in value]
    config_limits.check_setting(key, value, path)
    return value
