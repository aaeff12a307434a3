"""Provides mHC as PyTorch modules.

They run the reference maths, which export captures like any other. After `use_kernels()`, they run
on the kernels, except for PRE and HEAD in training.
"""

import torch
from torch import Tensor, nn

from mhc_export import ops, reference
from mhc_export.spec import OPS, Op, Recipe, Slot

INITIAL_SCALE = 0.01
_POST = OPS["MhcPost"]


def expand_streams(x: Tensor, streams: int) -> Tensor:
    """Make M copies of an embedding: [..., H] → [..., M, H]."""
    return x.unsqueeze(-2).expand(*x.shape[:-1], streams, x.shape[-1]).contiguous()


def _evaluate(op: Op, recipe: Recipe, inputs: dict[Slot, Tensor]) -> dict[Slot, Tensor]:
    """Run an op on the kernels if they are in use and can serve this call, or else by reference."""
    residual, training = inputs[Slot.RESIDUAL], ops.needs_derivatives(list(inputs.values()))
    if ops.kernels is None or torch.compiler.is_exporting() or (training and op is not _POST):
        return reference.run(op, recipe, inputs)
    if inputs.get(Slot.X, residual).dtype is not residual.dtype:
        # As under autocast. The op takes one dtype, and must round no more than the reference.
        wide = torch.promote_types(inputs[Slot.X].dtype, residual.dtype)
        widened = inputs | {Slot.X: inputs[Slot.X].to(wide), Slot.RESIDUAL: residual.to(wide)}
        return {slot: t.to(residual.dtype) for slot, t in _evaluate(op, recipe, widened).items()}
    wide = ops.dtype_of(Slot.FN, residual)
    typed = {s: t if t.dtype is wide or s.is_stream else t.to(wide) for s, t in inputs.items()}
    return ops.call(op, recipe, typed)


class _Gated(nn.Module):
    op: Op

    def __init__(self, streams: int, width: int, recipe: Recipe | None = None) -> None:
        super().__init__()
        self.streams, self.width, self.recipe = streams, width, recipe or Recipe()
        fn, scale, base = (
            self.op.shape(s, streams, width) for s in (Slot.FN, Slot.SCALE, Slot.BASE)
        )
        self.fn = nn.Parameter(torch.randn(fn) / fn[-1] ** 0.5)
        self.scale = nn.Parameter(torch.full(scale, INITIAL_SCALE))
        self.base = nn.Parameter(torch.zeros(base))

    def _run(self, residual: Tensor) -> tuple[Tensor, ...]:
        parameters = {Slot.FN: self.fn, Slot.SCALE: self.scale, Slot.BASE: self.base}
        inputs = {Slot.RESIDUAL: residual, **parameters}
        return tuple(_evaluate(self.op, self.recipe, inputs).values())

    def extra_repr(self) -> str:
        """Show the sizes when the module is printed."""
        return f"streams={self.streams}, width={self.width}"


class HyperConnection(_Gated):
    """Connects one sublayer to the streams by mHC.

    post, comb, x = connection(residual)
    residual = connection.mix(sublayer(norm(x)), residual, post, comb)
    """

    op = OPS["MhcPre"]

    def forward(self, residual: Tensor) -> tuple[Tensor, ...]:
        """Run PRE: [..., M, H] → post [..., M, 1], comb [..., M, M] and layer_input [..., H]."""
        return self._run(residual)

    def mix(self, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        """Run POST: return the new streams, given the sublayer's output `x`."""
        inputs = {Slot.X: x, Slot.RESIDUAL: residual, Slot.POST: post, Slot.COMB: comb}
        return _evaluate(_POST, self.recipe, inputs)[Slot.RESIDUAL_OUT]


class HyperHead(_Gated):
    """Collapses the streams for the last time."""

    op = OPS["MhcHead"]

    def forward(self, residual: Tensor) -> Tensor:
        """Run HEAD: [..., M, H] → [..., H]."""
        return self._run(residual)[0]
