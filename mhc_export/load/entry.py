"""`load` and `trace`: the way from each kind of MODEL to a `Loaded` or a `Traced`."""

from pathlib import Path
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from mhc_export.load.examples import from_example
from mhc_export.load.loaded import Loaded
from mhc_export.load.options import LoadOptions
from mhc_export.load.programs import from_program
from mhc_export.load.tracing import Traced, trace_loaded

Model = Path | str | nn.Module | ExportedProgram

_DEFAULTS = LoadOptions()


def load(model: Model, inputs: Any = None, options: LoadOptions = _DEFAULTS) -> Loaded:
    """A model and its inputs, ready to run."""
    if isinstance(model, ExportedProgram):
        return from_program(model, inputs)
    if isinstance(model, nn.Module):
        if any(c.__name__ == "PreTrainedModel" for c in type(model).__mro__):
            from mhc_export.load import hf

            return hf.prepare(model, inputs, options)
        return from_example(model, inputs, "user")
    from mhc_export.load import hf

    return hf.load(model, inputs, options)


def trace(model: Model, inputs: Any = None, options: LoadOptions = _DEFAULTS) -> Traced:
    """A model, its inputs and its graph."""
    loaded = load(model, inputs, options)
    return loaded if isinstance(loaded, Traced) else trace_loaded(loaded)
