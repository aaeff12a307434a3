"""Running a model on fake tensors: shapes and dtypes only, with no weight read."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from mhc_export.load.failures import quiet
from mhc_export.load.loaded import inference


def failure_on(
    module: nn.Module, forward: Callable[..., Any], tensors: Sequence[Tensor]
) -> Exception | None:
    """What `forward` raises on inputs of these shapes and dtypes, if anything."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    with inference(module), quiet():
        for part in module.modules():
            for table in (part._parameters, part._buffers):
                table.update({k: mode.from_tensor(t) for k, t in table.items() if t is not None})
        fakes = [mode.from_tensor(tensor) for tensor in tensors]
        try:
            with mode:
                forward(*fakes)
        except Exception as error:
            return error
    return None
