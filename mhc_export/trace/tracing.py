"""torch.export of a loaded model, with every axis dynamic that the model allows."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from mhc_export.errors import InputError, MhcError
from mhc_export.failures import describe, quiet
from mhc_export.progress import log, step
from mhc_export.torch_internals.module_tables import with_forward
from mhc_export.torch_internals.symbolic import ShapeEnv, no_fake_tensor_cache
from mhc_export.trace import shapes
from mhc_export.trace.general_sizes import general_sizes
from mhc_export.trace.loaded import Loaded, inference, shape_at
from mhc_export.trace.source_lines import innermost_lines
from mhc_export.trees import Path, output_names, tensors_in


@dataclass(frozen=True, kw_only=True)
class Traced(Loaded):
    """A model and its graph. `axes` and `ranges` are those that the graph is valid for."""

    program: ExportedProgram  # positional tensors in, a tuple of tensors out
    output_names: tuple[str, ...]

    @property
    def shape_env(self) -> ShapeEnv | None:
        """Holds the guards that tracing added. None if no axis is dynamic."""
        return shapes.shape_env(self.program)


def with_program(loaded: Loaded, program: ExportedProgram, outputs: list[Path]) -> Traced:
    """Narrow the axes and ranges of `loaded` to what `program` holds for."""
    axes, ranges = shapes.traced_axes(program, loaded.axes, loaded.ranges)
    given: dict[str, Any] = {field.name: getattr(loaded, field.name) for field in fields(Loaded)}
    sizes = loaded.sizes

    def sampler(asked: Mapping[str, int], seed: int) -> tuple[Tensor, ...]:
        return loaded.sampler(shapes.tied_sizes(program, loaded.axes, sizes | dict(asked)), seed)

    given |= {"axes": axes, "ranges": ranges, "sampler": sampler}
    return Traced(
        **given,
        program=program,
        output_names=output_names(outputs, loaded.input_names),
    )


def trace_loaded(loaded: Loaded) -> Traced:
    """Trace at sizes that tell the axes apart, and keep the example's where the model needs it."""
    own = loaded.sizes
    moved = shapes.telling_sizes(loaded)
    with step("Tracing"):
        try:
            program, outputs = _export(loaded, own | moved)
        except InputError:
            workable = shapes.workable_moves(loaded, moved)
            if workable == moved:
                raise
            moved = workable
            program, outputs = _export(loaded, own | moved)
        unfit = shapes.axes_unfit_for(program, loaded.axes, own) - loaded.trace_sizes.keys()
        if unfit & moved.keys():
            moved = {name: size for name, size in moved.items() if name not in unfit}
            program, outputs = _export(loaded, own | moved)
    _warn_of_fixed_axes(loaded, shapes.frozen_axes(program, loaded.axes))
    return with_program(loaded, program, outputs)


def _warn_of_fixed_axes(loaded: Loaded, frozen: set[str]) -> None:
    """An axis as long as a weight's is no surprise: it was only guessed to count tokens."""
    expected = shapes.weight_sizes(loaded.module)
    for name, axes, tensor in zip(loaded.input_names, loaded.axes, loaded.example, strict=True):
        for index, (axis, size) in enumerate(zip(axes, tensor.shape, strict=True)):
            if axis in frozen and axis in ("batch", "seq", "tokens") and size not in expected:
                log.warning(
                    "The model's code fixes axis %d of %s, so the export takes size %d only. "
                    "For another size, give it with --input.",
                    *(index, name, size),
                )


def _export(loaded: Loaded, sizes: Mapping[str, int]) -> tuple[ExportedProgram, list[Path]]:
    try:
        return _export_with(general_sizes, loaded, sizes)
    except InputError as error:
        log.debug("Tracing again with torch's own rules for sizes, as the model %s", error)
        return _export_with(nullcontext, loaded, sizes)


def _export_with(
    rules: Callable[[], AbstractContextManager[Any]], loaded: Loaded, sizes: Mapping[str, int]
) -> tuple[ExportedProgram, list[Path]]:
    tensors = loaded.example if sizes == loaded.sizes else loaded.sample(sizes)
    # Copies, because torch takes one tensor given twice for one input, and guards on strides.
    tensors = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
    dynamic = tuple(
        {i: Dim.AUTO for i, axis in enumerate(axes) if isinstance(axis, str) and sizes[axis] > 1}
        for axes in loaded.axes
    )
    outputs: list[Path] = []

    def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
        found = tensors_in(loaded.forward(*inputs))
        outputs[:] = found
        return tuple(found.values())

    try:
        with (
            inference(loaded.module),
            loaded.tracing(),
            innermost_lines(),
            quiet(),
            no_fake_tensor_cache(),
            rules(),
        ):
            program = torch.export.export(
                with_forward(loaded.module, forward),
                tensors,
                dynamic_shapes=(dynamic,),
                strict=False,
            )
    except MhcError:
        raise
    except Exception as error:
        shown = ", ".join(
            f"{name}{list(shape_at(axes, sizes))}"
            for name, axes in zip(loaded.input_names, loaded.axes, strict=True)
        )
        raise InputError(f"cannot be traced on {shown}: {describe(error)}") from error
    if not outputs:
        raise InputError("forward returns no tensor. Return tensors, alone or in tuples or dicts.")
    return program, outputs
