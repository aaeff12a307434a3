"""The options that a file was exported with, from which `verify` rebuilds the same trace."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx_ir as ir

from mhc_export.errors import InputError
from mhc_export.options import TRANSFORMERS_SWITCHES, LoadOptions, Target
from mhc_export.spec import DType

KEY, TARGET_KEY = "mhc_export.options", "mhc_export.target"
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
    model.metadata_props[KEY] = json.dumps(used)
    if target:
        model.metadata_props[TARGET_KEY] = json.dumps(target)


def read(model: ir.Model) -> dict[str, Any]:
    """The fields of `LoadOptions` that were not at their defaults."""
    try:
        recorded = json.loads(model.metadata_props.get(KEY, "{}"))
        options: dict[str, Any] = {
            name: True for name in TRANSFORMERS_SWITCHES if recorded.get(name)
        }
        if specs := recorded.get("input_specs"):
            options["input_specs"] = tuple(map(str, specs))
        return options | ({"dtype": DType(recorded["dtype"])} if "dtype" in recorded else {})
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"The metadata {KEY} is damaged. Export the model again.") from error


def target_of(model: ir.Model) -> Target | None:
    """The runtime that the file was made for. None if it is standard ONNX."""
    try:
        text = model.metadata_props.get(TARGET_KEY)
        return None if text is None else Target(json.loads(text))
    except ValueError as error:
        raise InputError(
            f"The metadata {TARGET_KEY} is damaged. Export the model again."
        ) from error


def require_runtime(model: ir.Model, path: Path, runtime: str) -> None:
    """Raise InputError if the file was made for another runtime, which is a target or "portable".

    ONNX Runtime's CPU provider also runs a file for the CPU without its library.
    """
    target = target_of(model)
    if target and target != runtime and (target, runtime) != (Target.CPU, "portable"):
        wanted = "no --target" if runtime == "portable" else f"--target {runtime}"
        raise InputError(
            f"{path}: was exported with --target {target}, and cannot be used with {runtime}. "
            f"Choose {target}, or export it again with {wanted}."
        )
