"""Removes the wrappers that data parallelism, averaging and compiling put around a model."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim.swa_utils import AveragedModel

from mhc_export.torch_internals.module_tables import child_table, compiled_wrappers

_HOLDERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, AveragedModel)


class SavedWrapper(nn.Module):
    """Stands in for a pickled wrapper, so that no device, process group or compiler is needed."""

    def __init__(self, module: nn.Module, *_: Any) -> None:
        super().__init__()
        self.module = module

    def __setstate__(self, state: dict[str, Any]) -> None:
        (module,) = state["_modules"].values()
        SavedWrapper.__init__(self, module)


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside any number of wrappers."""
    wrappers = (SavedWrapper, *_HOLDERS, *compiled_wrappers())
    while isinstance(module, wrappers):
        (module,) = module.children()
    return module


def unwrap_layers(module: nn.Module) -> nn.Module:
    """Remove wrappers at every level of a module that we own."""
    module = unwrapped(module)
    for part in module.modules():
        child_table(part).update({name: unwrapped(child) for name, child in part.named_children()})
    return module


def plain_names(names: Iterable[str]) -> dict[str, str]:
    """Map each weight's name to the name that it has without wrappers."""
    inserted = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
    plain = {name: ".".join(p for p in name.split(".") if p not in inserted) for name in names}
    while plain and all(name.startswith("module.") for name in plain.values()):
        plain = {key: name.removeprefix("module.") for key, name in plain.items()}
    return plain
