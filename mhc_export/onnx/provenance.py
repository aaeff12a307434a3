"""The options that a file was exported with, from which `verify` rebuilds the same trace."""

import json
from importlib.metadata import version
from typing import Any

import onnx_ir as ir

from mhc_export.errors import InputError
from mhc_export.options import TRANSFORMERS_SWITCHES, LoadOptions
from mhc_export.spec import DType

KEY = "mhc_export.options"
_PRODUCER = "mhc-export"


def write(model: ir.Model, options: LoadOptions) -> None:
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
