"""Measures the signals of a model that is being trained."""

from typing import Any

from torch import nn

from mhc_export.checkpoint.wrappers import unwrapped
from mhc_export.diagnosis import hooks
from mhc_export.diagnosis.report import SiteSignals
from mhc_export.diagnosis.signals import Signals, padding_mask
from mhc_export.errors import InputError
from mhc_export.nn.modules import HyperConnection
from mhc_export.nn.static import StaticMix
from mhc_export.trace.inputs.examples import bind
from mhc_export.trace.loaded import inference
from mhc_export.trees import flat_name, map_tensors, tensors_in


def live_signals(model: nn.Module, inputs: Any) -> tuple[SiteSignals, ...]:
    """Measure each site on one call, leaving the model as it was.

    Our own modules are read through hooks. Other mHC is traced, as `diagnose` does.
    """
    model = unwrapped(model)
    if not hooks.holds(model, StaticMix, HyperConnection):
        from mhc_export.diagnosis.diagnose import diagnose

        return diagnose(model, inputs, ablations="none").sites
    call, signals = bind(model, inputs), Signals()
    call.arguments = map_tensors(lambda _, tensor: tensor.clone(), call.arguments)
    signals.mask = padding_mask({flat_name(k): v for k, v in tensors_in(call.arguments).items()})
    with hooks.watching(model, signals), inference(model, eager=True):
        model(*call.args, **call.kwargs)
    sites = signals.results()
    if not any(site.tokens for site in sites):
        raise InputError(
            f"{type(model).__name__}: on the monitor's inputs, no block ran with two or more "
            "streams that are not all zeros or padding."
        )
    return sites
