"""Implements `--dtype`: converts a model to another dtype, and keeps its mHC parameters in fp32.

Code written for one dtype fails on such a mixture, or widens its streams unasked. So narrowing is
done on the graph, where the mHC ops are known and a cast can go wherever two dtypes meet.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mhc_export.capture.retype import retyped
from mhc_export.capture.rewrite import capture
from mhc_export.checkpoint import weights
from mhc_export.failures import first_line
from mhc_export.progress import log, step
from mhc_export.trace.inputs.infer import stream_dtype
from mhc_export.trace.loaded import Loaded
from mhc_export.trace.tracing import Traced, trace_loaded
from mhc_export.trees import map_tensors


def in_dtype(loaded: Loaded, target: torch.dtype, call: Callable[[nn.Module], Loaded]) -> Loaded:
    """Return the model with its weights, inputs and outputs in the dtype `target`.

    `call` loads a converted copy of the module in the way that `loaded` was loaded.
    """
    source = stream_dtype(loaded.module)
    floats = {tensor.dtype for tensor in loaded.example if tensor.is_floating_point()}
    if source is target and floats <= {target}:
        return loaded
    if target is torch.float32 and not isinstance(loaded, Traced):
        widened = _with_inputs(call(weights.converted(loaded.module, target)), target)
        try:
            widened.run(*widened.example)
        except RuntimeError as error:
            log.info("Converting the graph, as the code fails in fp32: %s.", first_line(error))
        else:
            return widened

    traced = loaded if isinstance(loaded, Traced) else trace_loaded(loaded)
    with step("Converting"):
        program = retyped(capture(traced.program), source, target)
    result = replace(_with_inputs(traced, target), program=program)
    program.example_inputs = (result.example, {})

    dtypes = [tensor.dtype for tensor in traced.example]

    def forward(*tensors: Tensor) -> Any:
        """Run the original code, against which the converted graph is checked."""
        outputs = traced.forward(*map(Tensor.to, tensors, dtypes))
        return map_tensors(lambda _, tensor: _cast([tensor], target)[0], outputs)

    return replace(result, forward=forward)


def _with_inputs(loaded: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point tensors of the model's example and samples to `dtype`."""
    return replace(
        loaded,
        example=_cast(loaded.example, dtype),
        sampler=lambda sizes, seed: _cast(loaded.sampler(sizes, seed), dtype),
    )


def _cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    return tuple(tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors)
