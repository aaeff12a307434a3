"""Chooses the way from each kind of MODEL to a `Loaded` or a `Traced`."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from mhc_export.checkpoint import sources, weights
from mhc_export.checkpoint.distributed import is_distributed
from mhc_export.checkpoint.formats import Format, format_of
from mhc_export.checkpoint.user_code import UserCode
from mhc_export.checkpoint.wrappers import unwrapped
from mhc_export.errors import InputError, needing_transformers
from mhc_export.failures import about, listed
from mhc_export.files import note_input, user_path
from mhc_export.options import LoadOptions
from mhc_export.progress import log, step
from mhc_export.spec import DType
from mhc_export.tensors import TORCH_DTYPES
from mhc_export.trace.inputs.examples import from_example, from_specs
from mhc_export.trace.inputs.infer import infer_inputs
from mhc_export.trace.inputs.specs import InputSpec, parse_specs, reshaped
from mhc_export.trace.loaded import Loaded
from mhc_export.trace.programs import from_program
from mhc_export.trace.state import StateWatch, write_to_copies
from mhc_export.trace.tracing import Traced, trace_loaded

Model = Path | str | nn.Module | ExportedProgram

_DEFAULTS = LoadOptions()
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".pt", ".pth", ".pt2", ".bin", ".ckpt", ".safetensors", ".json", ".onnx", ".pkl")


def load(
    model: Model,
    inputs: Any = None,
    options: LoadOptions = _DEFAULTS,
    watch: StateWatch | None = None,
) -> Loaded:
    """Return a model with its inputs, ready to run. An in-memory model is never changed."""
    specs = parse_specs(options.input_specs)
    code = sources.user_code(options)
    from_file = inputs is None and options.sample_inputs is not None
    if from_file and options.sample_inputs:
        inputs = sources.read_sample_inputs(
            user_path(options.sample_inputs), code, options.trust_pickle
        )
    with _reporting(model):
        loaded = _load(model, inputs, specs, code, options, watch or StateWatch())
    if from_file and loaded.example_origin == "user":
        return replace(loaded, example_origin="file")
    return loaded


def trace(
    model: Model, inputs: Any = None, options: LoadOptions = _DEFAULTS, *, for_export: bool = True
) -> Traced:
    """Return a model with its inputs and its graph, which can be run without changing the model.

    With `for_export`, a model that keeps state or is random is refused.
    """
    watch = StateWatch()
    loaded = load(model, inputs, options, watch)
    with _reporting(model):
        return _traced(loaded, watch, for_export)


def _traced(loaded: Loaded, watch: StateWatch, for_export: bool = True) -> Traced:
    try:
        traced = loaded if isinstance(loaded, Traced) else trace_loaded(loaded)
    except InputError:
        watch.judge_changes()
        raise
    if for_export:
        watch.judge(traced)
    write_to_copies(traced.program)
    return traced


@contextmanager
def _reporting(model: Model) -> Iterator[None]:
    name = Path(model) if isinstance(model, str | os.PathLike) else type(model).__name__
    with needing_transformers(name), about(name):
        yield


def _load(
    model: Any,
    inputs: Any,
    specs: Sequence[InputSpec],
    code: UserCode,
    options: LoadOptions,
    watch: StateWatch,
) -> Loaded:
    saved = None
    if isinstance(model, str | os.PathLike):
        source = _located(model)
        if not isinstance(source, Path) or _left_to_transformers(source, options):
            return watch.watched(_from_transformers(source, inputs, specs, options))
        with step(f"Reading {source.name}"):
            model, saved = sources.open_file(source, code, options)
        if isinstance(model, dict):
            if _has_config(source):
                return watch.watched(_from_transformers(source, inputs, specs, options))
            raise InputError(
                "is a state dict: weights without the model's code. "
                f"{sources.suggest_factory(code, 'Add')} "
                "For a transformers model, put its config.json in the same folder."
            )
    if isinstance(model, nn.Module):
        model = _ready(model)
        if _is_from_transformers(model):
            return watch.watched(_from_transformers(model, inputs, specs, options))
    elif not isinstance(model, ExportedProgram):
        raise InputError("is not a path, a hub id, an nn.Module or an ExportedProgram.")
    if flags := options.transformers_flags():
        raise InputError(f"{flags[0]} is for transformers models. Leave it out for this one.")

    def call(model: nn.Module | ExportedProgram) -> Loaded:
        if isinstance(model, ExportedProgram):
            loaded: Loaded = from_program(model, inputs, specs)
        else:
            loaded = watch.watched(_from_module(model, inputs, specs, saved, code))
        if not options.kv_cache:
            return loaded
        from mhc_export.stepping.entry import with_cache

        return with_cache(_traced(loaded, watch))

    if options.dtype is None:
        return call(model)
    from mhc_export.capture.dtypes import in_dtype

    loaded, dtype = call(model), TORCH_DTYPES[DType(options.dtype)]
    if not options.kv_cache:
        return in_dtype(loaded, dtype, call)
    # Converting works out shapes again, and must no more assume a filled cache than tracing did.
    with loaded.tracing():
        return in_dtype(trace_loaded(loaded), dtype, call)


def _located(model: Any) -> Path | str:
    """Return the model's path if that exists, and otherwise its hub id."""
    path = user_path(model)
    if path.exists():
        note_input(path, path.parent if path.is_file() and _has_config(path) else None)
        return path.parent if path.name == "config.json" else path
    text = os.fspath(model)
    local = path.parent.is_dir() or path.suffix.lower() in _FILE_SUFFIXES
    if isinstance(model, str) and _HUB_ID.fullmatch(text) and not local:
        return text
    raise InputError("no such file or folder. Check the path; a hub id is written owner/name.")


