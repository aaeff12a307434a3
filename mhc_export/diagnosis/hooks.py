"""Reads the modules of `mhc_export.nn` through forward hooks, with no tracing."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from mhc_export.diagnosis.readings import UNCHANGED, Change, Names, Reader, SiteReading, read_mhc
from mhc_export.diagnosis.static_sites import StaticSites
from mhc_export.nn.modules import HyperConnection, HyperHead
from mhc_export.nn.static import FusionGate, GatedFusion, StaticMix
from mhc_export.spec import Slot
from mhc_export.trace.loaded import Loaded


def holds(model: nn.Module, *classes: type) -> bool:
    """Return whether any part of the model is of one of these classes."""
    return any(isinstance(module, classes) for module in model.modules())


def run_hooked(
    loaded: Loaded, inputs: Sequence[Tensor], read: Reader | None = None, change: Change = UNCHANGED
) -> tuple[Tensor, ...]:
    """Run a model whose sites are all static. With `loaded` bound, this is a `Runner`."""
    with watching(loaded.module, read, change):
        return loaded.run(*inputs)


@contextmanager
def watching(model: nn.Module, read: Reader | None, change: Change = UNCHANGED) -> Iterator[None]:
    """Install hooks for one forward pass. `change` reaches only static blocks and fusions."""
    names = Names()
    static = StaticSites(read, change, names)

    def after_block(path: str, block: StaticMix, _: Any, streams: Tensor) -> Tensor:
        return static.block(path, block.matrix, streams)

    def before_fusion(path: str, _: GatedFusion, args: Any, kwargs: Any) -> Any:
        return (static.fusion(path, [*args, *kwargs.values()][0]),), {}

    def after_mhc(path: str, site: Any, args: Any, kwargs: Any, result: Any) -> None:
        name, streams = names.next(path), [*args, *kwargs.values()][0]
        outputs = zip(site.op.outputs, result if site.op.has_pre else [result], strict=True)
        tensors = {Slot.FN: site.fn, Slot.SCALE: site.scale, Slot.BASE: site.base, **dict(outputs)}
        if read:
            read(read_mhc(SiteReading(name, site.op.name, streams), site.op, site.recipe, tensors))

    with ExitStack() as stack:
        for path, module in model.named_modules():
            if isinstance(module, StaticMix):
                hook = module.register_forward_hook(partial(after_block, path))
            elif isinstance(module, GatedFusion):
                before = partial(before_fusion, path)
                hook = module.register_forward_pre_hook(before, with_kwargs=True)
            elif isinstance(module, FusionGate):
                hook = module.register_forward_hook(lambda *call: static.fusion_gate(call[-1]))
            elif isinstance(module, HyperConnection | HyperHead):
                hook = module.register_forward_hook(partial(after_mhc, path), with_kwargs=True)
            else:
                continue
            stack.callback(hook.remove)
        yield
