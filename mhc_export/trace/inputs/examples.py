"""Turns an example call into flat, named inputs with dynamic axes."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mhc_export.errors import InputError
from mhc_export.trace.inputs.guessed_axes import guess_axes, settled_axes, weight_sizes
from mhc_export.trace.inputs.samplers import make_sampler
from mhc_export.trace.inputs.specs import InputSpec, as_options, example_sizes
from mhc_export.trace.loaded import Loaded, Origin, named_sizes, shape_at
from mhc_export.trees import flat_name, map_tensors, tensors_in


class ForwardCall(NamedTuple):
    """The arguments of one call of `forward`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def bind(module: nn.Module, inputs: Any) -> inspect.BoundArguments:
    """Match a tensor, a tuple of arguments, a dict of keywords or a `ForwardCall` to `forward`."""
    signature = inspect.signature(module.forward)
    if isinstance(inputs, ForwardCall):
        calls = [inputs]
    elif isinstance(inputs, Mapping):
        calls = [ForwardCall((), dict(inputs)), ForwardCall((inputs,), {})]
    elif isinstance(inputs, tuple | list):
        calls = [ForwardCall(tuple(inputs), {}), ForwardCall((inputs,), {})]
        if len(inputs) == 2 and isinstance(inputs[0], tuple) and isinstance(inputs[1], Mapping):
            calls.insert(0, ForwardCall(inputs[0], dict(inputs[1])))
    else:
        calls = [ForwardCall((inputs,), {})]
    errors = []
    for call in calls:
        try:
            return signature.bind(*call.args, **call.kwargs)
        except TypeError as error:
            errors.append(error)
    raise InputError(
        f"the inputs do not fit forward({', '.join(signature.parameters)}): {errors[0]}."
    )


def from_example(
    module: nn.Module,
    inputs: Any,
    origin: Origin,
    specs: Sequence[InputSpec] = (),
) -> Loaded:
    """Return the model with the inputs of one call, under the names and in the order of `forward`.

    Arguments that are not tensors are fixed. `specs` give the axes of some inputs, and the others
    are guessed.
    """
    bound = bind(module, inputs)
    found = tensors_in(bound.arguments)
    if not found:
        raise InputError("the example inputs hold no tensor.")
    if any(tensor.is_meta for tensor in found.values()):
        raise InputError("the example inputs hold a tensor without data. Give real ones.")
    spread = {n for n, p in bound.signature.parameters.items() if p.kind is p.VAR_KEYWORD}
    names = tuple(flat_name(path[1:] if path[0] in spread else path) for path in found)
    example = tuple(tensor.detach().cpu() for tensor in found.values())

    def forward(*tensors: Tensor) -> Any:
        given = dict(zip(found, tensors, strict=True))
        arguments = map_tensors(lambda path, _: given[path], bound.arguments)
        call = inspect.BoundArguments(bound.signature, arguments)
        return module(*call.args, **call.kwargs)

    axes = dict(zip(names, guess_axes(names, example, weight_sizes(module)), strict=True))
    for spec in specs:
        if spec.name not in axes or not spec.fits(example[names.index(spec.name)]):
            given = map(InputSpec, names, (t.dtype for t in example), axes.values())
            raise InputError(f"its example inputs are {as_options(given)}, not {spec}.")
        axes[spec.name] = spec.axes
    all_axes = tuple(axes.values())
    sizes = named_sizes(all_axes, example)
    if any(shape_at(a, sizes) != t.shape for a, t in zip(all_axes, example, strict=True)):
        raise InputError("axes of one name differ in size in the example. Name them apart.")
    guessed = Loaded(
        module=module,
        forward=forward,
        input_names=names,
        axes=all_axes,
        example=example,
        example_origin=origin,
        sampler=make_sampler(module, forward, names, all_axes, example),
    )
    settled = settled_axes(guessed, {spec.name for spec in specs})
    sampler = make_sampler(module, forward, names, settled, example)
    return replace(guessed, axes=settled, sampler=sampler)


def blank(module: nn.Module, specs: Sequence[InputSpec]) -> Loaded:
    """Return the model with the inputs that `specs` describe, as zeros that take no memory."""
    sizes = example_sizes(specs)
    tree: dict[str, Any] = {}
    for spec in specs:
        *parents, last = spec.name.split(".")
        table = tree
        for key in parents:
            table = table.setdefault(key, {})
        table[last] = torch.zeros((), dtype=spec.dtype).expand(shape_at(spec.axes, sizes))
    keywords = {name: _with_tuples(value) for name, value in tree.items()}
    positional: list[Any] = []
    parameters = inspect.signature(module.forward).parameters
    spread = any(p.kind is p.VAR_POSITIONAL and name in keywords for name, p in parameters.items())
    for name, parameter in parameters.items():
        if name in keywords and parameter.kind is parameter.VAR_POSITIONAL:
            value = keywords.pop(name)
            positional += value if isinstance(value, tuple) else [value]
            break
        if name in keywords and (spread or parameter.kind is parameter.POSITIONAL_ONLY):
            positional.append(keywords.pop(name))
    return from_example(module, ForwardCall(tuple(positional), keywords), "random", specs)


def _with_tuples(tree: Any) -> Any:
    """Turn each dict with the keys 0, 1, ... into a tuple, as `xs.0` and `xs.1` mean its items."""
    if not isinstance(tree, dict):
        return tree
    if set(tree) == set(map(str, range(len(tree)))):
        return tuple(_with_tuples(tree[str(index)]) for index in range(len(tree)))
    return {key: _with_tuples(value) for key, value in tree.items()}


def from_specs(
    module: nn.Module, specs: Sequence[InputSpec], limits: Sequence[int | None] | None = None
) -> Loaded:
    """Return the model with the inputs that `specs` describe, filled with random values."""
    call = blank(module, specs)
    sampler = make_sampler(
        module, call.forward, call.input_names, call.axes, call.example, True, limits
    )
    return replace(call, sampler=sampler, example=sampler(call.sizes, 0))
