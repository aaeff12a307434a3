"""Registers `torch.ops.mhc.*`: each entry of `spec.OPS`, and each generated op that is in use.

Each takes its tensors in the declared order, then its attributes by keyword. They compute the
reference maths, unless `use_kernels` has put the kernels in their place.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from mhc_export import reference
from mhc_export.spec import ATTRIBUTE_TYPES, DOMAIN, OPS, Kind, Mix, Op, Recipe, Slot
from mhc_export.tensors import STREAM_DTYPES
from mhc_export.torch_internals.dispatch import OpOverload, below_autograd, has_tangents

# Computes an op's outputs, in the declared order, from inputs that have been checked.
Implementation = Callable[[Op, Recipe, Mapping[Slot, Tensor]], Mapping[Slot, Tensor]]

# The implementation that `use_kernels` has put in the place of the reference, if any.
kernels: Implementation | None = None

# The op behind the target of an FX node. It grows as generated ops are registered.
OP_OF_TARGET: dict[Any, Op] = {}

_LIBRARY = torch.library.Library(DOMAIN, "DEF")
_OVERLOADS: dict[str, OpOverload] = {}
_REGISTERING = threading.Lock()


def overload(op: Op) -> OpOverload:
    """Return the torch op for `op`. A generated one is registered on first use."""
    if op.name not in _OVERLOADS:
        _register(op)
    return _OVERLOADS[op.name]


def call(op: Op, recipe: Recipe, inputs: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
    """Call the torch op, with tensors by slot."""
    result = overload(op)(*[inputs[slot] for slot in op.inputs], **keywords(op, recipe))
    return dict(zip(op.outputs, result if len(op.outputs) > 1 else [result], strict=True))


def keywords(op: Op, recipe: Recipe) -> dict[str, float | int]:
    """Return the attributes that a call must name. Defaults are left out, as each costs time."""
    values = {name: getattr(recipe, name) for name in op.attributes}
    return {name: value for name, value in values.items() if value != getattr(Recipe, name)}


def allocate_outputs(op: Op, inputs: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
    """Allocate uninitialised outputs that fit these inputs."""
    residual, tokens, m, h = _geometry(op, inputs)
    return {
        slot: residual.new_empty(op.shape(slot, m, h, tokens), dtype=dtype_of(slot, residual))
        for slot in op.outputs
    }


def dtype_of(slot: Slot, residual: Tensor) -> torch.dtype:
    """Return the dtype that a slot's tensor must have, given the op's streams."""
    return residual.dtype if slot.is_stream else torch.promote_types(residual.dtype, torch.float32)


def needs_derivatives(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd would record a call on these tensors, in either mode."""
    return (torch.is_grad_enabled() and any(t.requires_grad for t in tensors)) or has_tangents()


