"""`torch.ops.mhc.*`: one op for each entry of `spec.OPS`, registered on import.

Each takes its tensors in the declared order, then its attributes by keyword.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from mhc_export import reference
from mhc_export.spec import ATTRIBUTE_TYPES, DOMAIN, OPS, Op, Recipe, Slot
from mhc_export.torch_internals.dispatch import OpOverload

# From an op's inputs to its dense outputs, both in the declared order.
Launcher = Callable[[Sequence[Tensor]], Sequence[Tensor]]
# Makes the launcher for all inputs with these ones' shapes, dtypes and device.
Prepare = Callable[[Op, Recipe, Mapping[Slot, Tensor], torch.device], Launcher]

# What runs the ops on each device type. Where there is no entry, the reference does.
implementations: dict[str, Prepare] = {}

_LIBRARY = torch.library.Library(DOMAIN, "DEF")


def overload(op: Op) -> OpOverload:
    return getattr(getattr(torch.ops, DOMAIN), op.torch_name).default


def call(op: Op, recipe: Recipe, inputs: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
    """Call the torch op, with tensors by slot."""
    attributes = {name: getattr(recipe, name) for name in op.attributes}
    result = overload(op)(*(inputs[slot] for slot in op.inputs), **attributes)
    return dict(zip(op.outputs, result if len(op.outputs) > 1 else [result], strict=True))


def allocate_outputs(op: Op, inputs: Mapping[Slot, Tensor]) -> dict[Slot, Tensor]:
    """Uninitialised outputs for these inputs."""
    residual, tokens, m, h = _geometry(op, inputs)
    return {
        slot: residual.new_empty(op.shape(slot, m, h, tokens), dtype=_dtype(slot, residual))
        for slot in op.outputs
    }


def prepare_reference(op: Op, recipe: Recipe, *_: object) -> Launcher:
    def launch(tensors: Sequence[Tensor]) -> list[Tensor]:
        outputs = reference.run(op, recipe, dict(zip(op.inputs, tensors, strict=True)))
        return [tensor.contiguous() for tensor in outputs.values()]

    return launch


def _geometry(op: Op, inputs: Mapping[Slot, Tensor]) -> tuple[Tensor, tuple[int, ...], int, int]:
    residual = inputs[Slot.RESIDUAL]
    tokens = tuple(residual.shape[: -1 if op.equal else -2])
    return residual, tokens, reference.stream_count(op, inputs), residual.shape[-1]


def _dtype(slot: Slot, residual: Tensor) -> torch.dtype:
    return residual.dtype if slot.is_stream else torch.promote_types(residual.dtype, torch.float32)


def _checked(op: Op, tensors: Sequence[Tensor]) -> dict[Slot, Tensor]:
    inputs = dict(zip(op.inputs, tensors, strict=True))
    residual, tokens, m, h = _geometry(op, inputs)
    for slot, tensor in inputs.items():
        shape, dtype = op.shape(slot, m, h, tokens), _dtype(slot, residual)
        if tensor.shape != shape or tensor.dtype != dtype:
            raise ValueError(
                f"{op.name}: {slot.value} must be {dtype}{list(shape)}, "
                f"not {tensor.dtype}{list(tensor.shape)}"
            )
    return inputs


def _returned(outputs: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


@lru_cache(maxsize=1024)
def _launcher(
    prepare: Prepare,
    name: str,
    attributes: tuple[tuple[str, Any], ...],
    *layouts: tuple[torch.Size, torch.dtype, torch.device],
) -> Launcher:
    """Checking and planning take longer than a small launch, so they are done once."""
    shapes, dtypes, devices = zip(*layouts, strict=True)
    if len(set(devices)) > 1:
        raise ValueError(f"{name}: its inputs are on {', '.join(map(str, set(devices)))}")
    like = [torch.empty(s, dtype=d, device="meta") for s, d in zip(shapes, dtypes, strict=True)]
    return prepare(OPS[name], Recipe(**dict(attributes)), _checked(OPS[name], like), devices[0])


def _forward(op: Op, *tensors: Tensor, **attributes: Any) -> Tensor | tuple[Tensor, ...]:
    prepare = implementations.get(tensors[0].device.type, prepare_reference)
    layouts = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
    return _returned(_launcher(prepare, op.name, tuple(attributes.items()), *layouts)(tensors))


def _fake(op: Op, *tensors: Tensor, **attributes: Any) -> Tensor | tuple[Tensor, ...]:
    return _returned(list(allocate_outputs(op, _checked(op, tensors)).values()))


def _save(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
    ctx.save_for_backward(*inputs)
    ctx.recipe = Recipe(**(keyword_only_inputs or {}))


def _backward(op: Op, ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
    """Recompute through the reference, so that only the inputs are kept for training."""

    def recompute(*tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(op.inputs, tensors, strict=True))
        return tuple(reference.run(op, ctx.recipe, inputs).values())

    return torch.func.vjp(recompute, *ctx.saved_tensors)[1](gradients)


def _schema(op: Op) -> str:
    arguments = [f"Tensor {slot.value}" for slot in op.inputs]
    if op.attributes:
        arguments += ["*"] + [
            f"{ATTRIBUTE_TYPES[name].__name__} {name}={getattr(Recipe(), name)!r}"
            for name in op.attributes
        ]
    return f"{op.torch_name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(op.outputs))})"


def _register(op: Op) -> None:
    name = f"{DOMAIN}::{op.torch_name}"
    _LIBRARY.define(_schema(op))
    _LIBRARY.impl(op.torch_name, partial(_forward, op), "CompositeExplicitAutograd")
    _LIBRARY.impl(op.torch_name, partial(_fake, op), "Meta")
    torch.library.register_autograd(name, partial(_backward, op), setup_context=_save, lib=_LIBRARY)


for _op in OPS.values():
    _register(_op)

# The op behind the target of an FX node.
OP_OF_TARGET: Mapping[Any, Op] = {overload(op): op for op in OPS.values()}
