"""Opens the model at a path, with the user's code, and finds example inputs that came with it."""

import inspect
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from torch.export import ExportedProgram

from mhc_export.checkpoint import weights
from mhc_export.checkpoint.budget import MAX_REPEATED_BYTES
from mhc_export.checkpoint.distributed import is_distributed
from mhc_export.checkpoint.formats import Format, format_of, zip_records
from mhc_export.checkpoint.state_dicts import (
    EXAMPLE_NAMES,
    StateDict,
    find_model,
    read_saved,
)
from mhc_export.checkpoint.unknown import refuse_unknown
from mhc_export.checkpoint.user_code import UserCode, import_code, lookup, noting_opened_files
from mhc_export.checkpoint.wrappers import unwrapped
from mhc_export.errors import InputError, MhcError
from mhc_export.failures import about, describe, first_line, listed
from mhc_export.options import LoadOptions
from mhc_export.progress import log
from mhc_export.tensors import to_torch
from mhc_export.trees import tensors_in


class Opened(NamedTuple):
    """The model in a file."""

    model: nn.Module | ExportedProgram | StateDict
    saved: Any = None  # all that the file held


def user_code(options: LoadOptions) -> UserCode:
    """Import the files of `--model` and `--code`, in that order."""
    file = (options.factory or "").rpartition(":")[0]
    if options.factory and not file and not options.code:
        raise InputError(f"--model {options.factory} names no function. Write my_model.py:build.")
    files = [Path(file)] if file else []
    code = [options.code] if isinstance(options.code, str | Path) else options.code
    return import_code([*files, *map(Path, code)])


def open_file(path: Path, code: UserCode, options: LoadOptions) -> Opened:
    """Read the model at `path`, building it with `--model` if that is given."""
    if not (path.is_dir() or is_distributed(path)) and format_of(path) is Format.PROGRAM:
        from mhc_export.checkpoint.archives import read_program

        if options.factory:
            raise InputError("is a saved program, which needs no --model. Leave that out.")
        return Opened(read_program(path, code, options.trust_pickle))
    saved = read_saved(path, code, options.trust_pickle)
    model = find_model(saved)
    if options.factory:
        state = model.state_dict() if isinstance(model, nn.Module) else model
        model = _built(options.factory, code, state)
    return Opened(model, saved)


def _built(factory: str, code: UserCode, state: StateDict) -> nn.Module:
    name = factory.rpartition(":")[2]
    builders = [found for file in code.named if (found := lookup(file, name)) is not None]
    if not builders:
        raise InputError(
            f"{code.named[0].__file__}: has no {name!r}. {suggest_factory(code, 'Try')}"
        )
    try:
        with weights.empty_parameters():
            module = _call(factory, builders[0])
    except InputError as error:
        reason = first_line(error.__cause__ or error)
    else:
        weights.assign(module, state)
        if not (hollow := weights.hollow_tensors(module)):
            return module
        reason = f"{listed(hollow)} would stay empty"
    module = _call(factory, builders[0])
    log.warning("%s needs real weights to start from, so it was built in memory: %s.", name, reason)
    weights.assign(module, state)
    return module


def _call(factory: str, builder: Any) -> nn.Module:
    try:
        with noting_opened_files():
            module = builder if isinstance(builder, nn.Module) else builder()
    except MhcError:
        raise
    except Exception as error:
        raise InputError(
            f"--model {factory} failed: {describe(error)}\n"
            "Name a function that takes no arguments and returns the nn.Module."
        ) from error
    if not isinstance(module, nn.Module):
        raise InputError(f"--model {factory} gave a {type(module).__name__}, not an nn.Module.")
    return unwrapped(module)


def suggest_factory(code: UserCode, verb: str) -> str:
    """Return a sentence that suggests the `--model` most likely to build the user's model."""
    file, name = "my_model.py", "build"
    for module in code.named[:1]:
        file = module.__file__ or file
        own = [(k, v) for k, v in vars(module).items() if code.defines(v)]
        functions = [k for k, _ in own if k.startswith(("build", "make", "create"))]
        classes = [k for k, v in own if isinstance(v, type) and issubclass(v, nn.Module)]
        name = [name, *classes, *functions][-1]
    return f"{verb} --model {file}:{name}, naming a function or class that builds the model."


def offered_example(module: nn.Module, saved: Any, code: UserCode) -> Any:
    """Return example inputs from the checkpoint, the module or the user's files, if any."""
    for name in (*EXAMPLE_NAMES, "get_example_inputs", "dummy_inputs"):
        offers = [saved.get(name)] if isinstance(saved, Mapping) else []
        offers += [getattr(owner, name, None) for owner in (module, *code.named)]
        for offer in offers:
            example = _called(name, offer) if inspect.isroutine(offer) else offer
            if tensors_in(example):
                refuse_unknown(example)
                return example
    return None


def _called(name: str, function: Any) -> Any:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return None  # a helper of the user's that wants arguments
    try:
        with noting_opened_files():
            return function()
    except MhcError:
        raise
    except Exception as error:
        raise InputError(f"{name}() failed: {describe(error)}\nUse --input instead.") from error


def read_sample_inputs(path: Path, code: UserCode, trusted: bool) -> Any:
    """Read the file of `--sample-inputs`: a tensor, or tensors by position or by name."""
    with about(path):
        if format_of(path) is not Format.NUMPY:
            inputs = read_saved(path, code, trusted)
        else:
            inputs = _read_numpy(path)
        refuse_unknown(inputs)
        if not tensors_in(inputs):
            raise InputError("holds no tensor. Save a tensor, or a tuple or dict of them.")
        return inputs


def _read_numpy(path: Path) -> Any:
    records = zip_records(path).values() if zipfile.is_zipfile(path) else ()
    if sum(info.file_size for info in records) > path.stat().st_size + MAX_REPEATED_BYTES:
        raise InputError(
            f"unpacks to over {MAX_REPEATED_BYTES >> 20} MiB more than its size. "
            "Save a smaller example, or save it with numpy.savez."
        )
    try:
        arrays = np.load(path, allow_pickle=False)
        if isinstance(arrays, np.ndarray):
            return to_torch(arrays)
        with arrays:
            tensors = {name: to_torch(array) for name, array in arrays.items()}
    except Exception as error:
        raise InputError(f"cannot be read: {first_line(error)}. Save plain arrays.") from error
    unnamed = list(tensors) == [f"arr_{index}" for index in range(len(tensors))]
    return tuple(tensors.values()) if unnamed else tensors