def run_recorded(op: Op, recipe: Recipe, inputs: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
    """Run the op on checked inputs, so that autograd can differentiate it.

    Autograd records the reference's own steps: recomputing them in the backward pass would take a
    fifth longer. POST has a derivative of its own, except under compilers and `torch.func`.
    """
    if not op.has_post or not _is_eager(inputs):
        return reference.run(op, recipe, inputs)
    mix, rest = _stages(op)
    streams = _Post.apply(mix, *(inputs[slot] for slot in mix.inputs))
    results = {Slot.RESIDUAL_OUT: streams}
    if rest:
        given = {slot: inputs[slot] for slot in rest.inputs} | {Slot.RESIDUAL: streams}
        results |= reference.run(rest, recipe, given)
    return {slot: results[slot] for slot in op.outputs}


def _is_eager(inputs: Mapping[Slot, Tensor]) -> bool:
    """Whether these are plain tensors, outside compilers, `torch.func` and forward-mode AD."""
    return not (torch.compiler.is_compiling() or has_tangents()) and all(
        type(tensor) in (Tensor, torch.nn.Parameter) and torch.func.debug_unwrap(tensor) is tensor
        for tensor in inputs.values()
    )


@cache
def _stages(op: Op) -> tuple[Op, Op | None]:
    """Split an op into its POST, and the PRE or HEAD that follows, if any."""
    mix = Op(Kind.POST, Mix.DEEPSEEK if op.has_comb else Mix.IDENTITY, equal=op.equal)
    kind = Kind.PRE if op.has_pre else Kind.HEAD
    return mix, None if op.kind is Kind.POST else replace(op, kind=kind, equal=False)


class _Post(torch.autograd.Function):
    """Differentiates POST by small matrix products. Autograd's own steps make large temporaries."""

    @staticmethod
    def forward(ctx: Any, op: Op, *tensors: Tensor) -> Tensor:
        ctx.op = op
        ctx.save_for_backward(*tensors)
        return overload(op)(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, residual, post, *comb = ctx.saved_tensors
        wide = gradient.to(post.dtype)
        streams = residual.to(post.dtype).unsqueeze(-2) if ctx.op.equal else residual.to(post.dtype)
        of_streams = comb[0] @ wide if comb else wide
        return (
            None,
            (post.mT @ wide).squeeze(-2),
            of_streams.sum(-2) if ctx.op.equal else of_streams,
            (x.to(post.dtype).unsqueeze(-2) @ wide.mT).mT,
            *((streams @ wide.mT).expand_as(matrix) for matrix in comb),
        )


def define(library: torch.library.Library, op: Op, implementation: Implementation) -> OpOverload:
    """Declare `op` in a library's namespace, with its checks and shapes, but no derivative."""
    name = op.torch_name
    library.define(_schema(op), tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, partial(_run, implementation, op), "CompositeExplicitAutograd")
    library.impl(name, partial(_run, _shapes_only, op), "Meta")
    return getattr(getattr(torch.ops, library.ns), name).default


def _register(op: Op) -> None:
    with _REGISTERING:
        if op.name not in _OVERLOADS:
            target = define(_LIBRARY, op, _chosen)
            _LIBRARY.impl(op.torch_name, partial(_differentiable, op), "Autograd")
            OP_OF_TARGET[target], _OVERLOADS[op.name] = op, target


def _schema(op: Op) -> str:
    arguments = [f"Tensor {slot.value}" for slot in op.inputs]
    if op.attributes:
        arguments += ["*"] + [
            f"{ATTRIBUTE_TYPES[name].__name__} {name}={getattr(Recipe, name)!r}"
            for name in op.attributes
        ]
    return f"{op.torch_name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(op.outputs))})"


def _differentiable(op: Op, *tensors: Tensor, **attributes: Any) -> Tensor | tuple[Tensor, ...]:
    if needs_derivatives(tensors):
        return _run(run_recorded, op, *tensors, **attributes)
    with below_autograd():
        return overload(op)(*tensors, **attributes)


def _chosen(op: Op, recipe: Recipe, inputs: Mapping[Slot, Tensor]) -> Mapping[Slot, Tensor]:
    return (kernels or reference.run)(op, recipe, inputs)


def _shapes_only(op: Op, _: Recipe, inputs: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
    return allocate_outputs(op, inputs)


def _run(
    implementation: Implementation, op: Op, *tensors: Tensor, **attributes: Any
) -> Tensor | tuple[Tensor, ...]:
    results = implementation(op, Recipe(**attributes), _checked(op, tensors))
    outputs = tuple(tensor.contiguous() for tensor in results.values())
    return outputs if len(outputs) > 1 else outputs[0]


def _geometry(op: Op, inputs: Mapping[Slot, Tensor]) -> tuple[Tensor, tuple[int, ...], int, int]:
    """Return the op's streams, their token axes, M and H."""
    residual = inputs[Slot.RESIDUAL]
    tokens = tuple(residual.shape[: -1 if op.equal else -2])
    return residual, tokens, reference.stream_count(op, inputs), residual.shape[-1]


def _checked(op: Op, tensors: Sequence[Tensor]) -> dict[Slot, Tensor]:
    """Return the inputs by slot. Raises ValueError for a wrong dtype, shape or device."""
    inputs = dict(zip(op.inputs, tensors, strict=True))
    dtype = inputs[Slot.RESIDUAL].dtype
    if dtype not in STREAM_DTYPES and dtype is not torch.float64:
        raise ValueError(f"{op.name}: residual must be fp32, bf16, fp16 or fp64, not {dtype}")
    for slot, tensor in inputs.items():
        if tensor.dim() < len(op.shape(slot, 1, 1)):
            raise ValueError(f"{op.name}: {slot.value} has too few axes: {list(tensor.shape)}")
    residual, tokens, m, h = _geometry(op, inputs)
    for slot, tensor in inputs.items():
        shape, dtype = op.shape(slot, m, h, tokens), dtype_of(slot, residual)
        if tensor.shape != shape or tensor.dtype != dtype:
            raise ValueError(
                f"{op.name}: {slot.value} must be {dtype}{list(shape)}, "
                f"not {tensor.dtype}{list(tensor.shape)}"
            )
        if tensor.device != residual.device:
            raise ValueError(f"{op.name}: its inputs are on {residual.device}, {tensor.device}")
    return inputs


for _op in OPS.values():
    _register(_op)
