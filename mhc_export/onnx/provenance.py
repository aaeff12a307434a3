"""Records how a file was exported: the options, for `verify`, and the runtime that it is for."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx_ir as ir

from mhc_export.errors import InputError
from mhc_export.onnx import metadata
from mhc_export.onnx.metadata import Key
from mhc_export.options import TRANSFORMERS_SWITCHES, LoadOptions, Target
from mhc_export.spec import DType

_PRODUCER = "mhc-export"


def write(model: ir.Model, options: LoadOptions, target: Target | None = None) -> None:
    """Record in `model` who wrote it, and the options that shaped it.

    Paths and the choice to trust a pickle are left out: a file must not decide those.
    """
    model.producer_name, model.producer_version = _PRODUCER, version(_PRODUCER)
    used = {
        name: value
        for name in ("dtype", "input_specs", *TRANSFORMERS_SWITCHES)
        if (value := getattr(options, name))
    }
    metadata.write(model, Key.OPTIONS, used)
    if target:
        metadata.write(model, Key.TARGET, target)


def read(model: ir.Model) -> dict[str, Any]:
    """Return the fields of `LoadOptions` that were not at their defaults at export."""
    return metadata.read(model, Key.OPTIONS, _options) or {}


def target_of(model: ir.Model) -> Target | None:
    """Return the runtime that the file was made for, or None if it is standard ONNX."""
    return metadata.read(model, Key.TARGET, Target)


def require_runtime(model: ir.Model, path: Path, runtime: str) -> None:
    """Raise InputError unless the file suits `runtime`, which is a target or "portable".

    A file for the CPU suits "portable" too, as ONNX Runtime also runs it without its library.
    """
    target = target_of(model)
    if target and target != runtime and (target, runtime) != (Target.CPU, "portable"):
        wanted = "no --target" if runtime == "portable" else f"--target {runtime}"
        raise InputError(
            f"{path}: was exported with --target {target}, and cannot be used with {runtime}. "
            f"Choose {target}, or export it again with {wanted}."
        )


def _options(recorded: Any) -> dict[str, Any]:
    """Take only the fields that `write` stores, whatever else the file may hold."""
    options: dict[str, Any] = {name: True for name in TRANSFORMERS_SWITCHES if recorded.get(name)}
    if specs := recorded.get("input_specs"):
        options["input_specs"] = tuple(map(str, specs))
    if "dtype" in recorded:
        options["dtype"] = DType(recorded["dtype"])
    return options