def _has_config(path: Path) -> bool:
    return os.path.lexists((path if path.is_dir() else path.parent) / "config.json")


def _left_to_transformers(path: Path, options: LoadOptions) -> bool:
    """Return whether the path can hold only weights, so that reading it here would tell nothing."""
    if options.factory:
        return False
    bare = (
        path.is_dir()
        or is_distributed(path)
        or format_of(path) in (Format.SAFETENSORS, Format.JSON)
    )
    return bare and (_has_config(path) or options.only_mhc)


def _is_from_transformers(module: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__)


def _from_transformers(
    model: Path | str | nn.Module, inputs: Any, specs: Sequence[InputSpec], options: LoadOptions
) -> Loaded:
    from mhc_export.hf import entry

    if isinstance(model, nn.Module):
        loaded = entry.prepare(model, inputs, options)
    else:
        loaded = entry.load(model, inputs, options)
    return reshaped(loaded, specs) if specs else loaded


def _ready(module: nn.Module) -> nn.Module:
    module = unwrapped(module)
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise InputError("holds TorchScript, which has no ATen graph. Use the original module.")
    if hollow := weights.hollow_tensors(module):
        raise InputError(f"has no data for {listed(hollow)}. Load its weights first.")
    return weights.on_cpu(module)


def _from_module(
    module: nn.Module, inputs: Any, specs: Sequence[InputSpec], saved: Any, code: UserCode
) -> Loaded:
    specs = _under_own_name(module, specs)
    if inputs is not None:
        return from_example(module, inputs, "user", specs)
    if specs:
        return from_specs(module, specs)
    example = sources.offered_example(module, saved, code)
    return infer_inputs(module) if example is None else from_example(module, example, "file")


def _under_own_name(module: nn.Module, specs: Sequence[InputSpec]) -> Sequence[InputSpec]:
    """Give a lone --input the name of the first argument, if `forward` has none of its name."""
    parameters: Mapping[str, inspect.Parameter] = inspect.signature(module.forward).parameters
    first = next(iter(parameters.values()), None)
    if len(specs) != 1 or first is None or specs[0].name.partition(".")[0] in parameters:
        return specs
    if first.kind is first.VAR_KEYWORD:
        return specs
    name = f"{first.name}.0" if first.kind is first.VAR_POSITIONAL else first.name
    log.info("The input keeps the model's own name, %s.", name)
    return [replace(specs[0], name=name)]
