"""Gives a module its weights, or another dtype, without filling private memory."""

import copy
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mhc_export.checkpoint.grown import without_tripwires
from mhc_export.checkpoint.mapped import mapped_empty
from mhc_export.checkpoint.state_dicts import is_bookkeeping
from mhc_export.checkpoint.wrappers import plain_names
from mhc_export.errors import InputError
from mhc_export.failures import listed
from mhc_export.torch_internals.module_tables import buffer_table, parameter_table, unsaved_buffers

_SAME_SIZES = "Build the model as it was when the weights were saved."


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Make new parameters without data. Buffers stay real, as a checkpoint may not hold them."""

    def empty(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if type(parameter) is nn.Parameter and not parameter.is_meta:
            # In place, so that tied weights stay tied.
            hollow = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            vars(hollow).update(vars(parameter))
            torch.utils.swap_tensors(parameter, hollow)

    with nn.modules.module.register_module_parameter_registration_hook(empty):
        yield


def assign(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Make these very tensors the module's weights. Each must have a place, and none be missing."""
    own, state = without_tripwires(module.state_dict(keep_vars=True)), without_tripwires(state)
    plain = plain_names(own)
    places = set(plain.values())
    state = {k: v for k, v in state.items() if k in places or not is_bookkeeping(k, v)}
    state = _without_extra_prefix(state, places)
    given = {name: state[plain[name]] for name in own if plain[name] in state}
    ties: dict[int, list[str]] = {}
    for name, value in own.items():
        ties.setdefault(id(value), []).append(name)

    missing = [names[0] for names in ties.values() if given.keys().isdisjoint(names)]
    unexpected = sorted(state.keys() - plain.values())
    if missing or unexpected:
        problems = {"lacks": missing, "has the unexpected": unexpected}
        found = "; and ".join(f"{k} {listed(names)}" for k, names in problems.items() if names)
        raise InputError(f"does not fit {type(module).__name__}: it {found}. {_SAME_SIZES}")

    built_in = {p.dtype for p in module.parameters() if p.is_floating_point()}
    for names in ties.values():
        first, *others = (name for name in names if name in given)
        value, place = given[first], own[first]
        if isinstance(place, Tensor):
            _check_fit(first, value, place)
        if differing := [name for name in others if not _same(given[name], value)]:
            raise InputError(
                f"holds different values for {first} and {differing[0]}, "
                f"which the model ties. {_SAME_SIZES}"
            )
        if isinstance(place, nn.Parameter):
            value = nn.Parameter(value, place.requires_grad)
        given |= dict.fromkeys(names, value)
    module.load_state_dict(given, assign=True)

    saved_in = {p.dtype for p in module.parameters() if p.is_floating_point()}
    if len(saved_in) == 1 and saved_in != built_in:
        # The model was converted whole before it was saved, with the buffers that it leaves out.
        for part in module.modules():
            for name in unsaved_buffers(part):
                if (
                    buffer := buffer_table(part).get(name)
                ) is not None and buffer.dtype in built_in:
                    buffer_table(part)[name] = buffer.to(next(iter(saved_in)))


def _check_fit(name: str, value: Tensor, place: Tensor) -> None:
    if value.shape != place.shape:
        raise InputError(
            f"holds {name} with shape {list(value.shape)}, but the model has "
            f"{list(place.shape)}. {_SAME_SIZES}"
        )
    quantised = value.dtype != place.dtype and value.dtype.itemsize == 1
    if quantised or value.is_floating_point() != place.is_floating_point():
        raise InputError(
            f"holds {name} as {value.dtype}, but the model has {place.dtype}. "
            "Dequantise the checkpoint, or use --only-mhc."
        )


def _same(a: Tensor, b: Tensor) -> bool:
    return a.is_set_to(b) or torch.equal(a, b)


def _without_extra_prefix(state: Mapping[str, Tensor], names: set[str]) -> Mapping[str, Tensor]:
    """Strip from each key the name under which a trainer held the model, if there is one."""
    prefix = os.path.commonprefix(list(state))  # noqa: RUF071
    stripped = state
    while not stripped.keys() <= names:
        first, dot, prefix = prefix.partition(".")
        if not dot:
            return state
        stripped = {name.removeprefix(first + dot): value for name, value in stripped.items()}
    return stripped


def hollow_tensors(module: nn.Module) -> list[str]:
    """Return the names of the attributes that hold tensors without data."""

    def hollow(value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            return any(isinstance(item, Tensor) and item.is_meta for item in items)
        return isinstance(value, Tensor) and value.is_meta

    return [
        f"{path}.{name}".lstrip(".")
        for path, part in module.named_modules()
        for name, value in (vars(part) | parameter_table(part) | buffer_table(part)).items()
        if name not in ("_parameters", "_buffers") and hollow(value)
    ]


def converted_tensor(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` on the CPU in `dtype`. A parameter stays a parameter."""
    if tensor.dtype == dtype and tensor.is_cpu:
        return tensor
    result = mapped_empty(tensor.shape, dtype).copy_(tensor.detach())
    if dtype is torch.float16 and result.numel():
        before, after = (torch.stack(t.detach().aminmax()).cpu() for t in (tensor, result))
        if (before.isfinite() & after.isinf()).any() and isinstance(tensor, nn.Parameter):
            raise InputError(f"{name} has values too large for fp16. Use --dtype bf16.")
    return (
        nn.Parameter(result, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else result
    )


def converted(module: nn.Module, dtype: torch.dtype, keep: Collection[str] = ()) -> nn.Module:
    """Copy `module` with its floating-point weights in `dtype`, and those in `keep` in fp32."""

    def dtype_of(name: str, tensor: Tensor) -> torch.dtype:
        if not tensor.is_floating_point():
            return tensor.dtype
        return torch.float32 if name in keep else dtype

    return _copied(module, dtype_of)


def on_cpu(module: nn.Module) -> nn.Module:
    """Return the module itself, or a copy on the CPU if it is on another device."""
    if all(tensor.is_cpu for _, tensor in _tensors(module)):
        return module
    return _copied(module, lambda name, tensor: tensor.dtype)


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()
    for path, part in module.named_modules():
        yield from ((f"{path}.{k}", v) for k, v in vars(part).items() if isinstance(v, Tensor))


def _copied(module: nn.Module, dtype_of: Callable[[str, Tensor], torch.dtype]) -> nn.Module:
    replaced = {id(t): converted_tensor(name, t, dtype_of(name, t)) for name, t in _tensors(module)}
    return copy.deepcopy(module, replaced)
