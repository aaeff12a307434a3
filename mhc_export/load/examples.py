"""From a user's example call to flat, named inputs with dynamic axes."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mhc_export.errors import InputError
from mhc_export.load.loaded import Axes, Loaded, Origin, Sampler, shape_at
from mhc_export.load.shapes import weight_sizes
from mhc_export.load.trees import flat_name, map_tensors, tensors_in


class Call(NamedTuple):
    """The arguments of one call of `forward`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def bind(module: nn.Module, inputs: Any) -> inspect.BoundArguments:
    """Match a tensor, a tuple of arguments, a dict of keywords or a `Call` to `forward`."""
    signature = inspect.signature(module.forward)
    if isinstance(inputs, Call):
        calls = [inputs]
    elif isinstance(inputs, Mapping):
        calls = [Call((), dict(inputs)), Call((inputs,), {})]
    elif isinstance(inputs, tuple | list):
        calls = [Call(tuple(inputs), {}), Call((inputs,), {})]
        if len(inputs) == 2 and isinstance(inputs[0], tuple) and isinstance(inputs[1], Mapping):
            calls.insert(0, Call(inputs[0], dict(inputs[1])))
    else:
        calls = [Call((inputs,), {})]
    errors = []
    for call in calls:
        try:
            return signature.bind(*call.args, **call.kwargs)
        except TypeError as error:
            errors.append(error)
    raise InputError(
        f"the example inputs do not fit forward({', '.join(signature.parameters)}): {errors[0]}."
    )


def from_example(
    module: nn.Module,
    inputs: Any,
    origin: Origin,
    axes: Mapping[str, Axes] | None = None,
) -> Loaded:
    """Inputs take the names and order of `forward`. Arguments that are not tensors are fixed."""
    bound = bind(module, inputs)
    found = tensors_in(bound.arguments)
    if not found:
        raise InputError("the example inputs hold no tensor.")
    spread = {n for n, p in bound.signature.parameters.items() if p.kind is p.VAR_KEYWORD}
    names = tuple(flat_name(path[1:] if path[0] in spread else path) for path in found)
    example = tuple(tensor.detach().cpu() for tensor in found.values())

    def forward(*tensors: Tensor) -> Any:
        given = dict(zip(found, tensors, strict=True))
        arguments = map_tensors(lambda path, _: given[path], bound.arguments)
        call = inspect.BoundArguments(bound.signature, arguments)
        return module(*call.args, **call.kwargs)

    guessed = guess_axes(names, example, weight_sizes(module))
    all_axes = tuple((axes or {}).get(name, own) for name, own in zip(names, guessed, strict=True))
    return Loaded(
        module=module,
        forward=forward,
        input_names=names,
        axes=all_axes,
        example=example,
        example_origin=origin,
        sampler=resampler(all_axes, example),
    )


def guess_axes(names: Sequence[str], tensors: Sequence[Tensor], widths: set[int]) -> list[Axes]:
    """Name the axes that may be batch or sequence. Tracing finds those that are not."""

    def leading(tensor: Tensor) -> int:
        features = tensor.is_floating_point() and tensor.ndim > 1
        return min(tensor.ndim - features, 2)

    main = max(tensors, key=leading)
    tokens = dict(zip(("batch", "seq"), main.shape[: leading(main)], strict=False))
    result: list[Axes] = []
    for name, tensor in zip(names, tensors, strict=True):
        axes: list[int | str] = []
        for index, size in enumerate(tensor.shape):
            same = [axis for axis, length in tokens.items() if length == size]
            if index < len(tokens) and list(tokens)[index] in same and tensor.ndim > 1:
                axes.append(list(tokens)[index])
            elif same and size > 1 and size not in widths and tensor is not main:
                axes.append(same[-1])
            elif tensor is main and index < len(tokens):
                axes.append(list(tokens)[index])
            elif index < leading(tensor) and size > 1 and size not in widths:
                axes.append(f"{name.replace('.', '_')}_{index}")
            else:
                axes.append(size)
        result.append(tuple(axes))
    return result


def resampler(axes: Sequence[Axes], example: Sequence[Tensor]) -> Sampler:
    """Draw from the example's own values, which are the only ones known to be valid."""

    def sampler(sizes: Mapping[str, int], seed: int) -> tuple[Tensor, ...]:
        generator = torch.Generator().manual_seed(seed)
        return tuple(
            _like(tensor, shape_at(names, sizes), generator)
            for names, tensor in zip(axes, example, strict=True)
        )

    return sampler


def _like(tensor: Tensor, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    if not tensor.numel():
        return torch.zeros(shape, dtype=tensor.dtype)
    return tensor.flatten()[torch.randint(tensor.numel(), shape, generator=generator)]
