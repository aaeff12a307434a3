"""From a transformers folder, hub id or model to a `Loaded`."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from mhc_export.checkpoint.state_dicts import read_state_dict
from mhc_export.errors import InputError
from mhc_export.hf import hub, only_mhc, pretrained
from mhc_export.hf.cache import with_cache
from mhc_export.hf.cache_layout import layout
from mhc_export.hf.calling import without_cache
from mhc_export.hf.config import architectures, read_config, skeleton
from mhc_export.options import LoadOptions
from mhc_export.progress import step
from mhc_export.tensors import TORCH_DTYPES
from mhc_export.trace.loaded import Loaded


def load(source: Path | str, inputs: Any, options: LoadOptions) -> Loaded:
    """`source` is a folder, a state dict with config.json beside it, or (a str) a hub id."""
    if isinstance(source, str):
        remote = hub.Repository(source)
        config_path, some_weights = remote.config_file, remote.some_weights
    else:
        config_path = (source if source.is_dir() else source.parent) / "config.json"
        some_weights = partial(read_state_dict, source, options)
    config = read_config(config_path)
    _check(config, options)
    with step("Reading weights"):
        if options.only_mhc:
            empty = skeleton(architectures(config, config_path)[0], config, config_path)
            return only_mhc.stand_in(empty, some_weights, _asked(options) or config.dtype, inputs)
        path = remote.weights_file() if isinstance(source, str) else source
        weights = read_state_dict(path, options)
        model = pretrained.from_weights(config, config_path, weights, _asked(options))
    return _called(model, inputs, options)


def prepare(model: Any, inputs: Any, options: LoadOptions) -> Loaded:
    """`model` is left as it is."""
    _check(model.config, options)
    dtype = _asked(options)
    if options.only_mhc:
        empty = skeleton(type(model), model.config, type(model).__name__)
        return only_mhc.stand_in(empty, lambda _: model.state_dict(), dtype or model.dtype, inputs)
    return _called(pretrained.in_dtype(model, dtype) if dtype else model, inputs, options)


def _check(config: Any, options: LoadOptions) -> None:
    """Refuse what the config alone rules out, before any weight is fetched or read."""
    if options.only_mhc and options.kv_cache:
        raise InputError("--only-mhc leaves no attention for --kv-cache. Give one of them.")
    if options.only_mhc:
        only_mhc.check_family(config)
    else:
        pretrained.check_unquantised(config)
    if options.kv_cache:
        layout(config)


def _called(model: Any, inputs: Any, options: LoadOptions) -> Loaded:
    return (with_cache if options.kv_cache else without_cache)(model, inputs)


def _asked(options: LoadOptions) -> torch.dtype | None:
    return TORCH_DTYPES[options.dtype] if options.dtype else None
