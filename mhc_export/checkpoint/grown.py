"""The weights of a model that `grow_mhc` has grown, and how to grow a fresh model to match.

They describe the growth by themselves, with no setting in any config. For block i of the list at
STACK, they are named:

    STACK.i.block.*                       the block's own weights
    STACK.i.connection.{fn,scale,base}    its mHC, whose shapes give M and H
    STACK.i.head.{fn,scale,base}          the collapse, in the last block only
    STACK.0.*, empty                      see `GrownBlock.tripwires`
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mhc_export.errors import InputError
from mhc_export.failures import listed
from mhc_export.nn.grow import HINT, GrownBlock
from mhc_export.nn.modules import HyperConnection, HyperHead
from mhc_export.spec import MAX_STREAMS

_GATE = re.compile(r"(.+)\.[0-9]+\.(connection|head)\.(fn|scale|base)")
_ONE_CHECKPOINT = "Use the config and the weights that one save_pretrained wrote."


def split_grown(weights: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the weights under the names that they had before growing, and the mHC weights.

    The second part is empty if the model was not grown.
    """
    stacks, plain, gates = _stacks(weights), {}, {}
    for name, tensor in without_tripwires(weights).items():
        if (gate := _GATE.fullmatch(name)) and gate[1] in stacks:
            gates[name] = tensor
            continue
        for stack in stacks:
            name = re.sub(rf"^({re.escape(stack)}\.[0-9]+\.)block\.", r"\1", name)
        plain[name] = tensor
    return plain, gates


def without_tripwires(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state dict without the empty entries that stop a plain `from_pretrained`."""
    return {name: value for name, value in weights.items() if not is_tripwire(name, weights)}


def is_tripwire(name: str, weights: Mapping[str, Any]) -> bool:
    """Return whether an entry is empty, and is the hint or has a grown weight's old name."""
    if not isinstance(weights[name], Tensor) or weights[name].numel():
        return False
    moved = (f"{name[: at.end()]}block.{name[at.end() :]}" for at in re.finditer(r"\.0\.", name))
    return name.endswith(HINT) or any(twin in weights for twin in moved)


def regrow(model: nn.Module, gates: Mapping[str, Tensor]) -> None:
    """Wrap the blocks of `model` in place, giving their mHC these weights in fp32.

    The names in `gates` must have the model's own paths.
    """
    for stack in _stacks_of(gates):
        own = {
            k.removeprefix(f"{stack}."): v for k, v in gates.items() if k.startswith(f"{stack}.")
        }
        blocks = _blocks_at(model, stack)
        streams, width = _size(own["0.connection.fn"], stack)
        with torch.device("meta"):
            last = len(blocks) - 1
            grown = [GrownBlock(b, streams, width, i == 0, i == last) for i, b in enumerate(blocks)]
        places = {
            f"{index}.{part}.{name}": (gated, name, place.shape)
            for index, layer in enumerate(grown)
            for part, gated in (("connection", layer.connection), ("head", layer.head))
            if gated is not None
            for name, place in gated.named_parameters()
        }
        fitting = {
            key for key, (*_, shape) in places.items() if key in own and own[key].shape == shape
        }
        if misfits := sorted((own.keys() | places.keys()) - fitting):
            raise InputError(
                f"was grown, but does not fit {len(blocks)} blocks of {streams} streams: missing, "
                f"unexpected or misshapen are {listed([f'{stack}.{key}' for key in misfits])}. "
                f"{_ONE_CHECKPOINT}"
            )
        for key, (gated, name, _) in places.items():
            device = next(blocks[int(key.partition(".")[0])].parameters()).device
            setattr(gated, name, nn.Parameter(own[key].to(device, torch.float32, copy=True)))
        for index, layer in enumerate(grown):
            blocks[index] = layer.train(layer.block.training)


def mhc_weight_names(model: nn.Module) -> set[str]:
    """Return the names of the weights of our own mHC modules, which stay in fp32."""
    return {
        name
        for path, part in model.named_modules()
        if isinstance(part, HyperConnection | HyperHead)
        for name, _ in part.named_parameters(path)
    }


def _stacks_of(names: Mapping[str, Any]) -> list[str]:
    ending = ".0.connection.fn"
    return [name.removesuffix(ending) for name in names if name.endswith(ending)]


def _stacks(names: Mapping[str, Any]) -> list[str]:
    """Return the paths of the lists of blocks that were grown."""
    return [s for s in _stacks_of(names) if any(n.startswith(f"{s}.0.block.") for n in names)]


def _blocks_at(model: nn.Module, stack: str) -> nn.ModuleList | nn.Sequential:
    blocks = dict(model.named_modules(remove_duplicate=False)).get(stack)
    if not isinstance(blocks, nn.ModuleList | nn.Sequential):
        raise InputError(
            f"was grown at {stack!r}, which {type(model).__name__} lacks. {_ONE_CHECKPOINT}"
        )
    return blocks


def _size(fn: Tensor, stack: str) -> tuple[int, int]:
    """Return M and H, from the shape [2M + M², M·H] of `fn`."""
    streams = math.isqrt(len(fn) + 1) - 1 if fn.ndim == 2 else 0
    if not 2 <= streams <= MAX_STREAMS:
        raise InputError(
            f"holds {stack}.0.connection.fn as {list(fn.shape)}, which is not [2M + M², M·H] for "
            f"an M from 2 to {MAX_STREAMS}. {_ONE_CHECKPOINT}"
        )
    return streams, fn.shape[1] // streams
