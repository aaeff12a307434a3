"""Turns a transformers folder, hub id or model into a `Loaded`."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from mhc_export.checkpoint.grown import split_grown
from mhc_export.checkpoint.state_dicts import read_state_dict
from mhc_export.errors import InputError
from mhc_export.hf import foreign, hub, only_mhc, pretrained, quantised
from mhc_export.hf.cache_layout import check_supported
from mhc_export.hf.calling import last_logits, without_cache
from mhc_export.hf.config import architectures, config_of, read_settings, skeleton
from mhc_export.hf.kv_cache import with_cache
from mhc_export.options import LoadOptions
from mhc_export.progress import step
from mhc_export.tensors import TORCH_DTYPES
from mhc_export.trace.inputs.specs import parse_specs
from mhc_export.trace.loaded import Loaded


def load(source: Path | str, inputs: Any, options: LoadOptions) -> Loaded:
    """Read a model: a folder, a state dict with config.json beside it, or (a str) a hub id.

    Whatever the config alone rules out is refused before any weight is fetched or read.
    """
    _check_options(inputs, options)
    if isinstance(source, str):
        remote = hub.Repository(source)
        config_path, some_weights = remote.config_file, remote.some_weights
    else:
        config_path = (source if source.is_dir() else source.parent) / "config.json"
        some_weights = partial(read_state_dict, source, options)
    settings, scheme = quantised.split_scheme(read_settings(config_path))
    dtype = _asked_dtype(options)
    if str(kind := settings.get("model_type")) in foreign.FAMILIES:
        if not options.only_mhc:
            raise InputError(
                f"is a {kind} model, whose sublayers cannot be exported. "
                "Add --only-mhc to export and check its mHC weights alone."
            )
        decoder = foreign.Decoder(settings, config_path)
        with step("Reading weights"):
            return only_mhc.foreign_stand_in(decoder, some_weights, dtype)
    config = config_of(settings, config_path)
    _check_config(config, options)
    with step("Reading weights"):
        if options.only_mhc:
            empty = skeleton(architectures(config, config_path)[0], config, config_path)
            return only_mhc.stand_in(empty, some_weights, dtype or config.dtype)
        quantised.check_scheme(scheme)
        path = remote.weights_file() if isinstance(source, str) else source
        weights, gates = split_grown(read_state_dict(path, options))
        weights = quantised.widened(weights, scheme, kept=not options.dequantize)
        if scheme:  # the dtype that transformers would dequantise to
            dtype = dtype or config.dtype or torch.bfloat16
        model = pretrained.from_weights(config, config_path, weights, dtype)
        pretrained.regrow_saved(model, gates)
    return _called(model, inputs, options)


def prepare(model: Any, inputs: Any, options: LoadOptions) -> Loaded:
    """Wrap a model that is in memory, without changing it."""
    _check_options(inputs, options)
    _check_config(model.config, options)
    dtype = _asked_dtype(options)
    if options.only_mhc:
        empty = skeleton(type(model), model.config, type(model).__name__)
        return only_mhc.stand_in(empty, lambda _: model.state_dict(), dtype or model.dtype)
    if getattr(model, "hf_quantizer", None) is not None:
        raise InputError(
            "is quantised, and runs on kernels that have no ONNX form. "
            "Give its folder or hub id instead, or add --only-mhc."
        )
    return _called(pretrained.in_dtype(model, dtype) if dtype else model, inputs, options)


def _check_options(inputs: Any, options: LoadOptions) -> None:
    if options.only_mhc and (options.kv_cache or options.last_logits):
        raise InputError(
            "--only-mhc leaves no attention for --kv-cache, and no logits. Give it alone."
        )
    if inputs is not None and (options.only_mhc or options.kv_cache):
        flag = "--only-mhc" if options.only_mhc else "--kv-cache"
        raise InputError(f"{flag} makes its own inputs. Leave out the example inputs.")


def _check_config(config: Any, options: LoadOptions) -> None:
    if options.only_mhc:
        only_mhc.check_family(config)
    if options.kv_cache:
        check_supported(config)


def _called(model: Any, inputs: Any, options: LoadOptions) -> Loaded:
    settings = last_logits(model) if options.last_logits else {}
    if options.kv_cache:
        return with_cache(model, settings)
    return without_cache(model, inputs, settings, parse_specs(options.input_specs))


def _asked_dtype(options: LoadOptions) -> torch.dtype | None:
    return TORCH_DTYPES[options.dtype] if options.dtype else None
